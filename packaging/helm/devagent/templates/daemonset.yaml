{{- if .Values.enabled }}
{{- $values := .Values }}
{{- $mounts := list (list "socket" "/run/devagent") (list "state" "/var/lib/devagent") }}
{{- /* A device plugin needs these three to end the pods that it has served as a DRA driver. */}}
{{- $mounts = append $mounts (list "registry" (print .Values.kubeletDir "/plugins_registry")) }}
{{- $mounts = append $mounts (list "driver" (print .Values.kubeletDir "/plugins/devagent.io")) }}
{{- $mounts = append $mounts (list "cdi" "/var/run/cdi") }}
{{- /* A DRA driver needs this one to offer EFAs as a plain resource. */}}
{{- $mounts = append $mounts (list "device-plugins" "/var/lib/kubelet/device-plugins") }}
{{- $security := dict "readOnlyRootFilesystem" true "privileged" true }}
{{- if not .Values.privileged }}
{{- $security = dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- end }}
{{- /* A reset may write in sysfs, and kured looks for a file in /run. */}}
{{- $writable := list }}
{{- if contains "reset" (include "devagent.repairs" .) }}{{ $writable = append $writable "sys" }}{{ end }}
{{- if contains "kured" (include "devagent.repairs" .) }}{{ $writable = append $writable "run" }}{{ end }}
{{- $tolerations := include "devagent.tolerations" . | fromYamlArray }}
{{- range $pool := prepend (keys (.Values.pools | default dict) | sortAlpha) "" }}
{{- $context := dict "root" $ "pool" $pool }}
{{- $name := print ($values.nameOverride | default (include "devagent.fullname" $)) (include "devagent.suffix" $pool) }}
{{- $annotations := dict "checksum/config" (include "devagent.config" $context | sha256sum) }}
{{- if and $values.metricsPort (not $values.podMonitor.enabled) }}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $values.metricsPort)) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "devagent.fullname" $ }}{{ include "devagent.suffix" $pool }}
  namespace: {{ include "devagent.namespace" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  {{- with $values.updateStrategy }}
  updateStrategy: {{- ternary (pick . "type") . (eq .type "OnDelete") | toYaml | nindent 4 }}
  {{- end }}
  # So that a pod that fails soon after its start stops a rollout too.
  minReadySeconds: 3
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" $name "devagent.io/release" (include "devagent.fullname" $)) (include "devagent.labels" $ | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- mergeOverwrite $annotations ($values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "devagent.account" $ }}
      automountServiceAccountToken: {{ ne (include "devagent.usesApi" $) "" }}
      # Leases are bound to the host's processes, and a NIC's events stay in its network namespace.
      hostPID: true
      hostNetwork: true
      {{- $optional := pick $values "priorityClassName" "runtimeClassName" "imagePullSecrets" "nodeSelector" }}
      {{- $optional = merge $optional (dict "tolerations" $tolerations "securityContext" $values.podSecurityContext "affinity" (include "devagent.affinity" $context | fromYaml)) }}
      {{- range $key, $value := $optional }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: devagent
          image: {{ include "devagent.image" $ }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: [serve, --kubernetes, {{ $values.mode }}]
          env:
            - name: DEVAGENT_ROOT
              value: /host
            - name: DEVAGENT_SOCKET
              value: /run/devagent/agent.sock
            - name: DEVAGENT_INSTANCE
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if $values.privileged }}
            - name: DEVAGENT_MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $values.metricsPort }}
          ports:
            - {name: metrics, containerPort: {{ . }}}
          {{- end }}
          securityContext: {{- mergeOverwrite (deepCopy $security) ($values.securityContext | default dict) | toYaml | nindent 12 }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe:
            exec:
              command: [devagent, ping, --ready]
            timeoutSeconds: 20
            periodSeconds: 10
          livenessProbe:
            exec:
              command: [devagent, ping]
            timeoutSeconds: 20
            periodSeconds: 30
          volumeMounts:
            - {name: config, mountPath: /etc/devagent, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- if $values.privileged }}
            - {name: dev, mountPath: /host/dev}
            {{- end }}
            {{- range $writable }}
            - {name: host-{{ . }}, mountPath: /host/{{ . }}{{ if eq . "run" }}, mountPropagation: HostToContainer{{ end }}}
            {{- end }}
            - {name: pod-resources, mountPath: {{ $values.kubeletDir }}/pod-resources, readOnly: true}
            {{- range $mounts }}
            - {name: {{ first . }}, mountPath: {{ last . }}}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "devagent.fullname" $ }}{{ include "devagent.suffix" $pool }}}}
        - {name: host, hostPath: {path: /}}
        {{- if $values.privileged }}
        - {name: dev, hostPath: {path: /dev}}
        {{- end }}
        {{- range $writable }}
        - {name: host-{{ . }}, hostPath: {path: /{{ . }}}}
        {{- end }}
        - {name: pod-resources, hostPath: {path: {{ $values.kubeletDir }}/pod-resources}}
        {{- range $mounts }}
        - {name: {{ first . }}, hostPath: {path: {{ last . }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
