{{/* A pool's values, merged over those of `workers`. Takes a list of the root and a role. */}}
{{- define "twostroke.pool" -}}
{{- $shared := (first .).Values.workers }}
{{- $own := get (first .).Values (last .) }}
{{- $pool := mergeOverwrite (deepCopy $shared) (deepCopy $own) }}
{{- range list "args" "env" }}
{{- $_ := set $pool . (concat (get $shared . | default list) (get $own . | default list)) }}
{{- end }}
{{- toYaml $pool }}
{{- end }}

{{/* A pod template. Takes a dict of `root`, `role`, `own` and `isFirst`, which is true for host 0. */}}
{{- define "twostroke.workerPod" -}}
{{- $values := .root.Values }}
{{- $rdma := ternary $values.rdma dict $values.rdma.enabled }}
{{- $spans := gt (int .own.hosts) 1 }}
{{- $ranks := mul .own.hosts (max 1 .own.gpus) }}
{{- if and .own.gpus (mod $ranks .own.stages) }}
{{- fail (printf "%d stages cannot divide the %d GPUs of a %s worker" (int .own.stages) $ranks .role) }}
{{- end }}
{{- $tpSize := max 1 (div $ranks .own.stages) }}
{{- range $name, $size := pick .own "attnDpSize" "epSize" }}
{{- if and $.own.gpus (mod $tpSize $size) }}
{{- fail (printf "%s %d cannot divide the TP size %d of a %s worker" $name (int $size) $tpSize $.role) }}
{{- end }}
{{- end }}
{{- if and (gt (int .own.attnDpSize) 1) (gt (int .own.stages) 1) }}
{{- fail (printf "a %s worker cannot have both attnDpSize and stages" .role) }}
{{- end }}
{{- $image := required "image.worker is required: build deploy/Dockerfile, and push it" $values.image.worker }}
{{- $context := merge (dict "port" (include "twostroke.workerPort" .)) (pick . "root" "own") -}}
metadata:
  labels:
    {{- include "twostroke.componentLabels" (list .root .role) | nindent 4 }}
    {{- if .isFirst }}
    twostroke/role: {{ .role }}
    {{- end }}
  annotations:
    {{- include "twostroke.annotations" $context | nindent 4 }}
    {{- with $rdma.networks }}
    k8s.v1.cni.cncf.io/networks: {{ quote . }}
    {{- end }}
spec:
  {{- if $values.hostNetwork }}
  {{- $_ := set $context "more" (dict "hostNetwork" true "dnsPolicy" "ClusterFirstWithHostNet") }}
  {{- end }}
  {{- include "twostroke.podSpec" $context | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add .own.drainSeconds 15 }}
  {{- if $spans }}
  initContainers:
    - name: find-host-0
      image: {{ quote $image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [sh, -c, 'until getent hosts "$LWS_LEADER_ADDRESS"; do sleep 1; done']
      securityContext: {{- include "twostroke.securityContext" dict | nindent 8 }}
  {{- end }}
  containers:
    - name: worker
      image: {{ quote $image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [twostroke, {{ .role }}]
      args:
        - {{ printf "--model=%s" (required "model is required" $values.model) | quote }}
        - --host=$(POD_IP)
        - --token-port={{ add1 $context.port }}-{{ include "twostroke.lastTokenPort" . }}
        - --device={{ if .own.gpus }}cuda{{ else }}cpu{{ end }}
        - --tp-size={{ $tpSize }}
        {{- if gt (int .own.attnDpSize) 1 }}
        - --attn-dp-size={{ int .own.attnDpSize }}
        {{- end }}
        {{- if gt (int .own.epSize) 1 }}
        - --ep-size={{ int .own.epSize }}
        {{- end }}
        {{- if gt (int .own.stages) 1 }}
        - --pp-size={{ int .own.stages }}
        {{- end }}
        {{- if $spans }}
        - --nnodes={{ int .own.hosts }}
        - --node-rank=$(NODE_RANK)
        - --dist-init-addr=$(LWS_LEADER_ADDRESS):8099
        {{- end }}
        {{- if $rdma }}
        - --require-rdma
        {{- end }}
        {{- include "twostroke.args" $context | nindent 8 }}
      envFrom: {{- include "twostroke.envFrom" .root | nindent 8 }}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- if $spans }}
        - name: NODE_RANK
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}}
        {{- end }}
        - {name: HOME, value: /tmp}
        - {name: XDG_CACHE_HOME, value: /var/cache/models}
        {{- with .own.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: {{ $context.port }}}
      {{- $readiness := ternary "/readiness" "/health" .isFirst }}
      {{- include "twostroke.probes" (dict "startupSeconds" .own.startupSeconds "readiness" $readiness) | nindent 6 }}
      {{- $limits := deepCopy ($rdma.resources | default dict) }}
      {{- if .own.gpus }}{{ $_ := set $limits .own.gpuResource .own.gpus }}{{ end }}
      resources: {{- toYaml (mergeOverwrite (dict "limits" $limits) .own.resources) | nindent 8 }}
      securityContext: {{- include "twostroke.securityContext" $rdma | nindent 8 }}
      volumeMounts:
        - {name: models, mountPath: /var/cache/models}
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: models
      {{- toYaml ($values.modelVolume | default (dict "emptyDir" dict)) | nindent 6 }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .own.sharedMemory }}}
    - name: tmp
      emptyDir: {}
{{- end }}

{{/* The kind of object that runs a pool. Takes the pool's values. */}}
{{- define "twostroke.poolKind" -}}
{{- if gt (int .hosts) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end }}
{{- end }}
