"""The messages on an engine's token socket: tokenised requests go in, and tokens and status come out.

A client is a router or the worker's own API server. It connects a ZMQ DEALER socket with a new random routing
id, and sends one MessagePack message per frame. `ToEngine` and `FromEngine` list the messages of each
direction, and the other structs are their parts.

The engine drops a client's requests when the client disconnects or sends nothing for `CLIENT_TIMEOUT_S`, so
clients send a `Ping` every `PING_INTERVAL_S`.
"""

import secrets
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..net.address import Address, Port
from ..observability.request_timing import StageSpan, Timings, TraceMark
from .images import MAX_IMAGES, ImageFile, PromptImage

PING_INTERVAL_S = 0.5
CLIENT_TIMEOUT_S = 30.0
MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 128
MAX_LOGIT_BIASES = 4096
MAX_GRAMMAR_CHARS = 2**20
GRAMMAR_STACK_BYTES = 16 * 2**20  # llguidance recurses, and under `ulimit -s unlimited` a thread gets 2 MiB
MAX_PROMPT_LOGPROBS = 2**20  # bounds the scored prompt tokens times `Scoring.values`
MAX_REPLICAS = 64

Id = Annotated[str, Meta(min_length=1, max_length=128)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Int63 = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
WorkerRole = Literal["prefill", "decode"]
Role = Literal["prefill", "decode", "null"]  # "null" is SGLang's name for a colocated worker


def new_boot_id() -> str:
    """Returns a random id for one run of a process, by which peers notice a restart at the same address."""
    return secrets.token_hex(8)


class Scoring(Struct, frozen=True):
    """The logprobs that a request asks for. They are the model's, before any penalty, mask or temperature."""

    top: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0  # the number of most likely tokens to report
    # The logprobs of these tokens are reported at every position.
    token_ids: Annotated[tuple[Count, ...], Meta(max_length=MAX_TOP_LOGPROBS)] = ()
    # The index of the first prompt token that gets logprobs; with None, only output tokens do.
    prompt_from: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None

    @property
    def values(self) -> int:
        """The number of logprobs that each position gets."""
        return 1 + self.top + len(self.token_ids)


class Sampling(Struct, frozen=True, omit_defaults=True):
    """A request's sampling parameters and stop tokens. The API adds the EOS ids to `stop_token_ids`."""

    max_new_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0  # 0 means greedy sampling
    top_k: Count = 0  # 0 turns top-k off
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Int63 = 0
    stop_token_ids: frozenset[Count] = frozenset()
    samples: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1  # OpenAI's `n`: the number of answers
    min_new_tokens: Count = 0  # no stop token is sampled until the output has this many tokens
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # counts output tokens only
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # counts output tokens only
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0  # counts prompt tokens too
    # Each entry is a token id and the bias to add to its logit.
    logit_bias: Annotated[
        tuple[tuple[Count, Annotated[float, Meta(ge=-100, le=100)]], ...], Meta(max_length=MAX_LOGIT_BIASES)
    ] = ()
    # The grammar for structured output, in the form that llguidance's `LLMatcher` takes. A complete match
    # ends with an EOS token, which stops the request.
    grammar: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARS)] | None = None
    scoring: Scoring | None = None  # None asks for no logprobs


class Export(Struct, frozen=True, tag=True):
    """The prefill worker's half of a hand-off, as `Submit.handoff`.

    The engine computes the prompt, sends its KV pages and first token to the decode worker that reserves the
    same room, and then finishes the request.
    """

    room: Int63  # the number that names this hand-off on both workers


class Import(Struct, frozen=True, tag=True):
    """The decode worker's half of a hand-off, as `Submit.handoff`.

    The engine reserves KV pages, receives the prompt's KV and first token from a prefill worker, and then
    generates the rest.
    """

    room: Int63  # the number that names this hand-off on both workers
    bootstrap: Address  # the prefill worker's bootstrap server
    checksum: bool = False  # verifies the pages' checksums, even if the workers' flags do not ask for it
    boot_id: Id | None = None  # the boot id of the prefill worker that got the `Export`, if known


class Resume(Struct, frozen=True):
    """Marks a `Submit` by which a router continues one sample on another worker after a failure.

    The prompt then ends with that sample's output so far, and the sampling parameters are the original ones.
    """

    sample: Count  # the sample's index in the original request
    output_length: Count  # how many tokens at the end of the prompt are earlier output


