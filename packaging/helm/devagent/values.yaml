image:
  repository: localhost/devagent
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# plugin, or dra (Kubernetes 1.34 or later).
mode: plugin

# Keeps the devagent.io labels on each Node. It needs the right to patch Nodes.
labels: true

# NVML and the Neuron and Gaudi ioctls open device nodes, and nvidia-modprobe makes them. Only a privileged container
# may. Without this, the agent works from sysfs and procfs with no capability at all.
privileged: true

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# Serves /metrics at this port of the node. 0 is off.
metricsPort: 0

# Offers aws.amazon.com/neuroncore in place of aws.amazon.com/neuron.
neuronCores: false

# Other names for resources, as in {aws.amazon.com/neuron: aws.amazon.com/neurondevice}.
rename: {}

# More of config.toml: any section but [kubernetes], [nvidia] and [metrics].
extraConfig: ""

nodeSelector: {}

# Accelerator nodes are usually tainted.
tolerations:
  - operator: Exists

priorityClassName: system-node-critical

# NVML's process takes most of the memory.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 512Mi
