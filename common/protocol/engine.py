"""What crosses an engine's token socket, and what a worker says about itself.

A client (a router, or the worker's own API) connects a DEALER under a new random routing id, and sends
one MessagePack message a frame. The engine drops a client's requests when that client disconnects or
sends nothing for `CLIENT_TIMEOUT_S`, so clients send a `Ping` every `PING_INTERVAL_S`.
"""

import secrets
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..net.address import Address, Port
from ..observability.request_timing import StageSpan, Timings, TraceMark

PING_INTERVAL_S = 0.5
CLIENT_TIMEOUT_S = 30.0
MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 128
MAX_LOGIT_BIASES = 4096
MAX_GRAMMAR_CHARS = 2**20
GRAMMAR_STACK_BYTES = 16 * 2**20  # llguidance recurses, and under `ulimit -s unlimited` a thread gets 2 MiB
MAX_PROMPT_LOGPROBS = 2**20  # values: scored prompt tokens times (1 + top + token_ids)
MAX_REPLICAS = 64

Id = Annotated[str, Meta(min_length=1, max_length=128)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Int63 = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
WorkerRole = Literal["prefill", "decode"]
Role = Literal["prefill", "decode", "null"]


def new_boot_id() -> str:
    """Names one life of one process, so that a restart at the same address is seen as such."""
    return secrets.token_hex(8)


class Scoring(Struct, frozen=True):
    """Which logprobs are wanted. They are the model's own, before any penalty, mask or temperature."""

    top: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    token_ids: Annotated[tuple[Count, ...], Meta(max_length=MAX_TOP_LOGPROBS)] = ()  # at every position
    prompt_from: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None  # the first prompt token to score

    @property
    def values(self) -> int:
        """How many logprobs that makes for one position."""
        return 1 + self.top + len(self.token_ids)


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to choose tokens and when to stop. The API puts the model's EOS ids among `stop_token_ids`."""

    max_new_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0  # 0 is greedy
    top_k: Count = 0  # 0 keeps all
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Int63 = 0
    stop_token_ids: frozenset[Count] = frozenset()
    samples: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1  # answers to the one prompt, each its own stream
    min_new_tokens: Count = 0  # until then no stop token is sampled
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # these two count output tokens
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0  # counts prompt tokens too
    logit_bias: Annotated[
        tuple[tuple[Count, Annotated[float, Meta(ge=-100, le=100)]], ...], Meta(max_length=MAX_LOGIT_BIASES)
    ] = ()
    # As llguidance's `LLMatcher` takes it. A complete match ends with an EOS token, which is then a stop.
    grammar: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARS)] | None = None
    scoring: Scoring | None = None


class Export(Struct, frozen=True, tag=True):
    """Compute the prompt, send its pages to whoever reserves the room, and finish after one token."""

    room: Int63


class Import(Struct, frozen=True, tag=True):
    """Get the prompt's pages and the first token from the worker behind a bootstrap server, then decode."""

    room: Int63
    bootstrap: Address
    checksum: bool = False  # verify these pages, whatever the workers' flags say
    boot_id: Id | None = None  # of the life of that worker which has the other half, if the sender knows it


class Resume(Struct, frozen=True):
    """One sample goes on alone. The prompt ends with its output so far, and the sampling is unchanged."""

    sample: Count
    output_length: Count


class Submit(Struct, frozen=True, tag=True):
    request_id: Id  # unique among the client's live requests
    prompt: Annotated[list[Count], Meta(min_length=1)]
    sampling: Sampling
    handoff: Export | Import | None = None
    attempt: Count = 0  # a later one was accepted before, so it skips the queue and its limit
    embed: bool = False  # answer with one event that has the embedding; takes no hand-off
    priority: Priority = 0  # higher starts sooner
    resume: Resume | None = None
    rid: Annotated[str, Meta(max_length=512)] = ""  # the id that the client sees, for logs
    trace: TraceMark | None = None  # asks for its stages in `Status.spans`
    paced: bool = False  # its prompt takes only the time that streams have to spare within the gap target
    hash_seed: Annotated[bytes, Meta(max_length=32)] = b""  # only requests with the same one share pages
    is_probe: bool = False  # it is to try the whole way, so a router splits it although it is short
    adapter: Id | None = None  # the digest of a LoRA adapter, which `hash_seed` must then cover
    # For each prompt of a batch but the first, the seconds since the first was submitted. The batch was
    # admitted with its first prompt, so a full queue does not refuse this one.
    batch_age_s: float | None = None
    shared_id: Id | None = None  # prompts with the same one share their large sampling fields
    omits_shared_fields: bool = False  # see `shared_sampling.py`


