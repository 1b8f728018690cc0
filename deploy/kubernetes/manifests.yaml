---
# Source: twostroke/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 8000}]
---
# Source: twostroke/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twostroke-workers
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: workers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}]
  policyTypes: [Ingress]
  ingress:
    # The KV transfer libraries and NCCL choose their own ports.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: twostroke
              app.kubernetes.io/instance: "twostroke"
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}]
    # These are the HTTP port and the token socket of each replica.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: twostroke
              app.kubernetes.io/instance: "twostroke"
              app.kubernetes.io/component: router
      ports: [{port: 8100, endPort: 8164}]
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 8100}]

---
# Source: twostroke/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: router
---
# Source: twostroke/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: twostroke-prefill
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: prefill
---
# Source: twostroke/templates/disruption-budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: twostroke-decode
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: decode

---
# Source: twostroke/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
---
# Source: twostroke/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: twostroke/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: twostroke-router}
subjects:
  - {kind: ServiceAccount, name: twostroke-router}

---
# Source: twostroke/templates/router.yaml
apiVersion: v1
kind: Service
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}

---
# Source: twostroke/templates/pools.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: twostroke-prefill
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: prefill
spec:
  minReadySeconds: 10
  progressDeadlineSeconds: 2410
  strategy:
    rollingUpdate: {"maxSurge":1,"maxUnavailable":0}
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/name: twostroke
        app.kubernetes.io/instance: "twostroke"
        app.kubernetes.io/component: prefill
        twostroke/role: prefill
      annotations:
        prometheus.io/port: "8100"
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135
      containers:
        - name: worker
          image: "twostroke-worker:local"
          imagePullPolicy: IfNotPresent
          command: [twostroke, prefill]
          args:
            - "--model=Qwen/Qwen3-8B"
            - --host=$(POD_IP)
            - --token-port=8101-8164
            - --device=cuda
            - --tp-size=1
            - --port=8100
            - --shutdown-grace-period-secs=120
          envFrom:
            - secretRef:
                name: "twostroke-keys"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /var/cache/models}
          ports:
            - {name: http, containerPort: 8100}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsGroup: 10001
            runAsUser: 10001
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/cache/models}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}
---
# Source: twostroke/templates/pools.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: twostroke-decode
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: decode
spec:
  minReadySeconds: 10
  progressDeadlineSeconds: 2410
  strategy:
    rollingUpdate: {"maxSurge":1,"maxUnavailable":0}
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: twostroke
        app.kubernetes.io/instance: "twostroke"
        app.kubernetes.io/component: decode
        twostroke/role: decode
      annotations:
        prometheus.io/port: "8100"
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135
      containers:
        - name: worker
          image: "twostroke-worker:local"
          imagePullPolicy: IfNotPresent
          command: [twostroke, decode]
          args:
            - "--model=Qwen/Qwen3-8B"
            - --host=$(POD_IP)
            - --token-port=8101-8164
            - --device=cuda
            - --tp-size=1
            - --port=8100
            - --shutdown-grace-period-secs=120
          envFrom:
            - secretRef:
                name: "twostroke-keys"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /var/cache/models}
          ports:
            - {name: http, containerPort: 8100}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsGroup: 10001
            runAsUser: 10001
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/cache/models}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}

---
# Source: twostroke/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: twostroke-router
  labels:
    app.kubernetes.io/name: twostroke
    app.kubernetes.io/instance: "twostroke"
    app.kubernetes.io/component: router
spec:
  replicas: 2
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: twostroke
      app.kubernetes.io/instance: "twostroke"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: twostroke
        app.kubernetes.io/instance: "twostroke"
        app.kubernetes.io/component: router
      annotations:
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: twostroke-router
      terminationGracePeriodSeconds: 320
      containers:
        - name: router
          image: "twostroke-router:local"
          imagePullPolicy: IfNotPresent
          command: [twostroke, router]
          args:
            - "--host=0.0.0.0"
            - --service-discovery
            - --service-discovery-namespace=$(POD_NAMESPACE)
            - --service-discovery-port=8100
            - --selector=app.kubernetes.io/instance=twostroke
            - --prefill-selector=twostroke/role=prefill
            - --decode-selector=twostroke/role=decode
            - --port=8000
            - --shutdown-grace-period-secs=300
          envFrom:
            - secretRef:
                name: "twostroke-keys"
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: HOME, value: /tmp}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsGroup: 10001
            runAsUser: 10001
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