class Submit(Struct, frozen=True, tag=True):
    """Client to engine: starts a request for one tokenised prompt. The engine replies with `Events`."""

    request_id: Id  # unique among the client's live requests
    prompt: Annotated[list[Count], Meta(min_length=1)]
    sampling: Sampling
    handoff: Export | Import | None = None  # with None, this engine runs both prefill and decode
    # Counts a router's retries. A retry was admitted before, so it skips the queue and the queue's limit.
    attempt: Count = 0
    embed: bool = False  # asks for one event with the prompt's embedding, and allows no hand-off
    priority: Priority = 0  # a request with a higher priority is scheduled first
    resume: Resume | None = None
    # The request id that the HTTP client sees, which the logs use.
    rid: Annotated[str, Meta(max_length=512)] = ""
    trace: TraceMark | None = None  # asks the engine to report the request's stages in `Status.spans`
    # Limits the prefill chunks so that the running decode requests keep their ITL target. A router sets it
    # for a local prefill on a decode worker.
    paced: bool = False
    # Seeds the page hashes, so only requests with the same seed share pages in the prefix cache.
    hash_seed: Annotated[bytes, Meta(max_length=32)] = b""
    is_probe: bool = False  # marks a health check, which a router hands off even though it is short
    adapter: Id | None = None  # the digest of a LoRA adapter, which `hash_seed` must then cover
    # For the later prompts of an HTTP request with several, the seconds since the first was submitted. They
    # were all admitted with the first, so a full queue does not refuse this one.
    batch_age_s: float | None = None
    shared_id: Id | None = None  # prompts with the same one share their large sampling fields
    omits_shared_fields: bool = False  # the engine must restore those fields; see `shared_sampling.py`
    # The prompt's images, in order. An older engine would ignore them, so they are sent only to a worker that
    # has `WorkerInfo.images`.
    images: Annotated[tuple[PromptImage, ...], Meta(max_length=MAX_IMAGES)] = ()


class Cancel(Struct, frozen=True, tag=True):
    """Client to engine: aborts a request, or one of its samples. An unknown request id is ignored.

    The engine does not reply, and events that it has already sent still arrive.
    """

    request_id: Id
    sample: Count | None = None  # None aborts all the samples


class Settle(Struct, frozen=True, tag=True):
    """Router to engine: asks for a `Status` with `settled` once the steps now in flight have ended.

    A `Cancel` cannot stop a step that has been launched. The router sends this after one, to learn when the
    cancelled request can no longer be the cause of a crash.
    """

    serial: Int63  # counts up from 1


class Flush(Struct, frozen=True, tag=True):
    """Client to engine: empties the prefix cache, unless a page is in use.

    The engine replies with a `Status` that has the same serial, and whose `flushed` gives the result.
    """

    serial: Int63


class Ping(Struct, frozen=True, tag=True):
    """Client to engine: a heartbeat. The engine replies with a `Status` that has the same serial."""

    serial: Int63 = 0  # 0 if the client does not wait for this reply
    # The token events that the client has read since its last ping, or None to acknowledge all. A drain ends
    # only when every event has been read.
    events_read: Int63 | None = None
    # A number other than 0 subscribes to `CacheNews` until the next ping. A changed number makes the engine
    # report its whole prefix cache again.
    watch: Count = 0
    holds_drain: bool = False  # keeps a drain from ending, because a batch has more prompts to submit


class Drain(Struct, frozen=True, tag=True):
    """API server to its engine: the worker is shutting down.

    The engine at once sends every client a `Status` with `draining`. It still serves a request that was sent
    before that status arrived.
    """


class ResetStats(Struct, frozen=True, tag=True):
    """Client to engine: zeroes the counters and histograms. `up` sends it after its test hand-offs."""


class Assign(Struct, frozen=True, tag=True):
    """Client to engine: switches the worker's role, or cordons or uncordons it.

    The engine sends the new `Duty` to every client, and replies with a `Status` that has the same serial.
    """

    serial: Int63
    role: WorkerRole | None = None  # None keeps the current role
    is_cordoned: bool | None = None  # None keeps the current state


class Failure(Struct, frozen=True):
    """The reason why a request ended early, as part of a `TokenEvent` or a `Refuse`."""

    status: Annotated[int, Meta(ge=400, le=599)]  # the HTTP status; 4xx blames the request
    message: str
    source: str = ""  # the boot id of the engine that failed the request, or empty if a hand-off broke
    is_quarantine: bool = False  # the request needs KV pages that are in quarantine, and may fit later
    is_nan: bool = False  # the model's output was NaN or infinite, although the worker is healthy
    needs_images: bool = False  # the engine must recompute an image, and was not sent its file


class Refuse(Struct, frozen=True, tag=True):
    """API server to its engine: the API has rejected its half of a hand-off, and will not submit it.

    The engine tells the other worker, so that the other half fails at once and does not wait for a time-out.
    """

    handoff: Export | Import
    failure: Failure


