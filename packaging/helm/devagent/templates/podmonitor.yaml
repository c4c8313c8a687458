{{- if and .Values.enabled .Values.podMonitor.enabled }}
{{- if not .Values.metricsPort }}
{{- fail "podMonitor.enabled needs a metricsPort, such as 9477" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "devagent.fullname" $ }}
  namespace: {{ include "devagent.namespace" . }}
  labels: {{- merge (include "devagent.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      honorLabels: {{ .Values.podMonitor.honorLabels | default false }}
      {{- if not .Values.podMonitor.honorLabels }}
      # dcgm-exporter's dashboards find a GPU's holder in exported_pod. devagent's own find it in pod.
      metricRelabelings:
        {{- range list "namespace" "pod" }}
        - sourceLabels: [__name__, exported_{{ . }}]
          regex: devagent_device_holder_info;(.*)
          targetLabel: {{ . }}
        {{- end }}
      {{- end }}
{{- end }}
