{{- $mounts := list (list "socket" "/run/devagent") (list "state" "/var/lib/devagent") }}
{{- if eq .Values.mode "dra" }}
{{- $mounts = append $mounts (list "registry" (print .Values.kubeletDir "/plugins_registry")) }}
{{- $mounts = append $mounts (list "driver" (print .Values.kubeletDir "/plugins/devagent.io")) }}
{{- $mounts = append $mounts (list "cdi" "/var/run/cdi") }}
{{- else }}
{{- $mounts = append $mounts (list "device-plugins" "/var/lib/kubelet/device-plugins") }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  # The new agent waits for the old one's lock, so the node is without one only for a moment.
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .Release.Name }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: {{ or .Values.labels (eq .Values.mode "dra") }}
      priorityClassName: {{ .Values.priorityClassName }}
      # Leases are bound to the host's processes, and a NIC's events stay in its network namespace.
      hostPID: true
      hostNetwork: true
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: devagent
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --kubernetes, {{ .Values.mode }}]
          env:
            - name: DEVAGENT_ROOT
              value: /host
            - name: DEVAGENT_SOCKET
              value: /run/devagent/agent.sock
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            # For NVML, the Neuron and Gaudi ioctls and nvidia-modprobe.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          readinessProbe:
            exec:
              command: [devagent, ping]
            timeoutSeconds: 20
            periodSeconds: 30
          livenessProbe:
            exec:
              command: [devagent, ping]
            timeoutSeconds: 20
            periodSeconds: 30
          volumeMounts:
            - {name: config, mountPath: /etc/devagent, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- if .Values.privileged }}
            - {name: dev, mountPath: /host/dev}
            {{- end }}
            - {name: pod-resources, mountPath: {{ .Values.kubeletDir }}/pod-resources, readOnly: true}
            {{- range $mounts }}
            - {name: {{ first . }}, mountPath: {{ last . }}}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: host, hostPath: {path: /}}
        {{- if .Values.privileged }}
        - {name: dev, hostPath: {path: /dev}}
        {{- end }}
        - {name: pod-resources, hostPath: {path: {{ .Values.kubeletDir }}/pod-resources}}
        {{- range $mounts }}
        - {name: {{ first . }}, hostPath: {path: {{ last . }}, type: DirectoryOrCreate}}
        {{- end }}
