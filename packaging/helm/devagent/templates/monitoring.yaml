{{- if and .Values.enabled (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "devagent.fullname" . }}
  namespace: {{ include "devagent.namespace" . }}
  labels: {{- merge (include "devagent.labels" . | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yml" | required "the chart lacks monitoring/alerts.yml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if and .Values.enabled (.Values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "devagent.fullname" . }}.dashboard
  namespace: {{ .Values.dashboard.namespace | default (include "devagent.namespace" .) }}
  labels: {{- merge (include "devagent.labels" . | fromYaml) (.Values.dashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  devagent.json: |
    {{- .Files.Get "monitoring/dashboard.json" | required "the chart lacks monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
