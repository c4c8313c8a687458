# A queued job that has its devices from one of the chart's counted templates. It needs mode=dra.
apiVersion: batch/v1
kind: Job
metadata:
  name: queued
  namespace: default
  labels: {kueue.x-k8s.io/queue-name: accelerators}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: devices, resourceClaimTemplateName: neuron-4}
      containers:
        - name: main
          image: busybox
          command: [sh, -c, ls /dev/neuron*]
          resources:
            claims: [{name: devices}]
