{{- define "devagent.fullname" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "devagent.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "devagent.account" -}}
{{ .Values.serviceAccount.name | default (ternary (include "devagent.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{- define "devagent.labels" -}}
{{ merge (dict "app.kubernetes.io/instance" .Release.Name) (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- /* As JSON, a list of the [kubernetes] tables of all pools' configs. */}}
{{- define "devagent.kubernetesTables" -}}
{{- $tables := list }}
{{- range $pool := prepend (keys (.Values.pools | default dict) | sortAlpha) "" }}
{{- $tables = append $tables (include "devagent.config" (dict "root" $ "pool" $pool) | fromToml).kubernetes }}
{{- end }}
{{- toJson $tables }}
{{- end }}

{{- /* These three are empty for false. */}}
{{- define "devagent.reports" -}}
{{ range include "devagent.kubernetesTables" . | fromJsonArray }}{{ if .condition }}true{{ end }}{{ end }}
{{- end }}

{{- define "devagent.patches" -}}
{{ include "devagent.repairs" . }}
{{- range include "devagent.kubernetesTables" . | fromJsonArray }}{{ if or .labels .summary .taint }}true{{ end }}{{ end }}
{{- end }}

{{- define "devagent.usesApi" -}}
{{ if or (include "devagent.patches" .) (include "devagent.reports" .) (eq .Values.mode "dra") }}true{{ end }}
{{- end }}

{{- /* Those of the words reset, kured, cloud and evict that any pool's repairs need. It is empty if there are no repairs. */}}
{{- define "devagent.repairs" -}}
{{- $needs := list }}
{{- range $pool := prepend (keys (.Values.pools | default dict)) "" }}
{{- $repair := (include "devagent.config" (dict "root" $ "pool" $pool) | fromToml).repair | default dict }}
{{- $cures := ternary (list "reset" "reboot") ($repair.allow | default list) (($.Values.repair).byHand | default false) }}
{{- if has "reset" $cures }}{{ $needs = append $needs "reset" }}{{ end }}
{{- if has "reboot" $cures }}{{ $needs = append $needs ($repair.reboot_by | default "kured") }}{{ end }}
{{- if and $cures $repair.evict }}{{ $needs = append $needs "evict" }}{{ end }}
{{- end }}
{{- if and $needs (not .Values.privileged) }}{{ fail "a repair needs privileged=true" }}{{ end }}
{{- uniq $needs | join " " }}
{{- end }}

{{- /* What follows the names of a pool's objects. The nodes that are in no pool have the key "". */}}
{{- define "devagent.suffix" -}}
{{ if . }}-{{ . | lower | replace "_" "-" }}{{ end }}
{{- end }}

{{- /* Merges the second of a list of two TOML tables into the first. Arrays of tables are joined. */}}
{{- define "devagent.mergeTables" -}}
{{- $into := first . }}
{{- range $key, $new := last . }}
{{- $old := get $into $key }}
{{- if and (kindIs "map" $old) (kindIs "map" $new) }}
{{- include "devagent.mergeTables" (list $old $new) }}
{{- else if and (kindIs "slice" $old) (kindIs "slice" $new) (kindIs "map" (first $old)) }}
{{- $_ := set $into $key (concat $old $new) }}
{{- else }}
{{- $_ := set $into $key $new }}
{{- end }}
{{- end }}
{{- end }}

{{- /* config.toml for (dict "root" $ "pool" KEY): the values, then the general extraConfig, then the pool's. */}}
{{- define "devagent.config" -}}
{{- $values := deepCopy .root.Values }}
{{- $pool := get (.root.Values.pools | default dict) .pool | default dict }}
{{- range $key, $value := omit $pool "extraConfig" }}
{{- $_ := set $values $key (deepCopy $value) }}
{{- end }}
{{- $reports := ternary .root.Values.condition.enabled .root.Values.labels (kindIs "bool" .root.Values.condition.enabled) }}
{{- $kubernetes := dict "labels" $values.labels "kubelet_dir" $values.kubeletDir "neuron_cores" $values.neuronCores }}
{{- $_ := set $kubernetes "condition" (ternary $values.condition.name "" $reports) }}
{{- $optional := dict "vendor_labels" $values.vendorLabels "summary" $values.summary "rename" $values.rename }}
{{- if $reports }}
{{- $optional = merge $optional (dict "condition_true_when" $values.condition.trueWhen "taint" $values.condition.taint) }}
{{- end }}
{{- range $key, $value := $optional }}
{{- if $value }}{{ $_ := set $kubernetes $key $value }}{{ end }}
{{- end }}
{{- if ne $values.migStrategy "mixed" }}{{ $_ := set $kubernetes "mig_strategy" $values.migStrategy }}{{ end }}
{{- if not $values.dra.evict }}{{ $_ := set $kubernetes "evict" false }}{{ end }}
{{- $config := dict "kubernetes" $kubernetes }}
{{- if not $values.privileged }}
{{- $_ := set $config "nvidia" (dict "nvml" false "modprobe" false "char_links" false) }}
{{- $_ := set $config "health" (dict "kernel_log" false) }}
{{- end }}
{{- with $values.repair }}
{{- $repair := dict "allow" (.allow | default list) "evict" (.evict | default false) "reboot_by" (.rebootBy | default "kured") }}
{{- $_ := set $repair "max_nodes" (int (.maxNodes | default 1)) }}
{{- $_ := set $repair "max_failures" (int (.maxFailures | default 3)) }}
{{- $defaults := dict "allow" list "evict" false "reboot_by" "kured" "max_nodes" 1 "max_failures" 3 }}
{{- range $key, $default := $defaults }}
{{- if eq (toJson $default) (get $repair $key | toJson) }}{{ $_ := unset $repair $key }}{{ end }}
{{- end }}
{{- if $repair }}{{ $_ := set $config "repair" $repair }}{{ end }}
{{- end }}
{{- with $values.metricsPort }}
{{- $metrics := dict "listen" (print "0.0.0.0:" .) }}
{{- if $values.metricsNameHolders }}{{ $_ := set $metrics "name_holders" true }}{{ end }}
{{- $_ := set $config "metrics" $metrics }}
{{- end }}
{{- range list $values.extraConfig $pool.extraConfig | compact }}
{{- $extra := fromToml . }}
{{- with $extra.Error }}{{ fail (print "extraConfig is not valid: " .) }}{{ end }}
{{- include "devagent.mergeTables" (list $config $extra) }}
{{- end }}
{{- with $values.rdmaPools }}
{{- /* Helm reads every number of a values file as a float. */}}
{{- range . }}{{ if hasKey . "slots" }}{{ $_ := set . "slots" (int .slots) }}{{ end }}{{ end }}
{{- include "devagent.mergeTables" (list $config (dict "kubernetes" (dict "pools" .))) }}
{{- end }}
{{- if and $values.vendorLabels (not $values.labels) (not $config.export) }}
{{- fail "vendorLabels needs labels=true, or an [[export]] of the labels in extraConfig" }}
{{- end }}
{{- toToml $config | trim }}
{{- end }}

{{- define "devagent.image" -}}
{{ list .Values.image.registry .Values.image.repository | compact | join "/" }}
{{- ternary (print "@" .Values.image.digest) (print ":" (.Values.image.tag | default .Chart.AppVersion)) (ne .Values.image.digest "") }}
{{- end }}

{{- /* Only devagent can take its own taint away again, so its pods tolerate that. */}}
{{- define "devagent.tolerations" -}}
{{- $tolerations := .Values.tolerations | default list }}
{{- $taints := list .Values.condition.taint }}
{{- range include "devagent.kubernetesTables" . | fromJsonArray }}{{ $taints = append $taints .taint }}{{ end }}
{{- range compact $taints | uniq }}
{{- $tolerations = append $tolerations (dict "key" (splitList ":" . | first) "operator" "Exists") }}
{{- end }}
{{- if include "devagent.repairs" . }}
{{- $tolerations = append $tolerations (dict "key" "devagent.io/repairing" "operator" "Exists") }}
{{- end }}
{{- toYaml $tolerations }}
{{- end }}

{{- /* The affinity for (dict "root" $ "pool" KEY): the user's, with each term kept to the pool's nodes. */}}
{{- define "devagent.affinity" -}}
{{- $values := .root.Values }}
{{- $affinity := deepCopy ($values.affinity | default dict) }}
{{- if $values.pools }}
{{- $rule := dict "key" $values.poolLabel "operator" "NotIn" "values" (keys $values.pools | sortAlpha) }}
{{- if .pool }}{{ $rule = dict "key" $values.poolLabel "operator" "In" "values" (list .pool) }}{{ end }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $rule) }}
{{- end }}
{{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
{{- end }}
{{- with $affinity }}{{ toYaml . }}{{ end }}
{{- end }}
