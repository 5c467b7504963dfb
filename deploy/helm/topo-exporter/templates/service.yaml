{{- if or (.Values.service).enabled (.Values.serviceMonitor).enabled -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "topo-exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "topo-exporter.labels" (list . (.Values.service).labels) | nindent 4 }}
  {{- with (.Values.service).annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ (.Values.service).type | default "ClusterIP" }}
  selector: {{- include "topo-exporter.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ (.Values.service).port | default 10074 }}
      targetPort: metrics
{{- end }}
