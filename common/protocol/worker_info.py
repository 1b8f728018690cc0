"""The description that a worker gives of itself at `GET /server_info`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..auth.cluster_key import PublicKeys
from ..config.api import ApiOptions
from ..net.address import Port
from .engine import MAX_REPLICAS, Count, Id, Role, WorkerRole
from .images import ImageSpec


class WorkerInfo(Struct, frozen=True):
    """One replica's model, limits and addresses, as the body of `GET /server_info`.

    The engine builds it at start-up and reports it to its API server. A router fetches it before it connects
    to the token socket, and again after the worker has restarted. Most fields repeat the flag of the same
    name.
    """

    version: str  # the version of Twostroke
    boot_id: str
    # The role that the worker was started in. Its HTTP port plays this role for a proxy that names none.
    disaggregation_mode: Role
    model_path: str
    tokenizer_path: str
    served_model_name: str
    fingerprint: str  # only workers with equal fingerprints can exchange KV pages
    vocab_size: int
    context_length: int  # the most tokens of prompt and output that both the model and the KV pool allow
    eos_token_ids: list[int]
    device: str
    dtype: str
    page_size: int
    kv_page_bytes: int
    max_total_num_tokens: int  # the KV pool's capacity in tokens
    advertise_host: str  # may be a wildcard: see `address.reachable_host`
    token_port: Port  # the port of the engine's token socket
    # The options that a router's API takes over from its workers.
    api: ApiOptions = msgspec.field(default_factory=ApiOptions)
    cpu_threads: int = 1
    tp_size: int = 1
    pp_size: int = 1
    # The number of groups of attention layers. A token's KV takes one page in each of them.
    kv_groups: Annotated[int, Meta(ge=1)] = 1
    max_running_requests: int = 256
    max_queued_requests: int = 4096
    chunked_prefill_size: int | None = None  # with the device's default filled in
    num_reserved_decode_tokens: int = 512
    disaggregation_transfer_backend: str | None = None
    disaggregation_transfer_path: str | None = None  # what the transport uses, such as RDMA or NVLink
    disaggregation_bootstrap_port: Port | None = None
    disaggregation_control_port: Port | None = None
    disaggregation_transfer_port: Port | None = None
    role: WorkerRole | None = None  # the current role, which differs from the mode after a role switch
    is_cordoned: bool = False
    quantization: str | None = None  # comes from the flag or from the checkpoint
    kv_cache_dtype: str = "auto"
    adapters: dict[str, Id] = {}  # the digest of each LoRA adapter, by its name
    has_explicit_name: bool = False  # --served-model-name was given; older releases leave this out
    # With recurrent layers: the pool's pages that one request's state takes, and the distance in pages of
    # tokens between the points at which a cached prefix can have a checkpoint. Otherwise both are 0.
    state_pages: Count = 0
    checkpoint_interval: Count = 0
    images: ImageSpec | None = None  # None if the worker takes only text
    deterministic: str | None = None  # see `Fingerprint.deterministic`
    draft_head: str | None = None  # see `Fingerprint.draft_head`
    # With DP attention each attention rank is a replica, whose KV is sharded over `tp_size // attn_dp_size`.
    attn_dp_size: Annotated[int, Meta(ge=1)] = 1
    node_rank: Count = 0  # the host of this replica's scheduler, which only DP attention puts beyond host 0
    # The API server fills in the remaining fields, because an engine does not know them.
    dp_size: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    dp_rank: Count = 0  # the replica that the other fields describe
    public_keys: PublicKeys | None = None  # the CURVE keys of its ZMQ sockets, if it has a cluster key
    tokenizer_digest: Id | None = None  # the SHA-256 of `GET /tokenizer`; older releases have no such route

    @property
    def is_name_explicit(self) -> bool:
        """Whether the model's name was set by a flag. An older worker does not say so, but its default name
        equals its model path.
        """
        return self.has_explicit_name or self.served_model_name != self.model_path

    @property
    def precision(self) -> str:
        """The dtypes, the quantisation, the deterministic mode and the draft head, for a log or an error."""
        weights = f", quantization {self.quantization}" if self.quantization else ""
        kv_cache = "" if self.kv_cache_dtype == "auto" else f", KV cache {self.kv_cache_dtype}"
        mode = f", deterministic on {self.deterministic}" if self.deterministic else ""
        head = f", draft head {self.draft_head}" if self.draft_head else ""
        return self.dtype + weights + kv_cache + mode + head
