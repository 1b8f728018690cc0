# `make manifests` renders the chart with these into manifests.yaml.
model: Qwen/Qwen3-8B
image:
  router: twostroke-router:local
  worker: twostroke-worker:local
existingSecret: twostroke-keys
