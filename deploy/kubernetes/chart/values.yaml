# A Hugging Face name, or a folder below /var/cache/models, where `modelVolume` is mounted. Required.
model: ""

# Build both images from deploy/Dockerfile, and push them to your registry. Required.
image:
  router: ""
  worker: ""
  pullPolicy: IfNotPresent
  pullSecrets: []  # the names of image pull Secrets

# A Secret whose entries become every pod's environment. It must hold TWOSTROKE_CLUSTER_KEY, and may hold
# TWOSTROKE_API_KEY, TWOSTROKE_ADMIN_API_KEY, TWOSTROKE_RESPONSE_STORE_PASSWORD and HF_TOKEN. If empty, the
# chart creates one with a cluster key and an admin key.
existingSecret: ""

# Any volume source that all pods can mount, such as `persistentVolumeClaim: {claimName: models}`. Workers
# download into it. If empty, each pod downloads the model for itself.
modelVolume: {}

# The values for both pools. `prefill` and `decode` can override each of them, and append to `args` and `env`.
workers:
  replicas: null  # if unset, a pool starts at 1 and upgrades keep its size; not used with `autoscaling`
  args: []  # flags of `twostroke prefill` and `twostroke decode`
  env: []
  gpus: 1  # GPUs per pod; 0 runs on the CPU. Unless `args` has --tp-size, TP uses all the GPUs of a stage
  gpuResource: nvidia.com/gpu
  hosts: 1  # pods per worker; more than 1 needs LeaderWorkerSet
  stages: 1  # the pipeline parallel (PP) size; a worker's GPUs are divided among the stages
  attnDpSize: 1  # with DP attention, the attention ranks among which an MoE worker's GPUs are divided
  epSize: 1  # the expert parallel (EP) size; `--moe-a2a-backend` in `args` sets it to all GPUs of a stage
  resources: {}  # container resources other than GPUs and RDMA devices
  sharedMemory: 2Gi
  startupSeconds: 1800  # the time allowed to download and load the model, after which the pod restarts
  drainSeconds: 120  # the time that open requests get at shutdown, after which the router moves them
  minReadySeconds: 10  # lets the routers connect to a new pod before an old one goes; only with `hosts: 1`
  maxSurge: 1  # a rolling update needs GPUs for this many more workers
  maxUnavailable: 0
  podAnnotations: {}
  podSpec: {}  # further fields of the pod, such as nodeSelector, tolerations or runtimeClassName

prefill:
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: 8192  # the target number of queued prompt tokens per worker

decode:
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: 0.7  # the target for the mean KV cache usage

router:
  replicas: 2
  # The Redis or Valkey server in which the routers share stored responses, such as redis://valkey:6379. If
  # empty, `previous_response_id` works only when a request reaches the router that served the previous one.
  responseStoreUrl: ""
  args: []  # flags of `twostroke router`
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  drainSeconds: 300  # the time that open requests get at shutdown, after which they fail
  preStopSeconds: 5  # a delay before the drain, so that the Service stops sending new requests
  podAnnotations: {}
  podSpec: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

autoscaler:
  kind: prometheus-adapter  # or keda
  prometheusUrl: ""  # the Prometheus server that KEDA queries
  behavior:  # the HorizontalPodAutoscaler's behaviour; it is slow because a worker takes minutes to start
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]

# Creates a PodMonitor for the Prometheus operator. Otherwise, use the pods' prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

rdma:
  enabled: false  # if true, workers refuse to start without RDMA
  resources: {}  # the resources of your RDMA device plugin, such as `rdma/hca: 1`
  networks: ""  # secondary networks, as Multus names them
  # Lets the workers pin their KV pools. Kubernetes gives a capability only to root, so they then run as root
  # with no other capability. Turn it off where the container runtime sets no limit on locked memory.
  ipcLock: true

# Puts the workers on the host network. A node then fits only one worker, and no NetworkPolicy protects it.
hostNetwork: false

# The router also listens on IPv6, and its Service uses every IP family of the cluster.
ipv6: false

# The networks in which pods may connect to each other, such as the cluster's pod CIDR. Empty allows any.
allowedPeers: []

# Both lists have the format of a NetworkPolicy's `from`. An empty list admits nobody.
networkPolicy:
  enabled: true
  clients:  # the peers that may call the router
    - podSelector: {}
  scrapers:  # the peers that may call the HTTP port of every pod
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# A PodDisruptionBudget for each pool and for the routers. It limits evictions, as when a node is drained.
disruptionBudget:
  enabled: true
  maxUnavailable: 1
