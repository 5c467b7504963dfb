{{- define "topo-exporter.name" -}}
{{- if contains "topo-exporter" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ .Release.Name }}-topo-exporter
{{- end -}}
{{- end }}

{{- define "topo-exporter.selector" -}}
app.kubernetes.io/name: topo-exporter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* An object's labels. Takes a list: the root context, and the user's labels. */}}
{{- define "topo-exporter.labels" -}}
{{- $root := first . -}}
{{- $labels := include "topo-exporter.selector" $root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- merge $labels (last . | default dict) | toYaml -}}
{{- end }}

{{/* The container's environment. A variable that a value decides is refused in env, so that neither wins silently. */}}
{{- define "topo-exporter.env" -}}
{{- $fixed := dict "TOPO_WEB_LISTEN_ADDRESS" ":10074" -}}
{{- if .Values.podAttribution.enabled -}}
{{- $_ := set $fixed "TOPO_OWNERS" "kubernetes" -}}
{{- end -}}
{{- if (.Values.metrics).dcgm -}}
{{- $_ := set $fixed "TOPO_METRICS_DCGM" (.Values.metrics).dcgm -}}
{{- end -}}
{{- if .Values.webConfig.secretName -}}
{{- $_ := set $fixed "TOPO_WEB_CONFIG_FILE" "/etc/topo-exporter/web-config.yml" -}}
{{- end -}}
{{- if .Values.hostDriver.path -}}
{{- $_ := set $fixed "TOPO_NVML_LIBRARY" (print "/host/driver/" .Values.hostDriver.library) -}}
{{- end -}}
{{- if eq .Values.privilege "mig" -}}
{{- $_ := set $fixed "NVIDIA_MIG_MONITOR_DEVICES" "all" -}}
{{- end -}}
{{- $env := dict "TOPO_CPU_ACCESSIBLE_TO" "host" "NVIDIA_VISIBLE_DEVICES" "all" "NVIDIA_DRIVER_CAPABILITIES" "utility" -}}
{{- range $name, $value := .Values.env -}}
{{- if hasKey $fixed $name -}}
{{- fail (printf "env.%s cannot be set: the chart sets it to %s" $name (get $fixed $name)) -}}
{{- end -}}
{{- $_ := set $env $name $value -}}
{{- end -}}
{{- range $name, $value := merge $env $fixed }}
- name: {{ $name }}
  value: {{ $value | quote }}
{{- end -}}
{{- if and (.Values.metrics).dcgm (not (hasKey $env "NODE_NAME")) }}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- end -}}
{{- end }}

{{- define "topo-exporter.probe" -}}
httpGet:
  path: {{ last . }}
  port: metrics
  scheme: {{ ternary "HTTPS" "HTTP" (first .).Values.webConfig.tls }}
timeoutSeconds: 5
{{- end }}
