{{- if (.Values.serviceMonitor).enabled -}}
{{- if .Values.podMonitor.enabled }}
{{- fail "enable only one of podMonitor and serviceMonitor, or every node is scraped twice" }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "topo-exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "topo-exporter.labels" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "topo-exporter.selector" . | nindent 6 }}
  endpoints: {{- include "topo-exporter.endpoint" (list . .Values.serviceMonitor) | nindent 4 }}
{{- end }}
