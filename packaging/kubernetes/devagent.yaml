# The Helm chart with mode=plugin, written by packaging/manifests. Set the image to your own.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devagent
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: devagent
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: devagent
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: devagent
data:
  config.toml: |
    [kubernetes]
      condition = "AcceleratorProblem"
      kubelet_dir = "/var/lib/kubelet"
      labels = true
      neuron_cores = false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devagent
  labels:
    app.kubernetes.io/instance: devagent
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devagent
  labels:
    app.kubernetes.io/instance: devagent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: devagent
subjects:
  - kind: ServiceAccount
    name: devagent
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: devagent
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: devagent
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
    type: RollingUpdate
  # So that a pod that fails soon after its start stops a rollout too.
  minReadySeconds: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: devagent
        app.kubernetes.io/name: devagent
        devagent.io/release: devagent
      annotations:
        checksum/config: 6f5018306272710ec7f90eb7a2cd97ee5464e4bbeeded8f8f53b20a11fabc756
    spec:
      serviceAccountName: devagent
      automountServiceAccountToken: true
      # Leases are bound to the host's processes, and a NIC's events stay in its network namespace.
      hostPID: true
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: devagent
          image: localhost/devagent:0.3.0
          imagePullPolicy: IfNotPresent
          args: [serve, --kubernetes, plugin]
          env:
            - name: DEVAGENT_ROOT
              value: /host
            - name: DEVAGENT_SOCKET
              value: /run/devagent/agent.sock
            - name: DEVAGENT_INSTANCE
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: DEVAGENT_MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            limits:
              memory: 9Gi
            requests:
              cpu: 10m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe:
            exec:
              command: [devagent, ping, --ready]
            timeoutSeconds: 20
            periodSeconds: 10
          livenessProbe:
            exec:
              command: [devagent, ping]
            timeoutSeconds: 20
            periodSeconds: 30
          volumeMounts:
            - {name: config, mountPath: /etc/devagent, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /host/dev}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: socket, mountPath: /run/devagent}
            - {name: state, mountPath: /var/lib/devagent}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: driver, mountPath: /var/lib/kubelet/plugins/devagent.io}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
      volumes:
        - {name: config, configMap: {name: devagent}}
        - {name: host, hostPath: {path: /}}
        - {name: dev, hostPath: {path: /dev}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        - {name: socket, hostPath: {path: /run/devagent, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/devagent, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: DirectoryOrCreate}}
        - {name: driver, hostPath: {path: /var/lib/kubelet/plugins/devagent.io, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devagent
  labels:
    app.kubernetes.io/instance: devagent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:kube-system:devagent"
  variables:
    - name: own
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: isNode
      expression: request.resource.resource == "nodes"
  validations:
    - expression: >-
        [dyn(object), dyn(oldObject)].all(one, one == null ||
        (variables.isNode ? one.metadata.name : one.spec.?nodeName.orValue("")) in variables.own)
      message: devagent may change only what belongs to the Node that it runs on
    - expression: >-
        !variables.isNode || (object.spec.?unschedulable == oldObject.spec.?unschedulable &&
        object.spec.?taints.orValue([]).filter(taint, taint.?value.orValue("") != "devagent") ==
        oldObject.spec.?taints.orValue([]).filter(taint, taint.?value.orValue("") != "devagent"))
      message: devagent may not cordon its Node, or change a taint that is not its own
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devagent
  labels:
    app.kubernetes.io/instance: devagent
spec:
  policyName: devagent
  validationActions: [Deny]
