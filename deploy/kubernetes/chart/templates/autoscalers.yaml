{{- $signals := dict "prefill" "twostroke_queued_prompt_tokens" "decode" "twostroke_kv_usage" }}
{{- range $role, $signal := $signals }}
{{- $pool := include "twostroke.pool" (list $ $role) | fromYaml }}
{{- $name := printf "%s-%s" (include "twostroke.name" $) $role }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling has more minReplicas than maxReplicas" $role) }}
{{- end }}
---
{{- if eq $.Values.autoscaler.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "twostroke.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "twostroke.poolKind" $pool | nindent 4 }}
    name: {{ $name }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $.Values.autoscaler.behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "keda needs autoscaler.prometheusUrl" $.Values.autoscaler.prometheusUrl | quote }}
        {{- $series := printf `%s{namespace="%s",pod=~"%s-.+"}` $signal $.Release.Namespace $name }}
        query: 'sum({{ eq $role "decode" | ternary "avg" "sum" }} by (pod) (avg_over_time({{ $series }}[1m])))'
        threshold: {{ toJson .target | quote }}
        ignoreNullValues: "false"  # Otherwise a missed scrape would shrink the pool.
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "twostroke.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "twostroke.poolKind" $pool | nindent 4 }}
    name: {{ $name }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior: {{- toYaml $.Values.autoscaler.behavior | nindent 4 }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $signal }}}
        target: {type: AverageValue, averageValue: {{ toJson .target | quote }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
