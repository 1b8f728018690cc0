"""The rule for each flag of SGLang that is not also a flag of Twostroke. `sglang_translate.py` applies them.

A `*` in a flag matches any ending.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Renamed:
    """The flag is another name for one of Twostroke's."""

    to: str


@dataclass(frozen=True)
class Implied:
    """The flag asks for something that Twostroke always does, so it is accepted without a warning."""

    note: str = "it is always on"


@dataclass(frozen=True)
class Ignored:
    """The flag cannot change a model's output, so it is accepted with a warning."""

    note: str = "it only tunes SGLang's internals"


@dataclass(frozen=True)
class Refused:
    """The flag would change the output or the cluster's topology, so it is an error.

    A value in `harmless` asks for no such change, and is accepted.
    """

    note: str
    harmless: tuple[str, ...] = ()


Rule = Renamed | Implied | Ignored | Refused


def _table(*rows: tuple[Rule, str]) -> dict[str, Rule]:
    return {flag: rule for rule, flags in rows for flag in flags.split()}


WORKER_FLAGS = _table(
    (Renamed("--dist-init-addr"), "--nccl-init-addr"),
    (Renamed("--disable-cuda-graph"), "--disable-decode-cuda-graph"),
    (Renamed("--disaggregation-ib-device"), "--mooncake-ib-device"),
    (Renamed("--log-format"), "--log-requests-format"),
    (
        Implied(),
        """--enable-metrics --enable-metrics-for-all-schedulers --enable-cache-report --enable-mixed-chunk
        --disaggregation-decode-enable-radix-cache --enable-priority-scheduling""",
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
        "--schedule-policy --schedule-conservativeness",
    ),
    (Ignored("grammars always use llguidance"), "--grammar-backend"),
    (Ignored("the limit is 128"), "--disaggregation-max-top-logprobs-num"),
    (Ignored("use `--enable-hierarchical-cache` instead"), "--enable-lmcache"),
    (
        Ignored("HiCache always writes whole pages through"),
        "--hicache-write-policy --hicache-io-backend --hicache-mem-layout",
    ),
    (
        Refused("the store is named by `--hicache-storage-path`", ("{}",)),
        "--hicache-storage-backend-extra-config",
    ),
    (
        Ignored("the log goes to stderr, and the metrics are fixed"),
        """--log-level-http --log-requests-* --decode-log-interval --show-time-cost
        --enable-request-time-stats-logging --crash-dump-folder --bucket-* --collect-tokens-histogram
        --prompt-tokens-buckets --generation-tokens-buckets --extra-metric-labels --enable-mfu-metrics
        --uvicorn-access-log-exclude-prefixes --weight-version""",
    ),
    (
        Ignored(),
        """--attention-backend --prefill-attention-backend --decode-attention-backend --sampling-backend
        --mm-attention-backend --moe-runner-backend --triton-attention-* --flashinfer-*
        --disable-flashinfer-* --enable-flashinfer-* --cuda-graph-max-bs --cuda-graph-bs --cuda-graph-*
        --disable-cuda-graph-padding --disable-prefill-cuda-graph --enable-piecewise-cuda-graph
        --disable-piecewise-cuda-graph --piecewise-cuda-graph-* --enable-cudagraph-gc --enable-torch-compile
        --torch-compile-max-bs --disable-overlap-schedule --num-continuous-decode-steps
        --scheduler-recv-interval --sleep-on-idle --skip-server-warmup --warmups --radix-eviction-policy
        --retraction-policy --disable-chunked-prefix-cache --disable-shared-experts-fusion
        --disable-hybrid-swa-memory --swa-full-tokens-ratio --disable-custom-all-reduce --enable-nccl-nvls
        --enable-symm-mem --enable-torch-symm-mem --enable-mscclpp --enable-p2p-check --pre-warm-nccl
        --nccl-port --dist-timeout --numa-node --gc-* --soft-watchdog-timeout --enable-nan-detection
        --tokenizer-worker-num --detokenizer-worker-num --enable-tokenizer-batch-encode
        --enable-dynamic-batch-tokenizer --disable-outlines-disk-cache --model-loader-extra-config
        --weight-loader-* --file-storage-path --disaggregation-decode-polling-interval
        --disaggregation-decode-extra-slots --disaggregation-decode-allocation-policy
        --disaggregation-decode-first-token-stream""",
    ),
    (
        Ignored("there are no micro-batches, and at most two steps are in flight"),
        "--pp-max-micro-batch-size --max-micro-batch-size --pp-async-batch-depth --enable-dynamic-chunking",
    ),
    (
        Refused("attention is sharded only by TP; use `--tp-size`, or `--dp-size` for replicas", ("1",)),
        """--enable-dp-attention --attn-dp-size --enable-dp-lm-head --attn-cp-size --dcp-size
        --enable-prefill-cp""",
    ),
    (
        Refused("EP is set by `--ep-size` alone, and has no all-to-all dispatch", ("none",)),
        """--enable-ep-moe --enable-deepep-moe --moe-a2a-backend
        --moe-dense-tp-size --deepep-* --enable-eplb --eplb-* --enable-two-batch-overlap""",
    ),
    (Refused("the KV cache's scales come from the checkpoint"), "--quantization-param-path"),
    (Refused("the only quantisation is `--quantization fp8`"), "--torchao-config"),
    (Refused("weights stay on the device", ("0",)), "--cpu-offload-gb --enable-memory-saver"),
    (
        Ignored("drafts come from the longest n-gram match, of 2 to 8 tokens, in the request itself"),
        "--speculative-ngram-*",
    ),
    (Ignored(), "--speculative-attention-mode --speculative-draft-attention-backend"),
    (Refused("a draft is one chain of tokens, not a tree", ("1",)), "--speculative-eagle-topk"),
    (
        Refused("a draft token is accepted only if it equals the sampled one", ("1", "1.0")),
        "--speculative-accept-threshold-*",
    ),
    (Refused("speculation is `NGRAM` or `STANDALONE`, and has no such setting"), "--speculative-*"),
    (
        Ignored("all of `--lora-paths` stay on the device, and a batch may mix any number of them"),
        """--max-loras-per-batch --max-loaded-loras --lora-target-modules --lora-backend
        --lora-eviction-policy --max-lora-chunk-size --enable-lora-overlap-loading --max-loras
        --max-cpu-loras --fully-sharded-loras""",
    ),
    (Refused("adapters are computed in `--dtype`", ("auto",)), "--lora-dtype"),
    (Refused("an adapter cannot add tokens", ("0",)), "--lora-extra-vocab-size"),
    (
        Refused("a model is loaded unchanged; download it and edit the copy", ("main", "{}", "auto")),
        "--revision --json-model-override-args --model-impl --tokenizer-mode",
    ),
    (
        Refused("defaults come from the model; set this in each request"),
        """--preferred-sampling-params --default-chat-template-kwargs --completion-template
        --constrained-json-* --stream-response-default-include-usage""",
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
        """--skip-tokenizer-init --enable-multimodal --enable-deterministic-inference --enable-fp32-lm-head
        --enable-custom-logit-processor --enable-return-hidden-states
        --kv-events-config --tool-server --grpc-* --enable-http2 --fastapi-root-path --ssl-keyfile-password
        --enable-ssl-refresh""",
    ),
)

