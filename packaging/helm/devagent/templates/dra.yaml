{{- if and .Values.enabled (eq .Values.mode "dra") }}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (print "mode=dra needs Kubernetes 1.34 or later, and this is " .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $own := `device.attributes["devagent.io"]` }}
{{- $classes := .Files.Get "device-classes.txt" | trim | splitList "\n" }}
{{- range $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.devagent.io
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        # An agent of the first release gives only the kind.
        expression: device.driver == "devagent.io" && {{ $own }}.?class.orValue({{ $own }}.kind) == "{{ . }}"
{{- end }}
{{- range .Values.dra.extendedResources }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ regexReplaceAll "[^a-z0-9]+" (lower .) "-" }}.devagent.io
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  extendedResourceName: {{ . }}
  selectors:
    - cel:
        expression: device.driver == "devagent.io" && {{ $own }}.?resource.orValue("") == "{{ . }}"
{{- end }}
{{- /* The attribute that keeps a claim's devices in an aligned group, and the counts that have one. */}}
{{- $groups := dict "neuron" (list "group" (list 2 4 8 16)) "neuroncore" (list "cores" (list 2 4 8 16 32)) "habana" (list "group" (list 2 4)) }}
{{- range $namespace := .Values.dra.templateNamespaces }}
{{- range $class := $classes }}
{{- $group := get $groups $class | default (list "" list) }}
{{- /* `devagent export pod` names these. */}}
{{- range $count := list 1 2 4 8 16 32 }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: {{ $class }}-{{ $count }}, namespace: {{ $namespace }}}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: {{ $class }}.devagent.io, count: {{ $count }}}}]
      {{- if has $count (last $group) }}
      constraints: [{matchAttribute: devagent.io/{{ first $group }}{{ $count }}}]
      {{- end }}
{{- end }}
{{- end }}
{{- range $classes }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all-{{ . }}, namespace: {{ $namespace }}}
spec:
  spec:
    devices:
      requests: [{name: devices, exactly: {deviceClassName: {{ . }}.devagent.io, allocationMode: All}}]
{{- end }}
{{- end }}
{{- end }}
