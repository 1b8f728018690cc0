"""The rule for each flag of SGLang that is not also a flag of Twostroke. `sglang_translate.py` applies them.

An implied flag is accepted silently, an ignored one with a warning, and a refused one is an error. The tables
cover SGLang 1.0 and the flags that it has removed or renamed. `rule_table` explains `*` and `=`.
"""

from typing import get_args

from ...common.config.engine import SpeculativeAlgorithm
from .rules import Ignored, Implied, Refused, Renamed, rule_table

INTERNAL = Ignored("it only tunes SGLang's internals")

WORKER_FLAGS = rule_table(
    (Renamed("--dist-init-addr"), "--nccl-init-addr"),
    (Renamed("--disable-cuda-graph"), "--disable-decode-cuda-graph"),
    (Renamed("--disaggregation-ib-device"), "--mooncake-ib-device"),
    (Renamed("--log-format"), "--log-requests-format"),
    (Renamed("--enable-hierarchical-cache"), "--enable-hicache"),
    (
        Implied(),
        """--enable-metrics --enable-metrics-for-all-schedulers --enable-cache-report --enable-mixed-chunk
        --disaggregation-decode-enable-radix-cache --enable-priority-scheduling --disable-priority-preemption
        --enable-response-store --lora-strict-loading""",
    ),
    (
        Implied("there is no such feature to turn off"),
        """--no-enable-tf32-matmul --no-enable-decoder-swa-bounded-replay --no-enable-fused-qk-norm-rope
        --no-enable-flashmla-prefill-token-packing --no-enable-dsa-fused-indexer --no-dcp-replicate-q-proj
        --no-enable-tp-lm-head-all-to-all --no-enable-megamoe-for-layernorm-sp --no-ple-offload-embedding
        --no-speculative-enable-w4a4-mxfp4-megamoe --no-experts-shared-outer-loras --no-dllm-fdfo
        --no-mm-enable-dp-encoder --no-allow-private-media-hosts --no-allow-local-media-files""",
    ),
    (
        Implied("prefill and decode workers exchange their parallel sizes"),
        "--disaggregation-decode-tp --disaggregation-decode-dp --disaggregation-prefill-pp",
    ),
    (Ignored("code from a model's repository is never run"), "--trust-remote-code"),
    (Ignored("a request's own seed makes its sampling repeatable"), "--random-seed"),
    (Ignored("models are downloaded to `HF_HOME`"), "--download-dir"),
    (Ignored("every worker serves `/v1/embeddings`"), "--is-embedding"),
    (Ignored("each request goes to the replica with the fewest requests"), "--load-balance-method"),
    (Ignored("use `--chunked-prefill-size` instead"), "--max-prefill-tokens --prefill-max-requests"),
    (
        Ignored("requests are scheduled by `priority`, and then by arrival"),
        """--schedule-policy --schedule-conservativeness --shortest-prefill-aging-factor --uniboost-gamma
        --enable-uniboost-gamma-ada --priority-scheduling-preemption-threshold
        --abort-on-priority-when-disabled --enable-prefill-delayer --prefill-delayer-*
        --prefill-decode-interval --prefill-decode-interval-min-bs --min-free-slots-delay""",
    ),
    (
        Refused("a request's `priority` is 0 by default, and higher values go first"),
        "--schedule-low-priority-values-first --default-priority-value=0",
    ),
    (Ignored("use `--max-running-requests` instead"), "--max-running-requests-cap"),
    (Ignored("set `OTEL_SERVICE_NAME` instead"), "--otlp-service-name"),
    (
        Ignored("images are encoded in the engine, and cached by their own hash"),
        """--mm-attention-backend --mm-enable-dp-encoder --mm-processor-worker-num --mm-io-worker-num
        --mm-preprocess-cache-size-mb --mm-global-cache-backend --mm-feature-transport
        --enable-mm-global-cache --enable-prefix-mm-cache --enable-broadcast-mm-inputs-process
        --enable-token-space-processor --trust-mm-content-hashes""",
    ),
    (
        Ignored("images always go through transformers' PIL processors and its vision towers"),
        "--image-processor-backend --disable-fast-image-processor --enable-precise-embedding-interpolation",
    ),
    (Implied("a model that takes images is served with them"), "--enable-multimodal"),
    (Ignored("list the networks in `--allowed-media-networks` instead"), "--allow-private-media-hosts"),
    (Ignored("list the folders in `--allowed-local-media-path` instead"), "--allow-local-media-files"),
    (Ignored("use `--max-images-per-request` instead"), "--limit-mm-data-per-request"),
    (Ignored("an image file may have 30 MiB"), "--media-url-*"),
    (
        Refused("give `mm_processor_kwargs` in each request, or edit the model's files"),
        "--mm-process-config={}",
    ),
    (Ignored("requests with audio are refused"), "--asr-*"),
    (
        Ignored("it applies only to architectures that Twostroke does not load"),
        """--mamba-* --max-mamba-cache-size --enable-mamba-cache-stochastic-rounding --int8-mamba-ckpt-size
        --enable-int8-mamba-checkpoint --hybrid-cache-checkpoints-level --linear-attn-* --linear-replayssm-*
        --enable-linear-replayssm --enable-linear-replayssm-spec --dsa-* --dsv4-* --enable-dsa-*
        --enable-fp4-indexer --enable-flashindexer --enable-deepseek-v4-fp4-indexer --indexer-kv-cache-dtype
        --qsa-indexer-dtype --c128-page-size --enable-encoder-swa-bounded-replay
        --enable-decoder-swa-bounded-replay --swa-prefix-tails --enable-flashmla-prefill-token-packing
        --enable-hisparse --hisparse-config --engram-config --hierarchical-sparse-attention-extra-config
        --enable-hi-engram --hi-engram-config --ple-offload-* --inkling2-* --enable-scattered-sconv
        --context-bucket""",
    ),
    (Ignored("grammars always use llguidance"), "--grammar-backend"),
    (Ignored("the limit is 128"), "--disaggregation-max-top-logprobs-num"),
    (
        Ignored("use `--enable-hierarchical-cache` instead"),
        """--enable-lmcache --lmcache-config-file --enable-flexkv --flexkv-config-file
        --enable-unified-cache-external-linker --unified-cache-external-linker-* --enable-linker-mla-dedup""",
    ),
    (Ignored("the host tier is sized by `--hicache-ratio` or `--hicache-size`"), "--hicache-host-memory-*"),
    (
        Ignored("HiCache always writes whole pages through"),
        """--hicache-write-policy --hicache-io-backend --hicache-mem-layout --hicache-storage-key-scheme
        --hicache-storage-head-partition --hicache-storage-layer-partition""",
    ),
    (
        Refused("the store is named by `--hicache-storage-path`"),
        "--hicache-storage-backend-extra-config={}",
    ),
    (
        Ignored("the log goes to stderr, and the metrics are fixed"),
        """--log-level-http --log-requests-* --decode-log-interval --show-time-cost
        --enable-request-time-stats-logging --crash-dump-folder --bucket-* --collect-tokens-histogram
        --prompt-tokens-buckets --generation-tokens-buckets --extra-metric-labels --enable-mfu-metrics
        --uvicorn-access-log-exclude-prefixes --weight-version --log-schedule-decisions --trace-modules
        --tokenizer-metrics-* --enable-forward-pass-metrics --forward-pass-metrics-* --export-metrics-to-file
        --export-metrics-to-file-dir --expert-distribution-recorder-* --expert-balancedness-report-mode""",
    ),
    (
        INTERNAL,
        """--attention-backend --prefill-attention-backend --decode-attention-backend --sampling-backend
        --moe-runner-backend --triton-attention-* --flashinfer-* --disable-flashinfer-* --enable-flashinfer-*
        --cuda-graph-max-bs --cuda-graph-bs --cuda-graph-* --disable-cuda-graph-padding
        --disable-prefill-cuda-graph --enable-piecewise-cuda-graph --disable-piecewise-cuda-graph
        --piecewise-cuda-graph-* --enable-cudagraph-gc --enable-torch-compile --torch-compile-max-bs
        --disable-overlap-schedule --num-continuous-decode-steps --scheduler-recv-interval --sleep-on-idle
        --skip-server-warmup --warmups --radix-eviction-policy --retraction-policy
        --disable-chunked-prefix-cache --disable-shared-experts-fusion --disable-hybrid-swa-memory
        --swa-full-tokens-ratio --disable-custom-all-reduce --enable-nccl-nvls --enable-symm-mem
        --enable-torch-symm-mem --enable-mscclpp --enable-p2p-check --pre-warm-nccl --nccl-port --dist-timeout
        --numa-node --gc-* --soft-watchdog-timeout --enable-nan-detection --tokenizer-worker-num
        --detokenizer-worker-num --enable-tokenizer-batch-encode --enable-dynamic-batch-tokenizer
        --disable-outlines-disk-cache --model-loader-extra-config --weight-loader-* --file-storage-path
        --disaggregation-decode-polling-interval --disaggregation-decode-extra-slots
        --disaggregation-decode-allocation-policy --disaggregation-decode-first-token-stream
        --disaggregation-decode-retraction-backup --disaggregation-decode-host-receive-threshold
        --disaggregation-decode-radix-cache-prompt-only --optimistic-prefill-attempts --fp8-gemm-backend
        --fp4-gemm-backend --bf16-gemm-backend --enable-tf32-matmul --enable-lean-attention
        --enable-nvidia-megakernel --enable-amd-monokernel --monokernel-backend --enable-fused-qk-norm-rope
        --enable-fused-moe-sum-all-reduce --enforce-shared-experts-fusion
        --enforce-disable-flashinfer-allreduce-fusion --enable-aiter-allreduce-fusion
        --enable-rocm-allreduce-fusion --disable-aiter-* --boundary-reduction --enable-layernorm-sp
        --layernorm-sp-min-tokens --enable-attn-tp-input-scattered --disable-attn-tp-gather
        --enable-single-batch-overlap --mlx-enable-sampling --debug-cuda-graph --enable-profile-cuda-graph
        --enable-torch-compile-debug-mode --enable-layerwise-nvtx-marker --kv-canary --kv-canary-*
        --radix-eviction-policy-config --radix-cache-backend --enable-session-radix-cache
        --strip-thinking-cache --enable-unified-memory --enable-page-major-kv-layout
        --prefill-only-disable-kv-cache --prefill-kv-cache-dequant-dtype --hicache-storage-prefetch-retry-*
        --startup-weight-load-mode --engine-info-bootstrap-port --load-snapshot-publish-interval
        --tokenizer-backend --dynamic-batch-tokenizer-* --disable-tokenizer-batch-decode --batch-notify-size
        --enable-http-worker-reuseport""",
    ),
    (
        Ignored("there are no micro-batches, and at most two steps are in flight"),
        "--pp-max-micro-batch-size --max-micro-batch-size --pp-async-batch-depth --enable-dynamic-chunking",
    ),
    (
        Implied(
            "with DP attention, each attention rank has its own LM head, dense MLPs and control messages"
        ),
        "--enable-dp-lm-head --enable-dense-mlp-attn-tp --enable-dp-attention-local-control-broadcast",
    ),
    (
        Refused("the LM head is sharded over the TP ranks of one attention rank"),
        "--enable-tp-lm-head-all-to-all --lm-head-vp-size=1",
    ),
    (
        Refused("there is no context parallelism; use `--tp-size` or `--attn-dp-size`"),
        """--attn-cp-size=1 --attention-context-parallel-size=1 --dcp-size=1 --decode-context-parallel-size=1
        --dcp-* --enable-prefill-cp --cp-* --enable-cp-decode-attn-tp --enable-kv-cache-sharding""",
    ),
    (
        Ignored("DeepEP is not used, and two-batch overlap always cuts a batch in the middle"),
        "--deepep-config --tbo-token-distribution-threshold",
    ),
    (
        Refused("EP is set by `--ep-size` and `--moe-a2a-backend` alone, and experts are never moved"),
        """--enable-ep-moe --enable-deepep-moe --moe-dense-tp-size --deepep-*
        --enable-eplb --eplb-* --moe-dp-size=1
        --moe-data-parallel-size=1 --ep-num-redundant-experts=0 --ep-dispatch-algorithm
        --init-expert-location=trivial --elastic-ep-* --enable-elastic-expert-backup --max-ep-size
        --enable-waterfill --fuseep-mode --moe-ascend-ops-config --enable-w4a4-mxfp4-megamoe
        --enable-megamoe-for-layernorm-sp --dwdp-size=1 --dense-dwdp-size=1 --kda-dwdp-size=1
        --shared-experts-* --enable-shared-experts-attn-tp""",
    ),
    (Refused("the KV cache's scales come from the checkpoint"), "--quantization-param-path"),
    (
        Refused("only `--quantization fp8` quantises at load time"),
        "--torchao-config --modelopt-* --quantize-and-serve --rl-quant-profile --enable-quant-communications",
    ),
    (
        Refused("weights stay on the device"),
        """--cpu-offload-gb=0 --offload-* --enable-memory-saver --enable-weights-cpu-backup
        --enable-draft-weights-cpu-backup --enable-paged-experts --paged-experts-* --kt-*""",
    ),
    (
        Refused("each worker reads its weights once, from `--model-path`"),
        """--custom-weight-loader --remote-instance-weight-loader-* --modelexpress-config --decrypted-*
        --weight-cache-mode=off --weight-cache-* --checkpoint-engine-wait-weights-before-ready""",
    ),
    (
        Ignored("drafts come from the longest n-gram match, of 2 to 8 tokens, in the request itself"),
        "--speculative-ngram-*",
    ),
    (INTERNAL, "--speculative-attention-mode --speculative-draft-attention-backend"),
    (Refused("a draft is one chain of tokens, not a tree"), "--speculative-eagle-topk=1"),
    (
        Refused("a draft token is accepted only if it equals the sampled one"),
        "--speculative-accept-threshold-*=1,1.0",
    ),
    (
        Refused("speculation has no such setting"),
        "--speculative-* --decoupled-spec-* --spec-trace-dir --enable-multi-layer-eagle --uno-lora-path",
    ),
    (
        Ignored("all of `--lora-paths` stay on the device, and a batch may mix any number of them"),
        """--max-device-loras --max-host-loras --device-lora-eviction-policy --lora-drain-wait-threshold
        --max-loras-per-batch --max-loaded-loras --lora-backend --lora-eviction-policy --max-lora-chunk-size
        --enable-lora-overlap-loading --max-loras --max-cpu-loras --fully-sharded-loras""",
    ),
    (Ignored("an adapter applies to every module for which it has weights"), "--lora-target-modules"),
    (Ignored("an adapter with weights that cannot be applied is always refused"), "--no-lora-strict-loading"),
    (Refused("adapters are computed in `--dtype`"), "--lora-dtype=auto"),
    (Refused("an adapter cannot add tokens"), "--lora-extra-vocab-size=0"),
    (Refused("an adapter cannot change experts"), "--experts-shared-outer-loras --lora-use-virtual-experts"),
    (
        Refused("a model is loaded unchanged; download it and edit the copy"),
        """--revision=main --json-model-override-args={} --tokenizer-mode=auto
        --model-config-parser=auto,hf --training-free-loop""",
    ),
    (
        Refused("give the template's file as `--chat-template`"),
        "--hf-chat-template-name --trust-request-chat-template",
    ),
    (Refused("only autoregressive language models are served"), "--model-type=auto,llm --dllm-*"),
    (
        Refused("there are no encoder workers, because only text is served"),
        "--encoder-* --language-only --enable-adaptive-dispatch-to-encoder",
    ),
    (Refused("use `twostroke up --ray` to run workers on Ray"), "--use-ray"),
    (
        Refused("defaults come from the model; set this in each request"),
        """--preferred-sampling-params --default-chat-template-kwargs --completion-template
        --constrained-json-* --stream-response-default-include-usage --return-input-ids
        --return-output-ids""",
    ),
    (
        Refused("any worker can switch roles, through the router's `POST /workers/{id}/role`"),
        "--enable-pd-role-switch",
    ),
    (
        Refused("`--enable-pdmux` chooses the SM partition from `--gap-target-ms`"),
        "--sm-group-num --pdmux-config-path",
    ),
    (Refused("give each setting as a flag"), "--config"),
    (
        Refused("there is no such feature"),
        """--skip-tokenizer-init --enable-fp32-lm-head
        --enable-custom-logit-processor --kv-events-config --tool-server --grpc-* --enable-http2
        --fastapi-root-path --ssl-keyfile-password --enable-ssl-refresh --http2-* --sidecar --sidecar-args
        --dry-run --enable-watermark --watermark-* --enable-return-* --return-hidden-states-mode
        --return-aux-hidden-state-layer-ids --enable-mis --enable-prefill-weight-versions
        --sampling-mask-max-tokens --rl-on-policy-target --enable-strict-thinking --enable-streaming-session
        --disable-normalize-embedding --model-checksum --delete-ckpt-after-loading
        --checkpoint-prepare-on-startup --gated-launch-port --load-publish-endpoint=off --forward-hooks
        --msprobe-dump-config --debug-tensor-dump-layers --debug-tensor-dump-input-file""",
    ),
)

