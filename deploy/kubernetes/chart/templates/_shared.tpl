{{/* The release's name. It must leave room for the suffixes that LeaderWorkerSet and StatefulSet append. */}}
{{- define "twostroke.name" -}}
{{- if gt (len .Release.Name) 40 }}{{ fail "the release's name must have at most 40 characters" }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{/* The labels of every pod of the release. */}}
{{- define "twostroke.labels" -}}
app.kubernetes.io/name: twostroke
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These templates take a list of the root context and a component: router, prefill or decode. */}}
{{- define "twostroke.componentLabels" -}}
{{ include "twostroke.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "twostroke.metadata" -}}
name: {{ include "twostroke.name" (first .) }}-{{ last . }}
labels: {{- include "twostroke.componentLabels" . | nindent 2 }}
{{- end }}

{{/* The ports stay below the NodePort range, which they could collide with on the host network. */}}
{{- define "twostroke.workerPort" }}8100{{ end }}
{{- define "twostroke.lastTokenPort" }}8164{{ end }}
{{- define "twostroke.routerPort" }}8000{{ end }}

{{/* Annotations, podSpec and args take a dict of `root`, `port` and `own`: the router's values, or a pool's. */}}
{{- define "twostroke.annotations" -}}
{{ mergeOverwrite (dict "prometheus.io/scrape" "true" "prometheus.io/port" .port) .own.podAnnotations | toYaml }}
{{- end }}

{{- define "twostroke.podSpec" -}}
{{- $ours := "containers initContainers volumes hostNetwork serviceAccountName automountServiceAccountToken" }}
{{- range append (splitList " " $ours) "terminationGracePeriodSeconds" }}
{{- if hasKey $.own.podSpec . }}{{ fail (printf "`podSpec` cannot hold %s, which the chart sets" .) }}{{ end }}
{{- end }}
{{- $spec := dict "enableServiceLinks" false }}
{{- $_ := set $spec "securityContext" (dict "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- $_ := set $spec.securityContext "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range .root.Values.image.pullSecrets }}
{{- $_ := set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}
{{- toYaml (mergeOverwrite $spec (.more | default dict) .own.podSpec) }}
{{- end }}

{{- define "twostroke.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsGroup: 10001
{{- if .ipcLock }}
runAsUser: 0
capabilities: {drop: [ALL], add: [IPC_LOCK]}
{{- else }}
runAsUser: 10001
runAsNonRoot: true
capabilities: {drop: [ALL]}
{{- end }}
{{- end }}

{{/* The flags that the pod's ports, probes and grace period depend on, and then the user's. */}}
{{- define "twostroke.args" -}}
- --port={{ .port }}
- --shutdown-grace-period-secs={{ int .own.drainSeconds }}
{{- with .root.Values.allowedPeers }}
- {{ printf "--allowed-peers=%s" (join "," .) | quote }}
{{- end }}
{{- $ours := "model|model-path|host|port|token-port|shutdown-grace-period-secs|nnodes|node-rank|dist-init-addr" }}
{{- range .own.args }}
{{- if regexMatch (printf "^--(%s|ssl-certfile)(=|$)" $ours) (toString .) }}
{{- fail (printf "`args` cannot hold %s, because the pod's ports, probes and volumes would not follow it" .) }}
{{- end }}
{{- if regexMatch "^(--?pp|--pp-size|--pipeline-parallel-size)(=|$)" (toString .) }}
{{- fail (printf "`args` cannot hold %s; set `stages`, which divides the GPUs too" .) }}
{{- end }}
- {{ if kindIs "string" . }}{{ quote . }}{{ else }}{{ toJson . | quote }}{{ end }}
{{- end }}
{{- end }}

{{- define "twostroke.envFrom" -}}
- secretRef:
    name: {{ .Values.existingSecret | default (printf "%s-keys" (include "twostroke.name" .)) | quote }}
{{- end }}

{{/* A server answers 503 while it loads, and /health passes while it drains. */}}
{{- define "twostroke.probes" -}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (add1 .startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: {{ .readiness }}, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}
