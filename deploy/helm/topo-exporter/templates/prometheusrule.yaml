{{- if .Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "topo-exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "topo-exporter.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec: {{- .Files.Get "files/rules.yml" | nindent 2 }}
{{- end }}
