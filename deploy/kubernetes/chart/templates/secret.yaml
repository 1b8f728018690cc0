{{- if not .Values.existingSecret }}
{{- /* An upgrade keeps the existing keys, so that new pods can talk to old ones. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" .Release.Name)).data | default dict -}}
apiVersion: v1
kind: Secret
metadata: {{- include "twostroke.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "TWOSTROKE_CLUSTER_KEY" "TWOSTROKE_ADMIN_API_KEY" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