ROUTER_FLAGS = rule_table(
    (Renamed("--request-timeout-secs"), "--timeout"),
    (Renamed("--ssl-certfile"), "--tls-cert-path"),
    (Renamed("--ssl-keyfile"), "--tls-key-path"),
    (Renamed("--ssl-ca-certs"), "--ca-cert-paths"),
    (Implied("it is always on, and makes 30000 the default port"), "--pd-disaggregation"),
    (
        Implied("the ports go with the `--prefill` URLs: one for all, or one each"),
        "--prefill-bootstrap-ports",
    ),
    (Implied("the router always treats each replica as a worker"), "--dp-aware"),
    (
        Ignored("`cache_aware` weighs cached tokens against queues, without thresholds"),
        "--cache-threshold --balance-abs-threshold --balance-rel-threshold",
    ),
    (
        Ignored("workers report their evictions, and the index has a fixed limit"),
        "--eviction-interval-secs --max-tree-size",
    ),
    (
        Ignored("there is no `bucket` or `manual` policy"),
        "--bucket-adjust-interval-secs --max-idle-secs --assignment-mode",
    ),
    (
        Ignored("the router checks workers continuously, and waits for them indefinitely"),
        """--worker-startup-timeout-secs --worker-startup-check-interval --health-check-interval-secs
        --health-check-endpoint --health-failure-threshold --health-success-threshold --disable-health-check
        --cb-* --disable-circuit-breaker""",
    ),
    (
        Ignored("the retry backoff starts at 50 ms, and doubles"),
        "--retry-initial-backoff-ms --retry-max-backoff-ms --retry-backoff-multiplier --retry-jitter-factor",
    ),
    (
        Ignored("requests queue on the workers, up to their `--max-queued-requests`"),
        "--max-concurrent-requests --queue-size --queue-timeout-secs --rate-limit-tokens-per-second",
    ),
    (
        Ignored("`/metrics` is on `--port`"),
        "--prometheus-host --prometheus-port --prometheus-duration-buckets",
    ),
    (
        Ignored("the router takes this setting from the workers"),
        "--model-path --chat-template --tool-call-parser --reasoning-parser",
    ),
    (Ignored("no CORS headers are sent"), "--cors-allowed-origins"),
    (Ignored("the limit on a request body is fixed"), "--max-payload-size"),
    (
        Ignored("the log goes to stderr, and a request's id is its `rid`"),
        "--log-dir --log-interval --request-id-headers",
    ),
    (INTERNAL, "--rust-lb --tokenizer-cache-*"),
    (Refused("every worker has a role; give them as `--prefill` and `--decode`"), "--worker-urls"),
    (
        Refused("clients authenticate with `--api-key`, `--admin-api-key` and the cluster key"),
        "--control-plane-* --jwt-* --client-cert-path --client-key-path",
    ),
    (
        Refused("there is no such feature"),
        """--enable-igw --backend=sglang --history-backend=memory,none --oracle-* --postgres-* --redis-*
        --mcp-config-path""",
    ),
)

