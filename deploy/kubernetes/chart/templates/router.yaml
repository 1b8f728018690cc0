{{- $own := .Values.router }}
{{- $context := dict "root" . "own" $own "port" (include "twostroke.routerPort" .) }}
{{- $name := printf "%s-router" (include "twostroke.name" .) }}
{{- /* Workers of release 0.1.0 do not send their tokenizer, so the router mounts the model's volume to read it. */}}
{{- $isFolder := hasPrefix "/var/cache/models" .Values.model }}
{{- if and $isFolder (not .Values.modelVolume) }}
{{- fail "a model below /var/cache/models needs the modelVolume that holds it" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ int $own.replicas }}
  {{- /* A router is ready only once the workers are. */}}
  {{- $startup := max .Values.workers.startupSeconds .Values.prefill.startupSeconds .Values.decode.startupSeconds }}
  progressDeadlineSeconds: {{ add $startup 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "twostroke.componentLabels" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "twostroke.componentLabels" (list . "router") | nindent 8 }}
      annotations: {{- include "twostroke.annotations" $context | nindent 8 }}
    spec:
      {{- include "twostroke.podSpec" $context | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add $own.preStopSeconds $own.drainSeconds 15 }}
      containers:
        - name: router
          image: {{ required "image.router is required: build deploy/Dockerfile, and push it" .Values.image.router | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [twostroke, router]
          args:
            - "--host={{ if .Values.ipv6 }}::{{ else }}0.0.0.0{{ end }}"
            - --service-discovery
            - --service-discovery-namespace=$(POD_NAMESPACE)
            - --service-discovery-port={{ include "twostroke.workerPort" . }}
            - --selector=app.kubernetes.io/instance={{ .Release.Name }}
            - --prefill-selector=twostroke/role=prefill
            - --decode-selector=twostroke/role=decode
            {{- with $own.responseStoreUrl }}
            - {{ printf "--response-store-url=%s" . | quote }}
            {{- end }}
            {{- include "twostroke.args" $context | nindent 12 }}
          envFrom: {{- include "twostroke.envFrom" . | nindent 12 }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: HOME, value: /tmp}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $context.port }}}
          {{- include "twostroke.probes" (dict "startupSeconds" 300 "readiness" "/readiness") | nindent 10 }}
          {{- with $own.preStopSeconds }}
          lifecycle:
            preStop: {sleep: {seconds: {{ int . }}}}
          {{- end }}
          resources: {{- toYaml $own.resources | nindent 12 }}
          securityContext: {{- include "twostroke.securityContext" dict | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.modelVolume }}
            - {name: models, mountPath: /var/cache/models, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- with .Values.modelVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if .Values.ipv6 }}
  ipFamilyPolicy: PreferDualStack
  {{- end }}
  selector: {{- include "twostroke.componentLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
