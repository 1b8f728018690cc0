"""What the API needs from whatever makes the tokens: a worker's engine, or a router's cluster.

What a server asks of the engines behind it, apart from tokens: their load, and to flush their caches.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, Self

from msgspec.structs import asdict, replace

from ..config.api import ApiOptions, SamplingDefaults
from ..engine_client import EngineClient
from ..errors import SetupError
from ..protocol.engine import Refuse, Role, Submit, TokenEvent
from ..protocol.worker_info import WorkerInfo
from .text.tokenizer import Tokenizer

Listener = Callable[[TokenEvent], None]


class TextHandling(NamedTuple):
    """Everything besides the weights that decides how a request becomes tokens, and tokens become a reply."""

    tokenizer: int  # the object's id, since a router keeps equal tokenizers as one; it covers their templates
    vocab_size: int
    eos_token_ids: frozenset[int]
    chat_template: str | None
    tool_call_parser: str
    reasoning_parser: str
    sampling_defaults: SamplingDefaults
    allow_auto_truncate: bool
    stream_interval: int
    incremental_streaming_output: bool

    def differences(self, other: Self) -> list[str]:
        """The names of the fields that differ."""
        return [name for name, ours, theirs in zip(self._fields, self, other, strict=True) if ours != theirs]


VersionKey = tuple[str, TextHandling]  # with the fingerprint of the weights


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    options: ApiOptions = field(default_factory=ApiOptions)
    fingerprint: str = ""
    adapters: Mapping[str, str] = field(default_factory=dict)  # their digests, by name
    scope: str | None = None  # which of a router's workers may serve it; see `router/routing/model_names.py`
    aliases: frozenset[str] = frozenset()  # other names that it answers for, such as a former model path
    max_queued_requests: int = 4096  # of one of its workers

    @classmethod
    def of(cls, info: WorkerInfo, tokenizer: Tokenizer) -> Self:
        if tokenizer.vocab_size > info.vocab_size:
            raise SetupError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, but the model {info.model_path!r} knows "
                f"only {info.vocab_size}; give the model's own with --tokenizer-path"
            )
        eos = frozenset(info.eos_token_ids)
        name = info.served_model_name
        return cls(
            name,
            tokenizer,
            info.vocab_size,
            info.context_length,
            eos,
            info.api,
            info.fingerprint,
            info.adapters,
            max_queued_requests=info.max_queued_requests,
        )

    @cached_property
    def text_handling(self) -> TextHandling:
        options = self.options
        return TextHandling(
            id(self.tokenizer),
            self.vocab_size,
            self.eos_token_ids,
            options.chat_template,
            options.tool_call_parser,
            options.reasoning_parser,
            options.sampling_defaults,
            options.allow_auto_truncate,
            options.stream_interval,
            options.incremental_streaming_output,
        )

    @property
    def version(self) -> VersionKey:
        return self.fingerprint, self.text_handling

    def has_same_text_handling(self, other: Self) -> bool:
        """Whether a request becomes the same tokens for both, and tokens become the same text."""
        return self.text_handling == other.text_handling


class Backend(Protocol):
    """No method blocks, and all are called on the event loop."""

    role: Role | None  # a worker's, whose clients may name a hand-off; None on a router

    def models(self) -> list[ServedModel]:
        """Every model that can be served now. Raises a 503 `ApiError` that says why, if there is none."""

    def model(self, name: str | None = None) -> ServedModel:
        """The model that answers a request whose `model` field is `name`.

        Raises a 503 if that model cannot be served now, and a 400 or a 404 if the name settles no model.
        """

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        """The version of `model(name)` that a request is made for: the one `chosen` before, if it is there.

        Another takes its place if only that one has the adapters of these names.
        """

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        """Says that these prompts are one batch, which must finish whole and on one version of the weights.

        The caller then submits or cancels each of them.
        """

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        """Raises as `model` does, or else calls the listener with each event. Without a model, any will do.

        The last is a failure, an embedding, or the finish of the last sample that was not cancelled.
        """

    def refuse(self, refusal: Refuse) -> None:
        """Only a backend with a role is told of one."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        """One sample or all. No event of it follows. Harmless once it has ended; a listener may call it."""


_FLUSH_RETRY_S = 0.05


@dataclass(frozen=True)
class EngineView:
    name: str
    info: WorkerInfo
    client: EngineClient

    @property
    def current_info(self) -> WorkerInfo:
        """With what has changed since its start."""
        return replace(self.info, **asdict(self.client.duty)) if self.client.duty else self.info

    async def load(self) -> dict[str, int | float | str] | None:
        """Under SGLang's names, or None if the engine is out of reach."""
        if (stats := await self.client.fresh_stats()) is None:
            return None
        used_tokens = stats.kv_pages_held * self.info.page_size // self.info.kv_groups
        return {
            "worker": self.name,
            "dp_rank": self.info.dp_rank,
            "num_reqs": stats.num_running_reqs + stats.num_queue_reqs,
            "num_running_reqs": stats.num_running_reqs,
            "num_waiting_reqs": stats.num_queue_reqs,
            "num_tokens": used_tokens,
            "num_used_tokens": used_tokens,
            "max_total_num_tokens": self.info.max_total_num_tokens,
            "token_usage": used_tokens / self.info.max_total_num_tokens,
            "gen_throughput": self.client.tokens_per_s,
        }

    async def flush(self, timeout_s: float) -> str | None:
        """Returns why the cache was not emptied."""
        deadline = time.monotonic() + timeout_s
        while (flushed := await self.client.flush()) is False and time.monotonic() < deadline:
            await asyncio.sleep(_FLUSH_RETRY_S)
        if flushed is None:
            return "it is out of reach"
        return None if flushed else "requests hold pages; try again when it is idle, or with ?timeout=SECONDS"


async def count_tokens(engines: Sequence[EngineView], *, with_prompts: bool) -> int:
    stats = await asyncio.gather(*(engine.client.fresh_stats() for engine in engines))
    return sum(
        each.generation_tokens_total + with_prompts * each.prompt_tokens_computed_total
        for each in stats
        if each is not None
    )


def internal_states(engines: Sequence[EngineView]) -> list[dict[str, float]]:
    """What SGLang's benchmarks read from `/server_info`."""
    return [{"last_gen_throughput": engine.client.last_busy_tokens_per_s} for engine in engines]
