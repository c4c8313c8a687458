# The Helm chart with mode=dra, written by packaging/manifests. Set the image to your own.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devagent
  namespace: kube-system
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: devagent
  namespace: kube-system
data:
  config.toml: |
    [kubernetes]
    labels = true
    neuron_cores = false
    kubelet_dir = "/var/lib/kubelet"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devagent
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devagent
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
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: devagent
  # The new agent waits for the old one's lock, so the node is without one only for a moment.
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: devagent
    spec:
      serviceAccountName: devagent
      automountServiceAccountToken: true
      priorityClassName: system-node-critical
      # Leases are bound to the host's processes, and a NIC's events stay in its network namespace.
      hostPID: true
      hostNetwork: true
      tolerations:
        - operator: Exists
      containers:
        - name: devagent
          image: localhost/devagent:0.1.0
          imagePullPolicy: IfNotPresent
          args: [serve, --kubernetes, dra]
          env:
            - name: DEVAGENT_ROOT
              value: /host
            - name: DEVAGENT_SOCKET
              value: /run/devagent/agent.sock
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            readOnlyRootFilesystem: true
            # For NVML, the Neuron and Gaudi ioctls and nvidia-modprobe.
            privileged: true
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 64Mi
          readinessProbe:
            exec:
              command: [devagent, ping]
            timeoutSeconds: 20
            periodSeconds: 30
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
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.devagent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].kind == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: neuron.devagent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].kind == "neuron"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: habana.devagent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].kind == "habana"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma.devagent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].kind == "rdma"
