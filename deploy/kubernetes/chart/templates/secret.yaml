{{- if not .Values.existingSecret }}
{{- /* An upgrade keeps the keys, or its new pods could not talk to the old. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" .Release.Name)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata: {{- include "twostroke.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "TWOSTROKE_CLUSTER_KEY" "TWOSTROKE_ADMIN_API_KEY" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
