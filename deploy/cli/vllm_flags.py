"""The rule for each flag of `vllm serve`. `vllm_advice.py` turns them into advice.

The tables cover vLLM 0.36, and a few removed flags that older guides still show. `rule_table` explains `*`
and `=`. A `--no-` form has a row only if it asks for something other than Twostroke's default.
"""

from . import vllm_values
from .rules import Converted, Ignored, Implied, Refused, Renamed, rule_table

ALIASES = {
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-asc": "--api-server-count",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}

VLLM_FLAGS = rule_table(
    (Renamed("--tokenizer-path"), "--tokenizer"),
    (Renamed("--page-size"), "--block-size"),
    (Renamed("--max-running-requests"), "--max-num-seqs"),
    (Renamed("--disable-cuda-graph"), "--enforce-eager"),
    (Renamed("--disable-radix-cache"), "--no-enable-prefix-caching"),
    (Renamed("--log-requests"), "--enable-log-requests"),
    (Renamed("--shutdown-grace-period-secs"), "--shutdown-timeout"),
    (
        Converted(
            "--context-length",
            vllm_values.context_length,
            "the default is the longest context that the model and the KV pool allow",
        ),
        "--max-model-len",
    ),
    (
        Converted(
            "--mem-fraction-static",
            lambda value, _: ["--mem-fraction-static", value],
            "that fraction is for the weights and the KV pool, and activations come on top of it",
        ),
        "--gpu-memory-utilization",
    ),
    (
        Converted(
            "--chunked-prefill-size",
            vllm_values.chunk_size,
            "that is a step's budget of prompt tokens, or -1 for no limit",
        ),
        "--max-num-batched-tokens --no-enable-chunked-prefill",
    ),
    (
        Converted(
            "--max-queued-requests",
            lambda value, _: ["--max-queued-requests", value],
            "that limit counts only the waiting requests of one engine, and further ones get a 429",
        ),
        "--max-num-queued-reqs",
    ),
    (
        Converted("--max-total-tokens", vllm_values.pool_size, "the pool is sized in tokens, not in blocks"),
        "--num-gpu-blocks-override",
    ),
    (
        Converted("--hicache-size", vllm_values.host_tier_size, "that size is in GB for each TP rank"),
        "--kv-offloading-size",
    ),
    (
        Converted(
            "--ep-size",
            vllm_values.expert_parallel_size,
            "experts are spread over all ranks; several DP ranks become DP attention, where `--tp-size`, "
            "`--max-running-requests` and `--chunked-prefill-size` count all of them together",
        ),
        "--enable-expert-parallel",
    ),
    (
        Converted("--dist-init-addr", vllm_values.rendezvous_address, "one flag takes the host and the port"),
        "--master-addr --master-port",
    ),
    (
        Converted(
            "--sampling-defaults",
            vllm_values.sampling_defaults,
            "`model` reads the model's generation_config.json, and `openai` does not",
        ),
        "--generation-config",
    ),
    (
        Converted(
            "--speculative-algorithm",
            vllm_values.speculation,
            "only the keys `method`, `model` and `num_speculative_tokens` carry over",
        ),
        "--speculative-config",
    ),
    (
        Converted(
            "--disaggregation-transfer-backend",
            vllm_values.disaggregation,
            "start each worker as prefill or decode, also for `kv_both`, behind `twostroke router`",
        ),
        "--kv-transfer-config",
    ),
    (
        Implied(),
        """--enable-prefix-caching --enable-chunked-prefill --async-scheduling --enable-prompt-tokens-details
        --enable-request-id-headers --enable-server-load-tracking""",
    ),
    (
        Implied("tool calls and reasoning are parsed by default, in the format of the chat template"),
        "--enable-auto-tool-choice --enable-reasoning",
    ),
    (Implied("LoRA is off unless adapters are given"), "--no-enable-lora --disable-lora"),
    (Ignored("a host with a `--node-rank` above 0 serves no API"), "--headless --headless-*"),
    (Ignored("code from a model's repository is never run"), "--trust-remote-code --code-revision"),
    (Ignored("a request's own `seed` makes its sampling repeatable"), "--seed"),
    (Ignored("set `HF_TOKEN` instead"), "--hf-token"),
    (Ignored("set `HF_HOME` instead"), "--download-dir"),
    (Ignored("a request may ask for up to 128 logprobs for each token"), "--max-logprobs"),
    (Ignored("grammars always use llguidance"), "--guided-decoding-backend"),
    (
        Ignored("use `--enable-hierarchical-cache` to keep KV pages in host memory"),
        "--kv-offloading-backend --swap-space",
    ),
    (
        Ignored("all adapters stay on the device, and a batch may mix any number of them"),
        "--max-loras --max-cpu-loras --fully-sharded-loras --specialize-active-lora --lora-split-k-reduction",
    ),
    (
        Converted("--max-images-per-request", vllm_values.image_limit, "audio and video are always refused"),
        "--limit-mm-per-prompt",
    ),
    (
        Refused("give `mm_processor_kwargs` in each request, or edit the model's files"),
        "--mm-processor-kwargs={}",
    ),
    (Refused("a transparent image is always put over white, and videos are refused"), "--media-io-kwargs={}"),
    (Refused("a request names its own adapter"), "--default-mm-loras"),
    (Ignored("use `--encoder-cache-size-mb` instead"), "--encoder-cache-size"),
    (Implied(), "--interleave-mm-strings --trust-request-mm-kwargs"),
    (
        Ignored("images are encoded in the engine, and cached by their own hash"),
        """--mm-processor-* --mm-hasher-algorithm --mm-shm-* --mm-encoder-tp-mode --mm-encoder-attn-*
        --mm-encoder-fp8-* --mm-tensor-* --mm-ipc-gpu-memory-gb --mm-device-do-normalize --skip-mm-profiling
        --disable-chunked-mm-input --enable-shm-tensor-arena""",
    ),
    (Ignored("requests with videos are refused"), "--video-pruning-*"),
    (
        Ignored("it applies only to architectures that Twostroke does not load"),
        """--mamba-* --enable-mamba-* --use-replayssm --replayssm-buffer-len --gdn-* --kda-* --cohere-*
        --sparse-indexer-topk-backend --swa-bounded-replay --kv-sharing-fast-prefill --enable-hc-sp
        --engram-config""",
    ),
    (
        Ignored("the log goes to stderr at `--log-level`, and the metrics are fixed"),
        """--logging-config --uvicorn-log-level --disable-uvicorn-access-log
        --disable-access-log-for-endpoints --disable-log-stats --aggregate-engine-logging --max-log-len
        --enable-log-outputs --enable-log-deltas --enable-logging-iteration-details --log-error-stack
        --use-tqdm-on-load --collect-detailed-traces --show-hidden-metrics-for-version --kv-cache-metrics
        --kv-cache-metrics-sample --cudagraph-metrics --enable-mfu-metrics --custom-histogram-buckets
        --jit-monitor-*""",
    ),
    (
        Ignored("it only tunes vLLM's internals"),
        """--optimization-level --performance-mode --compilation-config --cudagraph-capture-sizes
        --max-cudagraph-capture-size --max-seq-len-to-capture --attention-backend --attention-config
        --kernel-config --moe-backend --linear-backend --ir-op-priority --monokernel --use-fp64-gumbel
        --enable-flashinfer-autotune --enable-batch-sharded-sampling --disable-custom-all-reduce
        --disable-nccl-for-dp-synchronization --enable-cumem-allocator --enable-extensible-kv-cache
        --disable-hybrid-kv-cache-manager --prefix-caching-hash-algo --prefix-cache-retention-interval
        --prefix-match-unit --watermark --scheduler-reserve-full-isl --max-num-scheduled-tokens
        --max-num-active-seqs --max-num-inflight-kv-loads --max-async-kv-loads-per-step --long-prefill-*
        --prefill-schedule-interval --enable-prefill-hold --prefill-hold-* --cache-aware-admission-*
        --async-scheduling-depth --no-async-scheduling --num-scheduler-steps --pp-microbatch-min-tokens
        --api-server-count --renderer-num-workers --safetensors-* --shuffle-safetensors-files
        --model-loader-extra-config --ignore-patterns --pt-load-map-location --release-weight-page-cache
        --max-parallel-loading-workers --enable-ep-weight-filter --numa-bind --numa-bind-*
        --distributed-timeout-seconds --cpu-distributed-timeout-seconds --watchdog-config
        --fail-on-environ-validation --allow-deprecated-quantization --enable-layerwise-nvtx-tracing
        --ray-workers-use-nsight --enable-flash-late-interaction""",
    ),
    (
        Refused("requests always leave the queue by `priority`, and unlike in vLLM higher values go first"),
        "--scheduling-policy=fcfs",
    ),
    (
        Refused("every worker generates, and serves last-token embeddings; nothing else is pooled"),
        "--runner=auto,generate --convert=auto,none --task=auto,generate --pooler-config",
    ),
    (Refused("size the KV pool in tokens, with `--max-total-tokens`"), "--kv-cache-memory-bytes"),
    (Refused("limit the queue in requests, with `--max-queued-requests`"), "--max-num-queued-tokens"),
    (Refused("choose GPUs with `--base-gpu-id`, `--gpu-id-step` or `CUDA_VISIBLE_DEVICES`"), "--device-ids"),
    (
        Refused("span hosts with `--nnodes`, or run on Ray with `twostroke up --ray`"),
        "--distributed-executor-backend=mp,uni",
    ),
    (
        Refused("span hosts with `--attn-dp-size` and `--nnodes`, or put workers behind `twostroke router`"),
        """--data-parallel-* --dp-supervisor-* --dp-sync-interval --enable-fault-tolerance
        --fault-tolerance-config""",
    ),
    (
        Refused("attention is sharded only by TP"),
        """--decode-context-parallel-size=1 --prefill-context-parallel-size=1 --dcp-*
        --cp-kv-cache-interleave-size""",
    ),
    (
        Converted(
            "--moe-a2a-backend",
            vllm_values.all_to_all_backend,
            "tokens move with torch.distributed's collectives, and never with DeepEP or another library",
        ),
        "--all2all-backend",
    ),
    (Renamed("--enable-two-batch-overlap"), "--enable-dbo"),
    (Renamed("--tbo-decode-token-threshold"), "--dbo-decode-token-threshold"),
    (Renamed("--tbo-prefill-token-threshold"), "--dbo-prefill-token-threshold"),
    (
        Refused("EP is set by `--ep-size` and `--moe-a2a-backend` alone, and experts are never moved"),
        """--all2all-* --enable-eplb --eplb-config --expert-placement-strategy=linear --dbo-*
        --ubatch-size --enable-elastic-ep --elastic-ep-max-dp-size""",
    ),
    (
        Refused("weights stay on the device"),
        """--cpu-offload-gb=0 --cpu-offload-params --offload-* --enable-sleep-mode --sleep-*
        --enable-nccl-comm-suspend""",
    ),
    (
        Refused("`--quantization` and `--kv-cache-dtype` apply to all layers"),
        "--quantization-config --kv-cache-dtype-skip-layers",
    ),
    (
        Refused("a model is loaded unchanged from Hugging Face's format; download it and edit the copy"),
        """--revision=main --tokenizer-revision=main --hf-overrides={} --hf-config-path --rope-scaling
        --disable-sliding-window --config-format=auto,hf --tokenizer-mode=auto,hf
        --model-class-overrides --override-generation-config={}""",
    ),
    (
        Refused("an adapter applies whole, in `--dtype`, and only to attention and MLP layers"),
        """--lora-target-modules --lora-dtype=auto --enable-lora-embedding-modules --max-expert-lora-rank
        --enable-tower-connector-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
        --max-lora-cls-labels""",
    ),
    (
        Refused("set this in each request"),
        """--default-chat-template-kwargs --enable-force-include-usage --tool-strict-level --masked-token-ids
        --reasoning-effort-map --anthropic-disabled-thinking-effort=auto --exclude-tools-when-tool-choice-none
        --return-tokens-as-token-ids""",
    ),
    (
        Refused("the chat template is the model's, or the file `--chat-template`"),
        "--trust-request-chat-template --chat-template-content-format=auto --response-role=assistant",
    ),
    (Refused("grammars always use llguidance, with fixed options"), "--structured-outputs-config"),
    (Refused("logprobs are those of the raw logits"), "--logprobs-mode=raw_logprobs"),
    (
        Refused("there are no plug-ins"),
        """--tool-parser-plugin --reasoning-parser-plugin --io-processor-plugin --logits-processors
        --middleware --worker-cls=auto --worker-extension-cls --scheduler-cls
        --endpoint-plugin-stop-timeout""",
    ),
    (
        Refused("put a reverse proxy in front of the server for this"),
        """--ssl-cert-reqs=0 --ssl-ciphers --enable-ssl-refresh --uds --root-path --allowed-origins
        --allowed-methods --allowed-headers --allow-credentials --disable-fastapi-docs""",
    ),
    (Refused("the limits on a request are fixed"), "--h11-* --max-tokenize-tokens"),
    (Refused("give each setting as a flag"), "--config --additional-config={}"),
    (
        Refused("there is no such feature"),
        """--skip-tokenizer-init --tokens-only --enable-scale-out --enable-prompt-token-ids --grpc --grpc-port
        --enable-prompt-embeds --enable-mm-embeds --mm-encoder-only --ec-* --kv-events-config --tool-server
        --enable-return-routed-experts --return-sampling-mask --aux-output-config --enable-trace-replay
        --reasoning-config --watermark-config --diffusion-config --profiler-config --model-share-config
        --weight-transfer-config --checkpoint-prepare-on-startup --enable-per-request-metrics
        --per-request-spec-decode-metrics=none --sse-keep-alive-interval=0 --fingerprint-mode=none
        --fingerprint-value --enable-tokenizer-info-endpoint --enable-offline-docs""",
    ),
)

# Twostroke has these flags too, under these canonical names, but vLLM's take other values or mean more.
SHARED_FLAGS = rule_table(
    (
        Converted(
            "--served-model-name",
            lambda value, _: ["--served-model-name", value],
            "it takes one name, but a server with one model and no adapters answers to any name",
        ),
        "--served-model-name",
    ),
    (
        Converted(
            "--dp-size",
            lambda value, _: ["--dp-size", value],
            "each replica holds the whole model, unless `--enable-dp-attention` shares the experts",
        ),
        "--dp-size",
    ),
    (
        Converted(
            "--api-key",
            lambda value, _: ["--api-key", value],
            "there is one key, which guards all routes but health and metrics",
        ),
        "--api-key",
    ),
    (
        Refused("clients' certificates are not verified; Twostroke's flag of this name is for outgoing TLS"),
        "--ssl-ca-certs",
    ),
)
