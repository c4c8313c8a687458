{{- /*
An agent cannot tell an uninstall from a restart, so it clears nothing when it stops, and this hook does.
Only a live cluster lists its kinds, so `helm template` leaves it out, and `kubectl apply` never starts it.
*/}}
{{- if and .Values.enabled .Values.cleanOnUninstall .Values.rbac.create (include "devagent.usesApi" .) (.Capabilities.APIVersions.Has "batch/v1/Job") }}
{{- $release := include "devagent.fullname" . }}
{{- $name := print $release "-clean" }}
{{- $namespace := include "devagent.namespace" . }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  annotations: {{- toYaml $hook | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- /* Earlier values may have allowed repairs. */}}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  annotations: {{- toYaml $hook | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      # Like the agent, it needs no pod network.
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      {{- /* Every node may have the taint that this Job is to remove. */}}
      {{- $optional := dict "imagePullSecrets" .Values.imagePullSecrets "tolerations" (include "devagent.tolerations" . | fromYamlArray) }}
      {{- range $key, $value := $optional }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: clean
          image: {{ include "devagent.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [kubernetes, clean, --after, {{ quote $release }}]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
{{- end }}
