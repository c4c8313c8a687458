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
{{- $repairs := include "devagent.repairs" . }}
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
  {{- if or (include "devagent.reports" .) (contains "cloud" $repairs) }}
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
  {{- if contains "evict" $repairs }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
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
{{- if $repairs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "devagent.fullname" $ }}
  namespace: {{ include "devagent.namespace" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "devagent.fullname" $ }}
  namespace: {{ include "devagent.namespace" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "devagent.fullname" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "devagent.account" . }}
    namespace: {{ include "devagent.namespace" . }}
{{- end }}
{{- end }}