class Logprobs(Struct, array_like=True, gc=False, omit_defaults=True):
    """The logprobs at one position of a prompt or an output."""

    logprob: float  # the logprob of the token at this position
    top_tokens: list[int]  # the `Scoring.top` most likely tokens, best first
    top: list[float]  # the logprobs of `top_tokens`
    of_token_ids: list[float]  # the logprobs of `Scoring.token_ids`
    # A prompt token's rank in the vocabulary, from 1. It is 0 for an output token, and from release 0.1.0.
    rank: int = 0


# The `Logprobs` of one prompt position, left as MessagePack. A prompt may have a million values, and building
# their objects would pause each process that the prompt's logprobs only pass through. The bytes on the wire
# are those of a `Logprobs`.
PackedLogprobs = msgspec.Raw


class TokenEvent(Struct, array_like=True, gc=False, omit_defaults=True):
    """One output token of one sample, or a request's failure or embedding. It travels in `Events`."""

    request_id: str
    attempt: int  # repeats `Submit.attempt`, so a router can ignore the events of an earlier attempt
    position: int  # the number of output tokens before this one
    token: int | None  # None only with `failure` or `embedding`; a stop token is delivered too
    finish: Literal["stop", "length"] | None = None  # set on the sample's last event
    cached_tokens: int = 0  # the prompt tokens that were found in a prefix cache
    failure: Failure | None = None  # ends the whole request, with all of its samples
    sample: int = 0  # the sample's index, which is below `Sampling.samples`
    logprobs: Logprobs | None = None
    prompt_logprobs: list[PackedLogprobs] | None = None  # sent with the first token of the first sample
    embedding: list[float] | None = None  # the last token's final hidden state, not normalised


class Events(Struct, frozen=True, tag=True):
    """Engine to client: all the token events of one step for that client's requests.

    The engine also sends an empty list to find out whether a quiet client is still connected.
    """

    events: list[TokenEvent]


class CacheNews(Struct, frozen=True, tag=True):
    """Engine to router: the pages that have entered and left the prefix cache, for cache-aware routing.

    A router subscribes with `Ping.watch`. The first message of a subscription starts from an empty cache.
    """

    watch: int  # repeats `Ping.watch`
    serial: int  # counts from 0 in each subscription, so the router notices a missed message
    gained: bytes  # the `page_keys` of the newly cached pages, 8 bytes each
    lost: bytes  # the keys of the evicted pages

    def __post_init__(self) -> None:
        if len(self.gained) % 8 or len(self.lost) % 8:
            raise ValueError("page keys must have 8 bytes each")


class ExpertStats(Struct, frozen=True):
    """One attention rank's use of the worker's experts, summed over the MoE layers."""

    tokens: list[int]  # routed to each expert
    sent_bytes: dict[str, int]  # by the first TP rank to other ranks, for each path of dispatch and combine
    overlapped_steps: int  # those that used two-batch overlap

    def plus(self, other: "ExpertStats") -> "ExpertStats":
        tokens = [ours + theirs for ours, theirs in zip(self.tokens, other.tokens, strict=True)]
        sent_bytes = {path: count + other.sent_bytes[path] for path, count in self.sent_bytes.items()}
        return ExpertStats(tokens, sent_bytes, self.overlapped_steps + other.overlapped_steps)