class Cancel(Struct, frozen=True, tag=True):
    """Harmless for an unknown request. It gets no answer, and events already on their way still arrive."""

    request_id: Id
    sample: Count | None = None  # None ends them all


class Settle(Struct, frozen=True, tag=True):
    """A `Cancel` stops no step that is launched. This asks for `Status.settled` once those have ended."""

    serial: Int63  # grows from 1


class Flush(Struct, frozen=True, tag=True):
    """Empties the prefix cache, unless a page is held. A `Status` that repeats the serial says which."""

    serial: Int63


class Ping(Struct, frozen=True, tag=True):
    """Asks for a `Status` that repeats the serial."""

    serial: Int63 = 0
    events_read: Int63 | None = None  # token events since the last ping; None vouches for all
    watch: Count = 0  # asks for `CacheNews` until the next ping, unless it is 0; a new number starts afresh
    holds_drain: bool = False  # the client has more prompts of a batch to send, so a drain must not end yet


class Drain(Struct, frozen=True, tag=True):
    """The worker is about to stop. Its clients are told at once; a request that crosses that is served."""


class ResetStats(Struct, frozen=True, tag=True):
    """Sets the engine's counters and histograms back to zero. `up` sends it after its test hand-offs."""


class Assign(Struct, frozen=True, tag=True):
    """Changes the engine's `Duty`. Every client is told, and a `Status` that repeats the serial answers."""

    serial: Int63
    role: WorkerRole | None = None  # None leaves a field as it is
    is_cordoned: bool | None = None


class Failure(Struct, frozen=True):
    """Why a request ended early, with the HTTP status that says whose fault it was."""

    status: Annotated[int, Meta(ge=400, le=599)]
    message: str
    source: str = ""  # the boot id of the engine whose own verdict it is; empty if a hand-off broke
    is_quarantine: bool = False  # the pages that it needs are held by other hand-offs, and should come back
    is_nan: bool = False  # the model's output for it was NaN or infinite, on a worker that is healthy


class Refuse(Struct, frozen=True, tag=True):
    """The API will not submit this half of a hand-off, so the other half is to fail at once."""

    handoff: Export | Import
    failure: Failure


class Logprobs(Struct, array_like=True, gc=False):
    """Of one position."""

    logprob: float  # of the token that stands there
    top_tokens: list[int]  # best first
    top: list[float]
    of_token_ids: list[float]


# The `Logprobs` of one prompt position, left as MessagePack. A prompt may have a million values, and building
# their objects would pause each process that the prompt's logprobs only pass through. The bytes on the wire
# are those of a `Logprobs`.
PackedLogprobs = msgspec.Raw


class TokenEvent(Struct, array_like=True, gc=False, omit_defaults=True):
    """One token of one sample. `finish` marks that sample's last event, and `failure` the whole request's."""

    request_id: str
    attempt: int
    position: int  # how many output tokens came before
    token: int | None  # None only with `failure` or `embedding`; a stop token is delivered too
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int = 0  # prompt tokens that nobody had to compute
    failure: Failure | None = None
    sample: int = 0
    logprobs: Logprobs | None = None
    prompt_logprobs: list[PackedLogprobs] | None = None  # with the first token of the first sample
    embedding: list[float] | None = None  # the last token's final hidden state, not normalised


class Events(Struct, frozen=True, tag=True):
    """All that one step produced for one client."""

    events: list[TokenEvent]


class CacheNews(Struct, frozen=True, tag=True):
    """The `page_keys` that the prefix cache has gained and lost. A watch starts from an empty cache."""

    watch: int
    serial: int  # counts from 0 in each watch
    gained: bytes
    lost: bytes

    def __post_init__(self) -> None:
        if len(self.gained) % 8 or len(self.lost) % 8:
            raise ValueError("a page's key has 8 bytes")


