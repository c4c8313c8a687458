# One queue for two p5 nodes that always run, and for up to two trn1 nodes that karpenter.yaml starts.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: h100}
spec:
  nodeLabels: {devagent.io/gpu.model: NVIDIA-H100-80GB-HBM3}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: trainium}
spec:
  # Karpenter knows this label before the node exists.
  nodeLabels: {devagent.io/pool: trainium}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: accelerators}
spec:
  namespaceSelector: {}
  resourceGroups:
    # In one group, all that a pod asks for comes from one flavour, and so from one kind of node.
    - coveredResources: [cpu, memory, nvidia.com/gpu, aws.amazon.com/neuron, vpc.amazonaws.com/efa]
      flavors:
        - name: h100
          resources:
            - {name: cpu, nominalQuota: 380}
            - {name: memory, nominalQuota: 3800Gi}
            - {name: nvidia.com/gpu, nominalQuota: 16}
            - {name: aws.amazon.com/neuron, nominalQuota: 0}
            - {name: vpc.amazonaws.com/efa, nominalQuota: 64}
        - name: trainium
          resources:
            - {name: cpu, nominalQuota: 250}
            - {name: memory, nominalQuota: 950Gi}
            - {name: nvidia.com/gpu, nominalQuota: 0}
            - {name: aws.amazon.com/neuron, nominalQuota: 32}
            - {name: vpc.amazonaws.com/efa, nominalQuota: 16}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: accelerators, namespace: default}
spec: {clusterQueue: accelerators}
