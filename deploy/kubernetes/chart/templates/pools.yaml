{{- if and (not .Values.rdma.enabled) (or .Values.rdma.resources .Values.rdma.networks) }}
{{- fail "rdma.resources and rdma.networks need rdma.enabled" }}
{{- end }}
{{- /* Deterministic workers pair only with each other, and only at one TP size, which `args` may override. */}}
{{- $arithmetic := dict }}
{{- range list "prefill" "decode" }}
{{- $pool := include "twostroke.pool" (list $ .) | fromYaml }}
{{- $tpSize := max 1 (div (mul $pool.hosts (max 1 $pool.gpus)) $pool.stages) }}
{{- $setsTp := regexMatch "(^| )(--tp-size|--tensor-parallel-size|--?tp)[= ]" (join " " $pool.args) }}
{{- $isOn := has "--enable-deterministic-inference" $pool.args }}
{{- $_ := set $arithmetic . (dict "isOn" $isOn "tpSize" (ternary 0 $tpSize $setsTp)) }}
{{- end }}
{{- with $arithmetic }}
{{- if ne .prefill.isOn .decode.isOn }}
{{- fail "only one pool has --enable-deterministic-inference; put it in workers.args" }}
{{- end }}
{{- if and .prefill.isOn .prefill.tpSize .decode.tpSize (ne .prefill.tpSize .decode.tpSize) }}
{{- fail "--enable-deterministic-inference needs one TP size; give both pools the same GPUs for each stage" }}
{{- end }}
{{- end }}
{{- /* Prefill computes the KV of an MTP or EAGLE-3 head, so both pools need the head. */}}
{{- $headFlags := "(?i)--speculative-algo(rithm)?[= ](nextn|eagle)|method[\"=: ]+(eagle3|[a-z0-9_]*mtp)" }}
{{- $hasHead := dict }}
{{- range list "prefill" "decode" }}
{{- $pool := include "twostroke.pool" (list $ .) | fromYaml }}
{{- $_ := set $hasHead . (regexMatch $headFlags (join " " $pool.args)) }}
{{- end }}
{{- if ne $hasHead.prefill $hasHead.decode }}
{{- fail "only one pool has an MTP or EAGLE-3 head; put the speculation flags in workers.args" }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := include "twostroke.pool" (list $ $role) | fromYaml }}
{{- $first := dict "root" $ "role" $role "own" $pool "isFirst" true }}
---
{{ include "twostroke.poolKind" $pool }}
metadata: {{- include "twostroke.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not (or $pool.autoscaling.enabled (kindIs "invalid" $pool.replicas)) }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  {{- if gt (int $pool.hosts) 1 }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ pick $pool "maxSurge" "maxUnavailable" | toJson }}
  leaderWorkerTemplate:
    size: {{ int $pool.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "twostroke.workerPod" $first | nindent 6 }}
    workerTemplate: {{- include "twostroke.workerPod" (set (omit $first "isFirst") "isFirst" false) | nindent 6 }}
  {{- else }}
  minReadySeconds: {{ int $pool.minReadySeconds }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds $pool.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{ pick $pool "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels: {{- include "twostroke.componentLabels" (list $ $role) | nindent 6 }}
  template: {{- include "twostroke.workerPod" $first | nindent 4 }}
  {{- end }}
{{- end }}
