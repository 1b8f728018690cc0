"""The settings of an engine: its model, its devices, its memory and its scheduler."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ..errors import SetupError
from ..net.address import Address
from .base import Settings, setting
from .lora import parse_adapter_paths

DEFAULT_MEM_FRACTION = {"cuda": 0.88, "cpu": 0.5}
DEFAULT_DRAFT_TOKENS = 4
MAX_RANKS = 64


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    model_path: str = setting("A Hugging Face model name, or a folder", aliases=("--model",))
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "`dummy` uses seeded random weights and needs none on disk", "auto"
    )
    device: Literal["auto", "cpu", "cuda"] = setting("`auto` takes a GPU if there is one", "auto")
    base_gpu_id: int = setting("The first of the visible GPUs to use", 0, low=0)
    gpu_id_step: int = setting(
        "The distance from one rank's GPU to the next; 0 makes all ranks share one GPU, for tests", 1, low=0
    )
    tp_size: int = setting(
        "Ranks that each layer is split over (tensor parallelism), on all hosts together",
        1,
        aliases=("--tensor-parallel-size", "--tp", "-tp"),
        low=1,
        high=MAX_RANKS,
    )
    ep_size: int = setting(
        "Groups of those ranks that a model's experts are spread over; a group divides each of its experts",
        1,
        aliases=("--expert-parallel-size", "--ep"),
        low=1,
    )
    pp_size: int = setting(
        "Stages that the layers are divided among (pipeline parallelism), each of --tp-size ranks",
        1,
        aliases=("--pipeline-parallel-size", "--pp", "-pp"),
        low=1,
    )
    nnodes: int = setting("Hosts that the ranks are spread over", 1, low=1, high=MAX_RANKS)
    node_rank: int = setting("Which of those hosts this is; host 0 takes the requests", 0, low=0)
    dist_init_addr: Address | None = setting(
        "Where the ranks meet, on host 0: `HOST:PORT` or `[IPV6]:PORT`", None
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "`auto` is float32 on the CPU and the checkpoint's type on a GPU", "auto"
    )
    quantization: Literal["fp8"] | None = setting(
        "Use FP8 weights and activations, rounding as the model loads; FP8 checkpoints need no flag", None
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8_e4m3"] = setting(
        "The type of the KV cache; `auto` is that of --dtype", "auto"
    )
    context_length: int | None = setting(
        "Most tokens of prompt and answer together (default: the model's limit)", None, low=2
    )
    page_size: int = setting("Tokens in a KV page; a power of two", 16, low=1, high=256)
    max_total_tokens: int | None = setting("Tokens in the KV pool (default: from free memory)", None, low=2)
    mem_fraction_static: float | None = setting(
        "Share of the device's memory for weights and KV pool "
        f"(default: {DEFAULT_MEM_FRACTION['cuda']} of a GPU, {DEFAULT_MEM_FRACTION['cpu']} of the host)",
        None,
        low=0.001,
        high=1,
    )
    max_running_requests: int = setting("Most requests that run at once", 256, low=1, high=4096)
    max_queued_requests: int = setting("Most requests that wait; the next gets a 429", 4096, low=1)
    chunked_prefill_size: int | None = setting(
        "Most prompt tokens in one step; -1 never splits a prompt (default: 8192 on a GPU, 512 on the CPU)",
        None,
        low=-1,
    )
    gap_target_ms: float = setting(
        "The gap between tokens that streams keep beside a prompt, with --enable-pdmux or the router's "
        "--local-prefill-tokens",
        25.0,
        low=1,
    )
    num_reserved_decode_tokens: int = setting(
        "Room that admission leaves for each running request to grow", 512, low=0
    )
    disable_radix_cache: bool = setting("Do not reuse the pages of earlier prompts", False)
    disable_cuda_graph: bool = setting("Launch every kernel by itself", False)
    debug_tensor_dump_output_folder: str | None = setting(
        "Where to save each layer's output in the first 1,000 forward passes; turns CUDA graphs off", None
    )
    enable_pdmux: bool = setting(
        "`serve` and `up`: compute prompts and streams at once, on separate processors of the device", False
    )
    cpu_threads: int | None = setting(
        "The most threads that compute on the CPU, over all ranks of this host (default: one a core)",
        None,
        low=1,
    )
    speculative_algorithm: Literal["NGRAM", "STANDALONE"] | None = setting(
        "Check drafted tokens in each step, from the request's own text or from a draft model",
        None,
        aliases=("--speculative-algo",),
    )
    speculative_draft_model_path: str | None = setting(
        "For STANDALONE: a smaller model with the same tokenizer",
        None,
        aliases=("--speculative-draft-model",),
    )
    speculative_num_steps: int | None = setting(
        f"Most tokens of one draft (default: {DEFAULT_DRAFT_TOKENS})", None, low=1, high=31
    )
    speculative_num_draft_tokens: int | None = setting(
        "The same, counting the token before the draft too, so one more", None, low=2, high=32
    )
    grammar_cache_size_mb: int = setting(
        "MiB of host memory for all compiled grammars; beyond it, some are dropped and rebuilt", 80, low=1
    )
    lora_paths: tuple[str, ...] = setting(
        "LoRA adapters that requests may name, each as `NAME=PATH`: a PEFT folder, or a Hugging Face name",
        (),
        aliases=("--lora-modules",),
    )
    enable_lora: bool = setting("Refuse to start without --lora-paths, which needs no other flag", False)
    max_lora_rank: int | None = setting("Refuse an adapter of a higher rank (default: any)", None, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page_size & (self.page_size - 1):
            raise SetupError(f"--page-size must be a power of two, not {self.page_size}")
        if self.chunked_prefill_size == 0:
            raise SetupError("--chunked-prefill-size must be positive, or -1 to turn chunking off, not 0")
        if self.ranks > MAX_RANKS:
            raise SetupError(f"{self.ranks_as_flags} is {self.ranks} ranks, and the most are {MAX_RANKS}")
        if self.ranks % self.nnodes:
            raise SetupError(f"{self.ranks_as_flags} must be a multiple of --nnodes {self.nnodes}")
        if self.tp_size % self.ep_size:
            raise SetupError(f"--tp-size {self.tp_size} must be a multiple of --ep-size {self.ep_size}")
        if self.enable_pdmux and self.ranks > 1:
            raise SetupError(f"--enable-pdmux divides one device, and cannot go with {self.ranks_as_flags}")
        if self.node_rank >= self.nnodes:
            raise SetupError(f"--node-rank {self.node_rank} must be less than --nnodes {self.nnodes}")
        if not self.adapter_paths and self.enable_lora:
            raise SetupError("--enable-lora needs --lora-paths NAME=PATH: adapters load only at start-up")
        self._check_speculation()

    @property
    def adapter_paths(self) -> dict[str, str]:
        return parse_adapter_paths(self.lora_paths)

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def ranks_as_flags(self) -> str:
        return f"--tp-size {self.tp_size}" + (f" times --pp-size {self.pp_size}" if self.pp_size > 1 else "")

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.nnodes

    @property
    def draft_tokens(self) -> int:
        checked = self.speculative_num_draft_tokens or DEFAULT_DRAFT_TOKENS + 1
        return (self.speculative_num_steps or checked - 1) if self.speculative_algorithm else 0

    def without_speculation(self) -> "EngineSettings":
        unset: dict[str, Any] = {f.name: None for f in fields(self) if f.name.startswith("speculative_")}
        return replace(self, **unset)

    def _check_speculation(self) -> None:
        steps, checked = self.speculative_num_steps, self.speculative_num_draft_tokens
        if (self.speculative_algorithm == "STANDALONE") != bool(self.speculative_draft_model_path):
            raise SetupError(
                "--speculative-algorithm STANDALONE and --speculative-draft-model-path go together"
            )
        if (steps or checked) and not self.speculative_algorithm:
            flag = "--speculative-num-steps" if steps else "--speculative-num-draft-tokens"
            raise SetupError(f"{flag} needs --speculative-algorithm")
        if steps and checked and checked != steps + 1:
            raise SetupError(
                f"a draft is one chain of tokens, so with --speculative-num-steps {steps}, "
                f"--speculative-num-draft-tokens is {steps + 1}, not {checked}; leave one of them out"
            )
