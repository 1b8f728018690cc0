"""What a worker says about itself at `GET /server_info`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..auth.cluster_key import PublicKeys
from ..config.api import ApiOptions
from ..net.address import Port
from .engine import MAX_REPLICAS, Count, Id, Role, WorkerRole


class WorkerInfo(Struct, frozen=True):
    """The body of a worker's `GET /server_info`."""

    version: str
    boot_id: str
    disaggregation_mode: Role  # as it was started, and as its HTTP port serves a proxy that names no role
    model_path: str
    tokenizer_path: str
    served_model_name: str
    fingerprint: str  # equal on workers that can exchange pages
    vocab_size: int
    context_length: int  # the most tokens of prompt and answer together: the model's limit, or the pool's
    eos_token_ids: list[int]
    device: str
    dtype: str
    page_size: int
    kv_page_bytes: int
    max_total_num_tokens: int
    advertise_host: str  # may be a wildcard: see `address.reachable_host`
    token_port: Port
    api: ApiOptions = msgspec.field(default_factory=ApiOptions)
    cpu_threads: int = 1
    tp_size: int = 1
    pp_size: int = 1
    kv_groups: Annotated[int, Meta(ge=1)] = 1  # pages that hold one token's KV between them
    max_running_requests: int = 256
    max_queued_requests: int = 4096
    chunked_prefill_size: int | None = None  # with the device's default filled in
    num_reserved_decode_tokens: int = 512
    disaggregation_transfer_backend: str | None = None
    disaggregation_transfer_path: str | None = None  # what the pages travel over
    disaggregation_bootstrap_port: Port | None = None
    disaggregation_control_port: Port | None = None
    disaggregation_transfer_port: Port | None = None
    role: WorkerRole | None = None  # as routers use it now
    is_cordoned: bool = False
    quantization: str | None = None  # whether from the flag or from the checkpoint
    kv_cache_dtype: str = "auto"
    adapters: dict[str, Id] = {}  # the digests of its LoRA adapters, by name
    has_explicit_name: bool = False  # it was given --served-model-name; older releases do not say
    # An engine knows none of the rest, which the worker's API fills in.
    dp_size: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    dp_rank: Count = 0  # the replica that all else here describes
    public_keys: PublicKeys | None = None  # with a cluster key
    tokenizer_digest: Id | None = None  # the SHA-256 of its `GET /tokenizer`, which older releases lack

    @property
    def is_name_explicit(self) -> bool:
        """An older worker does not say whether its name was set, but its default name equals its path."""
        return self.has_explicit_name or self.served_model_name != self.model_path

    @property
    def precision(self) -> str:
        weights = f", quantization {self.quantization}" if self.quantization else ""
        return (
            self.dtype
            + weights
            + ("" if self.kv_cache_dtype == "auto" else f", KV cache {self.kv_cache_dtype}")
        )
