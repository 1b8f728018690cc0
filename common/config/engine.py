"""The settings of one engine: its model, devices, parallelism, memory, scheduler, speculation and LoRA."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ..errors import SetupError
from ..net.address import Address
from .base import Group, Settings
from .lora import parse_adapter_paths

DEFAULT_MEM_FRACTION = {"cuda": 0.88, "cpu": 0.5}
DEFAULT_DRAFT_TOKENS = 4
DEFAULT_HEAD_DRAFT_TOKENS = 3
MAX_RANKS = 64
SpeculativeAlgorithm = Literal["NEXTN", "EAGLE", "EAGLE3", "NGRAM", "STANDALONE"]
Quantization = Literal[
    "fp8",
    "awq",
    "gptq",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp8",
    "modelopt_fp4",
    "mxfp4",
    "moe_wna16",
    "w8a8_int8",
]


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    """The engine's flags. Checks that need the model's config happen later, in `engine/loader/`."""

    model_path: str = Group.MODEL.setting(
        "The model's Hugging Face name or local folder", aliases=("--model",)
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Group.MODEL.setting(
        "The weight format; `dummy` uses seeded random weights and reads none from disk", "auto"
    )
    model_impl: Literal["auto", "native", "transformers"] = Group.MODEL.setting(
        "The model's implementation; `auto` uses transformers' modules if there is no native one", "auto"
    )
    language_model_only: bool = Group.MODEL.setting(
        "Leave out a multimodal model's vision tower, and serve only text",
        False,
        aliases=("--disable-multimodal",),
    )
    device: Literal["auto", "cpu", "cuda"] = Group.PARALLELISM.setting(
        "The device type; `auto` uses a GPU if there is one", "auto"
    )
    base_gpu_id: int = Group.PARALLELISM.setting("The index of the first GPU to use", 0, low=0)
    gpu_id_step: int = Group.PARALLELISM.setting(
        "The stride between the GPU indices of ranks; 0 puts all ranks on one GPU, for tests", 1, low=0
    )
    tp_size: int = Group.PARALLELISM.setting(
        "The tensor parallel (TP) size, counted over all hosts",
        1,
        aliases=("--tensor-parallel-size", "--tp", "-tp"),
        low=1,
        high=MAX_RANKS,
    )
    ep_size: int = Group.PARALLELISM.setting(
        "The expert parallel (EP) size; each expert of a MoE layer is sharded over TP / EP ranks",
        1,
        aliases=("--expert-parallel-size", "--ep"),
        low=1,
    )
    attn_dp_size: int = Group.PARALLELISM.setting(
        "Divide the --tp-size ranks into this many attention ranks, each with its own scheduler and KV pool, "
        "which share the experts (DP attention)",
        1,
        aliases=("--attention-data-parallel-size",),
        low=1,
        high=MAX_RANKS,
    )
    moe_a2a_backend: Literal["none", "torch"] = Group.PARALLELISM.setting(
        "With DP attention, `torch` sends prefill tokens only to the ranks that hold their experts, with "
        "torch.distributed's all-to-all, and sets --ep-size to --tp-size; `none` gathers all tokens",
        "none",
    )
    deepep_mode: Literal["auto", "low_latency", "normal"] = Group.PARALLELISM.setting(
        "With --moe-a2a-backend, `normal` uses all-to-all in decode too, without CUDA graphs; with the other "
        "values decode gathers all tokens in CUDA graphs. DeepEP itself is not used",
        "auto",
    )
    enable_two_batch_overlap: bool = Group.PARALLELISM.setting(
        "With DP attention, compute one half of a batch while the other half's tokens move between ranks",
        False,
    )
    tbo_decode_token_threshold: int = Group.PARALLELISM.setting(
        "A decode step uses two-batch overlap if an attention rank has at least this many tokens", 128, low=2
    )
    tbo_prefill_token_threshold: int = Group.PARALLELISM.setting(
        "The same threshold for a step with prefill", 512, low=2
    )
    enable_expert_distribution_metrics: bool = Group.OBSERVABILITY.setting(
        "With DP attention, count the tokens of each expert and the bytes of dispatch and combine", False
    )
    pp_size: int = Group.PARALLELISM.setting(
        "The pipeline parallel (PP) size; each stage has --tp-size ranks",
        1,
        aliases=("--pipeline-parallel-size", "--pp", "-pp"),
        low=1,
    )
    nnodes: int = Group.PARALLELISM.setting(
        "The number of hosts that one worker spans", 1, low=1, high=MAX_RANKS
    )
    node_rank: int = Group.PARALLELISM.setting("The index of this host; host 0 serves the API", 0, low=0)
    dist_init_addr: Address | None = Group.PARALLELISM.setting(
        "The rendezvous address of the ranks, on host 0: `HOST:PORT` or `[IPV6]:PORT`", None
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Group.MODEL.setting(
        "The model's data type; `auto` is float32 on the CPU and the checkpoint's type on a GPU", "auto"
    )
    quantization: Quantization | None = Group.MODEL.setting(
        "`fp8` quantises weights and activations at load time. A quantised checkpoint needs no flag, and any "
        "value must agree with its format",
        None,
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8_e4m3"] = Group.SCHEDULING.setting(
        "The data type of the KV cache; `auto` follows --dtype", "auto"
    )
    enable_deterministic_inference: bool = Group.MODEL.setting(
        "Give a request bit-identical tokens and logprobs whatever the batch, the cache and the worker", False
    )
    context_length: int | None = Group.MODEL.setting(
        "The maximum number of prompt and output tokens together (default: the model's limit)", None, low=2
    )
    page_size: int = Group.SCHEDULING.setting(
        "The number of tokens in a KV page, which must be a power of two", 16, low=1, high=256
    )
    max_total_tokens: int | None = Group.SCHEDULING.setting(
        "The size of the KV pool in tokens (default: derived from free memory)", None, low=2
    )
    mem_fraction_static: float | None = Group.SCHEDULING.setting(
        "The fraction of device memory for the weights and the KV pool "
        f"(default: {DEFAULT_MEM_FRACTION['cuda']} on a GPU, {DEFAULT_MEM_FRACTION['cpu']} on the CPU)",
        None,
        low=0.001,
        high=1,
    )
    max_running_requests: int = Group.SCHEDULING.setting(
        "The maximum number of requests that run at once", 256, low=1, high=4096
    )
    max_queued_requests: int = Group.SCHEDULING.setting(
        "The maximum number of waiting requests; further ones get HTTP 429", 4096, low=1
    )
    chunked_prefill_size: int | None = Group.SCHEDULING.setting(
        "The prompt token budget of a step; -1 disables chunking (default: 8192 on a GPU, 512 on the CPU)",
        None,
        low=-1,
    )
    gap_target_ms: float = Group.SCHEDULING.setting(
        "The ITL target during a prefill, with --enable-pdmux or --local-prefill-tokens", 25.0, low=1
    )
    num_reserved_decode_tokens: int = Group.SCHEDULING.setting(
        "The number of free KV cache tokens that admission keeps for each running request", 512, low=0
    )
    disable_radix_cache: bool = Group.SCHEDULING.setting("Disable the prefix cache", False)
    disable_cuda_graph: bool = Group.SCHEDULING.setting("Run every step eagerly, without CUDA graphs", False)
    debug_tensor_dump_output_folder: str | None = Group.OBSERVABILITY.setting(
        "A folder for each layer's output in the first 1,000 forward passes; disables CUDA graphs", None
    )
    enable_pdmux: bool = Group.SCHEDULING.setting(
        "With `serve` or `up`, run prefill and decode at the same time on separate SMs of one GPU", False
    )
    cpu_threads: int | None = Group.PARALLELISM.setting(
        "The thread limit of all ranks on this host together (default: one for each core)", None, low=1
    )
    speculative_algorithm: SpeculativeAlgorithm | None = Group.SPECULATION.setting(
        "The source of draft tokens: the model's MTP head (`NEXTN`, or `EAGLE`), an EAGLE-3 head, n-grams of "
        "the request itself, or a standalone draft model",
        None,
        aliases=("--speculative-algo",),
    )
    speculative_draft_model_path: str | None = Group.SPECULATION.setting(
        "The head for EAGLE3, the draft model for STANDALONE, or an MTP head that is published by itself",
        None,
        aliases=("--speculative-draft-model",),
    )
    speculative_num_steps: int | None = Group.SPECULATION.setting(
        f"The maximum draft length in tokens (default: {DEFAULT_HEAD_DRAFT_TOKENS} with an MTP or EAGLE-3 "
        f"head, and otherwise {DEFAULT_DRAFT_TOKENS}); a value above 15 means 15",
        None,
        low=1,
        high=31,
    )
    speculative_num_draft_tokens: int | None = Group.SPECULATION.setting(
        "The number of tokens verified: --speculative-num-steps plus 1",
        None,
        low=2,
        high=32,
    )
    encoder_cache_size_mb: int = Group.SCHEDULING.setting(
        "The device memory for the vision tower's outputs in MiB; evicted ones are encoded again", 256, low=0
    )
    disable_adaptive_speculation: bool = Group.SPECULATION.setting(
        "Draft as many tokens as the load allows, even while few are accepted", False
    )
    grammar_cache_size_mb: int = Group.SCHEDULING.setting(
        "The host memory for compiled grammars in MiB; evicted ones are compiled again", 80, low=1
    )
    lora_paths: tuple[str, ...] = Group.LORA.setting(
        "The adapters to serve as `NAME=PATH`, local or on Hugging Face", (), aliases=("--lora-modules",)
    )
    enable_lora: bool = Group.LORA.setting("Require --lora-paths, which enables LoRA by itself", False)
    max_lora_rank: int | None = Group.LORA.setting(
        "Refuse adapters above this rank (default: no limit)", None, low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page_size & (self.page_size - 1):
            raise SetupError(f"--page-size must be a power of two, not {self.page_size}")
        if self.chunked_prefill_size == 0:
            raise SetupError("--chunked-prefill-size must be positive, or -1 to turn chunking off, not 0")
        if self.ranks > MAX_RANKS:
            raise SetupError(f"{self.ranks_as_flags} is {self.ranks} ranks, and the maximum is {MAX_RANKS}")
        if self.ranks % self.nnodes:
            raise SetupError(f"{self.ranks_as_flags} must be a multiple of --nnodes {self.nnodes}")
        if self.tp_size % self.ep_size:
            raise SetupError(f"--tp-size {self.tp_size} must be a multiple of --ep-size {self.ep_size}")
        if self.enable_pdmux and self.ranks > 1:
            raise SetupError(f"--enable-pdmux runs on one device, and cannot go with {self.ranks_as_flags}")
        if self.node_rank >= self.nnodes:
            raise SetupError(f"--node-rank {self.node_rank} must be less than --nnodes {self.nnodes}")
        if not self.adapter_paths and self.enable_lora:
            raise SetupError("--enable-lora needs --lora-paths NAME=PATH: adapters load only at start-up")
        for kind in ("decode", "prefill"):
            name = f"tbo_{kind}_token_threshold"
            if getattr(self, name) != getattr(EngineSettings, name) and not self.enable_two_batch_overlap:
                raise SetupError(f"--tbo-{kind}-token-threshold needs --enable-two-batch-overlap")
        self._check_speculation()
        if self.attn_dp_size > 1:
            self._check_dp_attention()

    @property
    def adapter_paths(self) -> dict[str, str]:
        """The path of each LoRA adapter, by its name."""
        return parse_adapter_paths(self.lora_paths)

    @property
    def ranks(self) -> int:
        """The world size, over all hosts."""
        return self.tp_size * self.pp_size

    @property
    def ranks_as_flags(self) -> str:
        """The flags that determine the world size, for error messages."""
        return f"--tp-size {self.tp_size}" + (f" times --pp-size {self.pp_size}" if self.pp_size > 1 else "")

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.nnodes

    @property
    def attn_tp_size(self) -> int:
        """The number of ranks that shard one attention layer, and so one KV page."""
        return self.tp_size // self.attn_dp_size

    def share_of_scheduler(self, limit: int) -> int:
        """Returns one attention rank's part of a limit that, as in SGLang, is given for the whole worker."""
        return max(1, limit // self.attn_dp_size)

    @property
    def draft_tokens(self) -> int:
        """The maximum number of draft tokens for a request in one step, or 0 without speculation."""
        default = DEFAULT_HEAD_DRAFT_TOKENS if self.uses_draft_head else DEFAULT_DRAFT_TOKENS
        verified = self.speculative_num_draft_tokens or default + 1
        return (self.speculative_num_steps or verified - 1) if self.speculative_algorithm else 0

    @property
    def uses_draft_head(self) -> bool:
        """Whether an MTP or EAGLE-3 head drafts. Its KV is in the model's pages, so prefill needs it too."""
        return self.speculative_algorithm in ("NEXTN", "EAGLE", "EAGLE3")

    def for_prefill(self) -> "EngineSettings":
        """Returns the settings that `up` gives its prefill workers, which need no drafter but a head."""
        if self.uses_draft_head:
            return self
        unset: dict[str, Any] = {f.name: None for f in fields(self) if f.name.startswith("speculative_")}
        return replace(self, **unset)

    def _check_dp_attention(self) -> None:
        if self.tp_size % self.attn_dp_size:
            raise SetupError(
                f"DP attention divides the --tp-size {self.tp_size} ranks into {self.attn_dp_size} attention "
                f"ranks, so --tp-size must be a multiple of {self.attn_dp_size}"
            )
        asked = {
            "--pp-size": self.pp_size > 1,
            "--enable-deterministic-inference": self.enable_deterministic_inference,
            "--debug-tensor-dump-output-folder": self.debug_tensor_dump_output_folder,
        }
        if flag := next((flag for flag, is_set in asked.items() if is_set), None):
            raise SetupError(f"{flag} is not implemented for DP attention; leave one of them out")

    def _check_speculation(self) -> None:
        steps, verified = self.speculative_num_steps, self.speculative_num_draft_tokens
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        if algorithm in ("STANDALONE", "EAGLE3") and not path:
            raise SetupError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path")
        if algorithm in (None, "NGRAM") and path:
            raise SetupError(
                "--speculative-draft-model-path needs --speculative-algorithm EAGLE3, STANDALONE or NEXTN"
            )
        if self.uses_draft_head and self.pp_size > 1:
            raise SetupError(
                f"--speculative-algorithm {algorithm} cannot go with --pp-size {self.pp_size}, because a "
                "draft head reads the embedding and layers of several pipeline stages; use --tp-size instead"
            )
        if (steps or verified) and not self.speculative_algorithm:
            flag = "--speculative-num-steps" if steps else "--speculative-num-draft-tokens"
            raise SetupError(f"{flag} needs --speculative-algorithm")
        if steps and verified and verified != steps + 1:
            raise SetupError(
                f"a draft is one chain of tokens, so with --speculative-num-steps {steps}, "
                f"--speculative-num-draft-tokens is {steps + 1}, not {verified}; leave one of them out"
            )
