# For a parent chart's `condition`. With false, nothing is rendered.
enabled: true

image:
  # Put before the repository, if it is given.
  registry: ""
  repository: localhost/devagent
  # Defaults to the chart's appVersion.
  tag: ""
  # As in sha256:0123…. It is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# plugin, or dra (Kubernetes 1.34 or later).
mode: plugin

# Keeps the devagent.io labels on each Node. It needs the right to patch Nodes.
labels: true
# Also keeps the labels of NVIDIA's, AMD's and Habana's labellers.
vendorLabels: false
# Keeps a summary for `devagent fleet --kubernetes` on each Node.
summary: false

# The Node condition that tells of a fault, and the Events that go with it.
condition:
  # By default it is on if `labels` is, so that `labels: false` still needs no right to patch Nodes.
  enabled: null
  name: AcceleratorProblem
  # bad or good. By default a name that ends in Ready or Healthy is true when all is good.
  trueWhen: ""
  # As in devagent.io/fault:NoSchedule.
  taint: ""

# The agent gets the rights for a repair only as far as these need them.
repair:
  # What the agent may do by itself: reset, reboot or both.
  allow: []
  # Gives it the rights for both, so that `devagent repair` works whatever `allow` says.
  byHand: false
  # How many nodes may be in repair at once, and on how many a repair may fail before all stop.
  maxNodes: 1
  maxFailures: 3
  # Evicts the pods that hold a repair's devices, as far as their disruption budgets allow.
  evict: false
  # kured, or cloud for whatever acts on the Node's conditions.
  rebootBy: kured

# NVML, the Neuron and Gaudi ioctls and the kernel's log need device files, and nvidia-modprobe makes some. Only a
# privileged container may open them. Without this, the agent works from sysfs and procfs with no capability at all.
privileged: true

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# Serves /metrics at this port of the node. 0 is off.
metricsPort: 0
# Names pods, users and jobs in those metrics. The port is open on every address of the node, with no authentication.
metricsNameHolders: false
# For the Prometheus Operator. It needs a metricsPort.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # With false, as with the GPU Operator, the DCGM_FI_ series name their holder in exported_pod, and with true in pod.
  honorLabels: false
# The alert rules, for the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}
# The dashboard, in a ConfigMap that Grafana's sidecar finds by its label.
dashboard:
  enabled: false
  namespace: ""
  labels: {grafana_dashboard: "1"}

# Offers NeuronCores in place of Neuron devices.
neuronCores: false

# mixed gives each MIG profile its own resource. single offers a node's like instances as nvidia.com/gpu.
migStrategy: mixed

# Other names for resources, as in {aws.amazon.com/neuron: aws.amazon.com/neurondevice}.
rename: {}

# NICs of which one token gives all, as in [{name: rdma/hca_shared_devices_a, match: infiniband, slots: 63}].
rdmaPools: []

# More of config.toml.
extraConfig: ""

# A node whose label `poolLabel` has one of the keys of `pools` as its value gets that pool's settings, as in
# pools: {inference: {neuronCores: true}}. A pool can set neuronCores, migStrategy, rename and rdmaPools, each of which
# takes the place of the value above, and extraConfig, which adds to the one above.
poolLabel: devagent.io/pool
pools: {}

dra:
  # A dead device's taint evicts its pods, where the cluster has device taints.
  evict: true
  # Pods that ask for these resources get their devices through DRA, where the cluster can do that. Leave EFAs
  # out: a device plugin offers them, so that they do not count toward the 32 devices that a claim can have.
  extendedResources: [nvidia.com/gpu, amd.com/gpu, aws.amazon.com/neuron, aws.amazon.com/neuroncore, habana.ai/gaudi, google.com/tpu]
  # The namespaces that get the ResourceClaimTemplates.
  templateNamespaces: [default]

# For pods that name NVIDIA's runtime. The handler is the node's usual one.
runtimeClass:
  create: false
  name: nvidia
  handler: runc

# Has `helm uninstall` remove devagent's labels, conditions and taints from the Nodes, and the repairs' Leases.
cleanOnUninstall: true

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true
# Confines each agent's token to its own Node, on Kubernetes 1.30 or later.
admissionPolicy:
  create: true

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}

# A node has one agent, so its old pod must end before the new one can serve. maxSurge must stay 0.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 0
    maxUnavailable: 1

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Accelerator nodes are usually tainted. The taint in `condition` is always tolerated.
tolerations:
  - operator: Exists

priorityClassName: system-node-critical
runtimeClassName: ""
podSecurityContext: {}
# Merged over what `privileged` gives.
securityContext: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# NVML's process takes most of the memory. The limit leaves room for the tests, which need 512Mi for each NVIDIA GPU.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 9Gi
