# The Helm chart with mode=dra, written by packaging/manifests. Set the image to your own.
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
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list]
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
          args: [serve, --kubernetes, dra]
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
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: neuron.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "neuron"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: habana.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "habana"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "rdma"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: tenstorrent.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "tenstorrent"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: tpu.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "tpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: accel.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "accel"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: neuroncore.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "neuroncore"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: partition.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?class.orValue(device.attributes["devagent.io"].kind) == "partition"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: nvidia-com-gpu.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "nvidia.com/gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: amd-com-gpu.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: amd.com/gpu
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "amd.com/gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: aws-amazon-com-neuron.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: aws.amazon.com/neuron
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "aws.amazon.com/neuron"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: aws-amazon-com-neuroncore.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: aws.amazon.com/neuroncore
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "aws.amazon.com/neuroncore"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: habana-ai-gaudi.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: habana.ai/gaudi
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "habana.ai/gaudi"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: google-com-tpu.devagent.io
  labels:
    app.kubernetes.io/instance: devagent
spec:
  extendedResourceName: google.com/tpu
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].?resource.orValue("") == "google.com/tpu"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 2}}]
      constraints: [{matchAttribute: devagent.io/group2}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 4}}]
      constraints: [{matchAttribute: devagent.io/group4}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 8}}]
      constraints: [{matchAttribute: devagent.io/group8}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 16}}]
      constraints: [{matchAttribute: devagent.io/group16}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuron-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 2}}]
      constraints: [{matchAttribute: devagent.io/group2}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 4}}]
      constraints: [{matchAttribute: devagent.io/group4}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: habana-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tenstorrent-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tpu-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: accel-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 2}}]
      constraints: [{matchAttribute: devagent.io/cores2}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 4}}]
      constraints: [{matchAttribute: devagent.io/cores4}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 8}}]
      constraints: [{matchAttribute: devagent.io/cores8}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 16}}]
      constraints: [{matchAttribute: devagent.io/cores16}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: neuroncore-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, count: 32}}]
      constraints: [{matchAttribute: devagent.io/cores32}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-1, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 1}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-2, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 2}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-4, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 4}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-8, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 8}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-16, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 16}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: partition-32, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, count: 32}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-gpu, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: gpu.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-neuron, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuron.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-habana, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: habana.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-rdma, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: rdma.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-tenstorrent, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tenstorrent.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-tpu, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: tpu.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-accel, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: accel.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-neuroncore, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: neuroncore.devagent.io, allocationMode: All}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-partition, namespace: default}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: partition.devagent.io, allocationMode: All}}]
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
