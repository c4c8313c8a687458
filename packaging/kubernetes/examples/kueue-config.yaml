# The part of Kueue's own configuration that concerns devagent. Kueue reads it when it starts.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  # A group only keeps a pod off a fragmented node, and needs no quota of its own.
  excludeResourcePrefixes: [devagent.io/neuron-group-, devagent.io/neuroncore-group-]
  # Under DRA, a claim counts toward the same quota as the plain resource.
  deviceClassMappings:
    - {name: nvidia.com/gpu, deviceClassNames: [gpu.devagent.io]}
    - {name: aws.amazon.com/neuron, deviceClassNames: [neuron.devagent.io]}
    - {name: vpc.amazonaws.com/efa, deviceClassNames: [rdma.devagent.io]}