# Each of SGLang's values maps to Twostroke's, with a warning if the two do not mean the same.
_POLICIES = {
    "po2": ("power_of_two", ""),
    **dict.fromkeys(("bucket", "manual"), ("power_of_two", "there is no such policy")),
}
VALUES: dict[str, dict[str, tuple[str, str]]] = {
    "--model-impl": dict.fromkeys(("sglang", "vllm"), ("native", "")),
    "--dtype": {"half": ("float16", ""), "float": ("float32", "")},
    "--speculative-algorithm": {name.lower(): (name, "") for name in get_args(SpeculativeAlgorithm)},
    "--quantization": {
        "w8a8_fp8": ("fp8", "a checkpoint's own configuration says how it is stored"),
        **dict.fromkeys(("awq_marlin", "auto_awq"), ("awq", "")),
        **dict.fromkeys(("gptq_marlin", "auto_gptq"), ("gptq", "")),
        "compressed_tensors": ("compressed-tensors", ""),
        "modelopt_mixed": ("modelopt", ""),
        "gpt_oss_mxfp4": ("mxfp4", ""),
    },
    "--moe-a2a-backend": {"deepep": ("torch", "torch.distributed's all-to-all is used, and not DeepEP")},
    "--kv-cache-dtype": {"bf16": ("bfloat16", ""), "fp8": ("fp8_e4m3", "")},
    "--hicache-storage-backend": {
        "valkey": ("redis", ""),
        "fast_file": ("file", "there is one backend for local files"),
    },
    "--load-format": dict.fromkeys(
        ("fastsafetensors", "instanttensor", "layered", "runai_streamer"),
        ("safetensors", "there is one loader for these files"),
    ),
    "--hicache-storage-prefetch-policy": {
        "best_effort": ("timeout", "a request waits for storage only while that is faster than recomputing")
    },
    "--log-level": {"warn": ("warning", ""), "critical": ("error", "")},
    "--disaggregation-transfer-backend": {"mooncake_tcp": ("mooncake", "it uses RDMA if there is a NIC")},
    **dict.fromkeys(("--policy", "--prefill-policy", "--decode-policy"), _POLICIES),
}

# These flags take a count with a suffix, such as `128k` or `32Ki`.
COUNT_FLAGS = ("--context-length", "--max-total-tokens")
COUNT_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
