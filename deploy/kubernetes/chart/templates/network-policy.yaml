{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $pools := "matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}]" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "twostroke.componentLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule whose `from` is empty would admit everybody. */}}
  {{- with concat $policy.clients $policy.scrapers }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ include "twostroke.routerPort" $ }}}]
  {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "twostroke.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "twostroke.labels" . | nindent 6 }}
    {{ $pools }}
  policyTypes: [Ingress]
  ingress:
    # The KV transfer libraries and NCCL choose their own ports.
    - from:
        - podSelector:
            matchLabels: {{- include "twostroke.labels" . | nindent 14 }}
            {{ $pools }}
    # These are the HTTP port and the token socket of each replica.
    - from:
        - podSelector:
            matchLabels: {{- include "twostroke.componentLabels" (list . "router") | nindent 14 }}
      ports: [{port: {{ include "twostroke.workerPort" . }}, endPort: {{ include "twostroke.lastTokenPort" . }}}]
    {{- with $policy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ include "twostroke.workerPort" $ }}}]
    {{- end }}
{{- end }}
