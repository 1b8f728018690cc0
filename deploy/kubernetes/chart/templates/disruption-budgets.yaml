{{- if .Values.disruptionBudget.enabled }}
{{- range list "router" "prefill" "decode" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "twostroke.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "twostroke.componentLabels" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
