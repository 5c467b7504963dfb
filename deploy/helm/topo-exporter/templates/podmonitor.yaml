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
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      scheme: {{ ternary "https" "http" .Values.webConfig.tls }}
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.podMonitor.basicAuth }}
      basicAuth: {{- toYaml . | nindent 8 }}
      {{- end }}
      # The series describe the node, so neither the pod's address nor its name may start new ones.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: labeldrop
          regex: pod
      {{- if .Values.podMonitor.honorLabels }}
      honorLabels: true
      {{- else if (.Values.metrics).dcgm }}
      # Prometheus renames the holder's namespace and container, since the target has those labels. It has no pod.
      metricRelabelings:
        - action: replace
          sourceLabels: [pod]
          targetLabel: exported_pod
        - action: labeldrop
          regex: pod
      {{- end }}
{{- end }}
