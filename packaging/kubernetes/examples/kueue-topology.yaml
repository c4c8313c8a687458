# Lets Kueue keep a job under one group of leaves, or in one NVLink domain. It needs devagent's kubernetes.labels.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: leaves}
spec:
  levels:
    - nodeLabel: devagent.io/leaf-group
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: nvlink}
spec:
  levels:
    - nodeLabel: devagent.io/nvlink-domain
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: h100-by-leaves}
spec:
  nodeLabels: {devagent.io/gpu.model: NVIDIA-H100-80GB-HBM3}
  topologyName: leaves
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: gb200-by-domain}
spec:
  nodeLabels: {devagent.io/gpu.model: NVIDIA-GB200}
  topologyName: nvlink
