# Up to two trn1 nodes, from none, for devagent as a device plugin. The EC2NodeClass is yours.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: trainium}
spec:
  limits: {aws.amazon.com/neuron: 32}
  template:
    metadata:
      # Pods and Kueue's flavours select on this, and it also chooses the chart's pool of the same name.
      labels: {devagent.io/pool: trainium}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [trn1.32xlarge]}
---
# Tells Karpenter of the resources that only devagent has. It needs Karpenter's feature gate NodeOverlay.
apiVersion: karpenter.sh/v1alpha1
kind: NodeOverlay
metadata: {name: trn1-groups}
spec:
  requirements:
    - {key: node.kubernetes.io/instance-type, operator: In, values: [trn1.32xlarge]}
  capacity:
    devagent.io/neuron-group-4: 4
    devagent.io/neuron-group-8: 2
