{{- if (.Values.networkPolicy).enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "topo-exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "topo-exporter.labels" (list . dict) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "topo-exporter.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: metrics
          protocol: TCP
      {{- with .Values.networkPolicy.from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
