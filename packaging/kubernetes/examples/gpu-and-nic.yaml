# A GPU, and the NIC under the same PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-nic
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.devagent.io}
        - name: nic
          exactly: {deviceClassName: rdma.devagent.io}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-and-nic
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: gpu-and-nic}
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        claims: [{name: devices}]
