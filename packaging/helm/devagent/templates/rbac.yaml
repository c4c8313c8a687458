{{- if and .Values.enabled .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "devagent.account" . }}
  namespace: {{ include "devagent.namespace" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if and .Values.enabled .Values.rbac.create (include "devagent.usesApi" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "devagent.fullname" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch{{ if include "devagent.patches" . }}, patch{{ end }}]
  {{- if include "devagent.reports" . }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  {{- if eq .Values.mode "dra" }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list]
  {{- else }}
  {{- /* For the slices of a node that has just left DRA. */}}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "devagent.fullname" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "devagent.fullname" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "devagent.account" . }}
    namespace: {{ include "devagent.namespace" . }}
{{- end }}
