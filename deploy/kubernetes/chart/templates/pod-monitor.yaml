{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "twostroke.name" . | quote }}
  labels: {{- toYaml (merge (include "twostroke.labels" . | fromYaml) .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "twostroke.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, interval: 10s}
{{- end }}
