{{- if eq .Values.mode "dra" }}
{{- range list "gpu" "neuron" "habana" "rdma" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.devagent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && device.attributes["devagent.io"].kind == "{{ . }}"
{{- end }}
{{- end }}