class EngineStats(Struct):
    """An engine's figures. Each number is exported as `twostroke_<name>`; a `_total` only grows."""

    kv_pages_capacity: Annotated[int, Meta(description="Pages in the pool")] = 0
    kv_pages_held: Annotated[
        int, Meta(description="Pages held by a request, a step, a transfer or quarantine; 0 when idle")
    ] = 0
    kv_pages_quarantined: Annotated[int, Meta(description="Pages that a failed transfer may still touch")] = 0
    kv_transfer_bytes_total: Annotated[int, Meta(description="KV bytes sent or received")] = 0
    kv_transfer_ranges_total: Annotated[int, Meta(description="Byte ranges that KV pages were sent in")] = 0
    kv_transfer_seconds_total: Annotated[
        float, Meta(description="Time with a KV write under way, summed over peers")
    ] = 0.0
    kv_transfers_failed_total: Annotated[
        int, Meta(description="Hand-offs that failed; not cancelled or refused ones")
    ] = 0
    prompt_tokens_computed_total: Annotated[int, Meta(description="Prompt tokens run through the model")] = 0
    prompt_tokens_cached_total: Annotated[int, Meta(description="Prompt tokens found in the cache")] = 0
    generation_tokens_total: Annotated[int, Meta(description="Tokens sampled")] = 0
    spec_drafts_total: Annotated[int, Meta(description="Drafts that were checked")] = 0
    spec_drafted_tokens_total: Annotated[int, Meta(description="Tokens in those drafts")] = 0
    spec_accepted_tokens_total: Annotated[int, Meta(description="Drafted tokens that were kept")] = 0
    num_retractions_total: Annotated[int, Meta(description="Requests put back for lack of pages")] = 0
    nan_requests_total: Annotated[
        int, Meta(description="Requests failed because the model's output was NaN or infinite")
    ] = 0
    num_running_reqs: Annotated[int, Meta(description="Requests running")] = 0
    num_queue_reqs: Annotated[int, Meta(description="Requests waiting to run or for their hand-off")] = 0
    queued_prompt_tokens: Annotated[int, Meta(description="Prompt tokens that wait to be computed here")] = 0
    kv_usage: Annotated[float, Meta(description="The share of the pool's pages that is held")] = 0.0
    hicache_host_pages_capacity: Annotated[int, Meta(description="Pages that the host tier can hold")] = 0
    hicache_pending_pages: Annotated[int, Meta(description="Pages on their way to a lower tier")] = 0
    hicache_offloaded_pages_total: Annotated[int, Meta(description="Pages copied to host memory")] = 0
    hicache_loaded_pages_total: Annotated[int, Meta(description="Pages copied back from host memory")] = 0
    hicache_storage_written_pages_total: Annotated[
        int, Meta(description="Pages written to storage, or found to be there")
    ] = 0
    hicache_storage_read_pages_total: Annotated[int, Meta(description="Pages read from storage")] = 0
    hicache_storage_misses_total: Annotated[
        int, Meta(description="Requests that got fewer pages from storage than they lacked, for any reason")
    ] = 0
    hicache_storage_timeouts_total: Annotated[int, Meta(description="Misses that stopped waiting")] = 0
    hicache_storage_faults_total: Annotated[
        int, Meta(description="Batches that failed, hung or met a damaged page")
    ] = 0
    timings: Timings = msgspec.field(default_factory=Timings)

    def reset(self) -> None:
        """Sets the counters and histograms back to zero, and leaves the gauges as they are."""
        for field in msgspec.structs.fields(self):
            if field.name.endswith("_total"):
                setattr(self, field.name, field.default)
        self.timings = Timings()


class Duty(Struct, frozen=True):
    """What routers are to use an engine for. Each field supersedes the one of its name in `WorkerInfo`."""

    role: WorkerRole
    is_cordoned: bool = False
    disaggregation_bootstrap_port: Port | None = None
    disaggregation_control_port: Port | None = None
    disaggregation_transfer_port: Port | None = None


class Status(Struct, frozen=True, tag=True):
    serial: int
    boot_id: str
    stepping: bool  # False once a step has outlasted the watchdog
    stats: EngineStats
    flushed: bool = False
    draining: bool = False
    drained: bool = False  # it is draining, no request or hand-off needs it, and its events were read
    spans: list[StageSpan] = []  # of this client's traced requests, since its last ping
    duty: Duty | None = None  # of an engine with a role
    refusal: str | None = None  # why an `Assign` has changed nothing
    pressed: bool = False  # its last streams left a prompt too little of the gap target
    settled: int = 0  # answers that `Settle`, and every earlier one
    keeps_shared_sampling: bool = False  # it understands `Submit.omits_shared_fields`


ToEngine = Submit | Refuse | Cancel | Settle | Flush | Ping | Drain | ResetStats | Assign
FromEngine = Events | Status | CacheNews

encode = msgspec.msgpack.Encoder().encode
unpack_logprobs = msgspec.msgpack.Decoder(Logprobs).decode
decode_to_engine = msgspec.msgpack.Decoder[ToEngine](ToEngine).decode
decode_from_engine = msgspec.msgpack.Decoder[FromEngine](FromEngine).decode


def pack_logprobs(logprobs: Logprobs) -> PackedLogprobs:
    return msgspec.Raw(encode(logprobs))
