apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
data:
  config.toml: |
    [kubernetes]
    labels = {{ .Values.labels }}
    neuron_cores = {{ .Values.neuronCores }}
    kubelet_dir = {{ toJson .Values.kubeletDir }}
    {{- range $old, $new := .Values.rename }}
    rename.{{ toJson $old }} = {{ toJson $new }}
    {{- end }}
    {{- if not .Values.privileged }}

    [nvidia]
    nvml = false
    modprobe = false
    char_links = false
    {{- end }}
    {{- with .Values.metricsPort }}

    [metrics]
    listen = "0.0.0.0:{{ . }}"
    {{- end }}
    {{- with .Values.extraConfig }}
    {{- nindent 4 . }}
    {{- end }}