class EngineStats(Struct):
    """An engine's statistics, which every `Status` carries.

    `GET /metrics` exports each number as `twostroke_<name>`, with its description as the help text. A name
    that ends in `_total` is a counter, and any other is a gauge.
    """

    kv_pages_capacity: Annotated[int, Meta(description="Pages in the KV pool")] = 0
    kv_pages_held: Annotated[
        int, Meta(description="KV pages held by requests, steps, transfers or quarantine; 0 when idle")
    ] = 0
    kv_pages_quarantined: Annotated[int, Meta(description="Pages in quarantine after a failed hand-off")] = 0
    kv_transfer_bytes_total: Annotated[int, Meta(description="KV bytes sent or received")] = 0
    kv_transfer_ranges_total: Annotated[int, Meta(description="Contiguous byte ranges of KV sent")] = 0
    kv_transfer_seconds_total: Annotated[
        float, Meta(description="Time during which a KV write was in flight, summed over peers")
    ] = 0.0
    kv_transfers_failed_total: Annotated[
        int, Meta(description="Hand-offs that failed, not counting cancelled or refused ones")
    ] = 0
    prompt_tokens_computed_total: Annotated[int, Meta(description="Prompt tokens run through the model")] = 0
    prompt_tokens_cached_total: Annotated[int, Meta(description="Prompt tokens found in a cache")] = 0
    generation_tokens_total: Annotated[int, Meta(description="Tokens sampled")] = 0
    images_encoded_total: Annotated[int, Meta(description="Images run through the vision tower")] = 0
    encoder_cache_hits_total: Annotated[
        int, Meta(description="Images that were prefilled from an earlier output of the vision tower")
    ] = 0
    spec_drafts_total: Annotated[int, Meta(description="Speculative drafts verified")] = 0
    spec_drafted_tokens_total: Annotated[int, Meta(description="Draft tokens verified")] = 0
    spec_accepted_tokens_total: Annotated[int, Meta(description="Draft tokens accepted")] = 0
    num_retractions_total: Annotated[int, Meta(description="Requests retracted for lack of KV pages")] = 0
    nan_requests_total: Annotated[
        int, Meta(description="Requests failed because the model's output was NaN or infinite")
    ] = 0
    num_running_reqs: Annotated[int, Meta(description="Requests running")] = 0
    num_queue_reqs: Annotated[int, Meta(description="Requests waiting to run or for their hand-off")] = 0
    queued_prompt_tokens: Annotated[int, Meta(description="Prompt tokens waiting for prefill here")] = 0
    kv_usage: Annotated[float, Meta(description="Held KV pages divided by the pool's capacity")] = 0.0
    hicache_host_pages_capacity: Annotated[int, Meta(description="Pages in HiCache's host tier")] = 0
    hicache_pending_pages: Annotated[int, Meta(description="Pages being copied to a lower tier")] = 0
    hicache_offloaded_pages_total: Annotated[int, Meta(description="Pages copied to host memory")] = 0
    hicache_loaded_pages_total: Annotated[int, Meta(description="Pages copied back from host memory")] = 0
    hicache_storage_written_pages_total: Annotated[
        int, Meta(description="Pages written to storage, or found to be there already")
    ] = 0
    hicache_storage_read_pages_total: Annotated[int, Meta(description="Pages read from storage")] = 0
    hicache_storage_misses_total: Annotated[
        int, Meta(description="Requests that got fewer pages from storage than they lacked, for any reason")
    ] = 0
    hicache_storage_timeouts_total: Annotated[int, Meta(description="Storage prefetches that timed out")] = 0
    hicache_storage_faults_total: Annotated[
        int, Meta(description="Storage operations that failed, hung or met a damaged page")
    ] = 0
    timings: Timings = msgspec.field(default_factory=Timings)
    experts: ExpertStats | None = None  # only with --enable-expert-distribution-metrics, and after a step

    def reset(self) -> None:
        """Sets the counters and histograms back to zero, and leaves the gauges as they are."""
        for field in msgspec.structs.fields(self):
            if field.name.endswith("_total"):
                setattr(self, field.name, field.default)
        self.timings, self.experts = Timings(), None


class Duty(Struct, frozen=True):
    """The role in which routers must use an engine now, as part of a `Status`.

    A role switch changes it while the worker runs, so each field overrides its namesake in `WorkerInfo`.
    """

    role: WorkerRole
    is_cordoned: bool = False  # routers send a cordoned worker no new requests
    disaggregation_bootstrap_port: Port | None = None
    disaggregation_control_port: Port | None = None
    disaggregation_transfer_port: Port | None = None


class Status(Struct, frozen=True, tag=True):
    """Engine to client: the engine's health and statistics.

    It is the reply to a `Ping`, `Flush`, `Assign` or `Settle`. The engine also sends one to every client when
    a drain begins or its `Duty` changes.
    """

    serial: int  # repeats the serial of the `Ping`, `Flush` or `Assign` that this answers, or is 0
    boot_id: str  # changes when the engine restarts
    stepping: bool  # False while a step has run for longer than --watchdog-timeout
    stats: EngineStats
    flushed: bool = False  # in the reply to a `Flush`, whether the prefix cache was emptied
    draining: bool = False  # the engine has received a `Drain`, so clients must stop submitting
    drained: bool = False  # the drain is over: no request or hand-off is open, and all events were read
    spans: list[StageSpan] = []  # the stages that this client's traced requests have left since its last ping
    duty: Duty | None = None  # None on a colocated worker
    refusal: str | None = None  # in the reply to an `Assign`, the reason why nothing was changed
    # Recent decode steps took over 45% of the ITL target, so a local prefill here would be slow.
    pressed: bool = False
    settled: int = 0  # answers the `Settle` with this serial, and every earlier one
    keeps_shared_sampling: bool = False  # the engine supports `Submit.omits_shared_fields`


ToEngine = Submit | ImageFile | Refuse | Cancel | Settle | Flush | Ping | Drain | ResetStats | Assign
FromEngine = Events | Status | CacheNews

encode = msgspec.msgpack.Encoder().encode
unpack_logprobs = msgspec.msgpack.Decoder(Logprobs).decode
decode_to_engine = msgspec.msgpack.Decoder[ToEngine](ToEngine).decode
decode_from_engine = msgspec.msgpack.Decoder[FromEngine](FromEngine).decode


def pack_logprobs(logprobs: Logprobs) -> PackedLogprobs:
    return msgspec.Raw(encode(logprobs))
