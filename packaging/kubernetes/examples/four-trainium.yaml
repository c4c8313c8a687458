# An aligned group of four Trainium devices: those that share a value of group4.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-trainium
spec:
  spec:
    devices:
      requests:
        - name: neuron
          exactly: {deviceClassName: neuron.devagent.io, count: 4}
      constraints:
        - matchAttribute: devagent.io/group4
---
apiVersion: v1
kind: Pod
metadata:
  name: four-trainium
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: four-trainium}
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        claims: [{name: devices}]
