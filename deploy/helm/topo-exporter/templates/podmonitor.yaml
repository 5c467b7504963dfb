{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "topo-exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "topo-exporter.labels" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "topo-exporter.selector" . | nindent 6 }}
  podMetricsEndpoints: {{- include "topo-exporter.endpoint" (list . .Values.podMonitor) | nindent 4 }}
{{- end }}