ROUTER_FLAGS = _table(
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
    (Ignored(), "--rust-lb --tokenizer-cache-*"),
    (Refused("every worker has a role; give them as `--prefill` and `--decode`"), "--worker-urls"),
    (
        Refused("clients authenticate with `--api-key`, `--admin-api-key` and the cluster key"),
        "--control-plane-* --jwt-* --client-cert-path --client-key-path",
    ),
    (
        Refused("there is no such feature", ("sglang", "memory", "none")),
        """--enable-igw --backend --history-backend --oracle-* --postgres-* --redis-* --mcp-config-path""",
    ),
)

# Each of SGLang's values maps to Twostroke's, with a warning if the two do not mean the same.
_POLICIES = {
    "po2": ("power_of_two", ""),
    **dict.fromkeys(("bucket", "manual"), ("power_of_two", "there is no such policy")),
}
VALUES: dict[str, dict[str, tuple[str, str]]] = {
    "--dtype": {"half": ("float16", ""), "float": ("float32", "")},
    "--speculative-algorithm": {name.lower(): (name, "") for name in ("NGRAM", "STANDALONE")},
    "--quantization": dict.fromkeys(
        ("w8a8_fp8", "modelopt", "modelopt_fp8", "compressed-tensors"),
        ("fp8", "a checkpoint's own configuration says how it is stored"),
    ),
    "--kv-cache-dtype": {"bf16": ("bfloat16", ""), "fp8": ("fp8_e4m3", "")},
    "--hicache-storage-backend": {"valkey": ("redis", "")},
    "--hicache-storage-prefetch-policy": {
        "best_effort": ("timeout", "a request waits for storage only while that is faster than recomputing")
    },
    "--log-level": {"warn": ("warning", ""), "critical": ("error", "")},
    "--disaggregation-transfer-backend": {"mooncake_tcp": ("mooncake", "it uses RDMA if there is a NIC")},
    **dict.fromkeys(("--policy", "--prefill-policy", "--decode-policy"), _POLICIES),
}
