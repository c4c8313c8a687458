{{- /*
The kubelet cannot end a pod that has a claim once the driver is gone, so `helm uninstall` stops while there is one.
Only a live cluster lists its kinds, so `helm template` leaves this out.
*/}}
{{- if and .Values.enabled .Values.rbac.create (.Capabilities.APIVersions.Has "resource.k8s.io/v1/ResourceClaim") }}
{{- $name := print (include "devagent.fullname" .) "-check-claims" }}
{{- $namespace := include "devagent.namespace" . }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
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
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list]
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
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      # Like the agent, it needs no pod network.
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      {{- /* Every node may have devagent's own taint. */}}
      {{- $optional := dict "imagePullSecrets" .Values.imagePullSecrets "tolerations" (include "devagent.tolerations" . | fromYamlArray) }}
      {{- range $key, $value := $optional }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: check-claims
          image: {{ include "devagent.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [kubernetes, check-claims]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
{{- end }}
