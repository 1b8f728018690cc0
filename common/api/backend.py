"""The interfaces between the HTTP API and the engines behind it.

`Backend` generates tokens. A worker implements it over its own engines (`worker/backend.py`), and a router
over a cluster (`router/dispatch/dispatcher.py`). `ServedModel` has what the API needs to turn a request into
tokens. `EngineView` gives the status routes the load of one engine, and flushes its prefix cache.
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
from ..protocol.images import ImageSpec
from ..protocol.worker_info import WorkerInfo
from .text.tokenizer import Tokenizer

Listener = Callable[[TokenEvent], None]


class TextHandling(NamedTuple):
    """Everything besides the weights that decides how a request is tokenised and its output is shown."""

    tokenizer: int  # the object's `id`; a router shares one object among equal tokenizers and templates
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
        """Returns the names of the fields that differ."""
        return [name for name, ours, theirs in zip(self._fields, self, other, strict=True) if ours != theirs]


VersionKey = tuple[str, TextHandling]  # a model version: the weights' fingerprint and the text handling


@dataclass(frozen=True)
class ServedModel:
    """One version of a model as the API sees it: its tokenizer, limits, defaults and LoRA adapters."""

    name: str
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    options: ApiOptions = field(default_factory=ApiOptions)
    fingerprint: str = ""
    adapters: Mapping[str, str] = field(default_factory=dict)  # maps each adapter's name to its digest
    scope: str | None = None  # which of a router's workers may serve it; see `router/routing/model_names.py`
    aliases: frozenset[str] = frozenset()  # other names that it answers for, such as a former model path
    max_queued_requests: int = 4096  # the queue limit of one of its workers
    images: ImageSpec | None = None  # None if it takes only text
    is_deterministic: bool = False  # whether its workers run with --enable-deterministic-inference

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
            images=info.images,
            is_deterministic=info.deterministic is not None,
        )

    @cached_property
    def text_handling(self) -> TextHandling:
        options = self.options
        return TextHandling(
            id(self.tokenizer),
            self.vocab_size,
            self.eos_token_ids,
            options.chat_template,
            options.tool_format_name,
            options.reasoning_format_name,
            options.sampling_defaults,
            options.allow_auto_truncate,
            options.stream_interval,
            options.incremental_streaming_output,
        )

    @property
    def version(self) -> VersionKey:
        return self.fingerprint, self.text_handling

    def token_ids_of(self, markers: Sequence[str]) -> frozenset[int]:
        """Returns the ids of those markers that are added tokens which the model can generate."""
        ids = (self.tokenizer.added_tokens.get(marker) for marker in markers)
        return frozenset(token for token in ids if token is not None and token < self.vocab_size)

    def has_same_text_handling(self, other: Self) -> bool:
        """Returns whether both models tokenise a request alike, and turn tokens into the same text."""
        return self.text_handling == other.text_handling


class Backend(Protocol):
    """Generates tokens for the API. `Dispatcher` implements it on a router, and `EngineBackend` on a worker.

    Every method is called on the event loop, and none may block.
    """

    role: Role | None  # a worker's role, which lets clients set the bootstrap fields; None on a router

    def models(self) -> list[ServedModel]:
        """Returns every model that can be served now. Raises a 503 with the reason if there is none."""

    def model(self, name: str | None = None) -> ServedModel:
        """Returns the model that serves a request whose `model` field is `name`.

        Raises a 503 if that model cannot be served now, and a 400 or a 404 if the name selects no model.
        """

    def choose_model(
        self,
        name: str | None = None,
        chosen: ServedModel | None = None,
        adapters: Collection[str] = (),
        has_images: bool = False,
    ) -> ServedModel:
        """Chooses the version of `model(name)` that a request is tokenised for.

        The API calls this again after tokenising, with its earlier result as `chosen`. That version is
        returned again unless it has left, or only another version has the named `adapters` or takes images.
        """

    def announce_batch(self, requests: Sequence[Submit], model: ServedModel) -> None:
        """Says that these prompts are one batch, which must finish whole and on one version of the weights.

        The caller then submits or cancels each of them.
        """

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        """Starts a request, and calls the listener with each of its events. Raises as `model` does.

        The last event is a failure, an embedding, or the finish of the last sample that was not cancelled.
        Without a `model`, the backend chooses one.
        """

    def refuse(self, refusal: Refuse) -> None:
        """Tells the other worker of a hand-off that this worker has refused its half of the request."""

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        """Cancels one sample, or all samples if `sample` is None. No further event of them follows.

        The call is harmless after the request has ended, and a listener may make it.
        """


class BackendWrapper:
    """A `Backend` that passes every call on to another. A subclass defines `submit`."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.role = backend, backend.role
        self.models, self.model, self.choose_model = backend.models, backend.model, backend.choose_model
        self.announce_batch, self.refuse = backend.announce_batch, backend.refuse

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        self._backend.cancel(request_id, sample)


class OpenRequest:
    """A backend's record of one request: its listener, and the samples that have not finished."""

    __slots__ = ("listener", "samples")

    def __init__(self, request: Submit, listener: Listener) -> None:
        self.listener = listener
        self.samples = set(range(1 if request.embed else request.sampling.samples))

    def on_event(self, event: TokenEvent) -> bool:
        """Updates `samples`. Returns False for a late token of a cancelled sample, which must be dropped."""
        if event.failure:
            self.samples.clear()
        elif event.sample not in self.samples:
            return False
        elif event.finish or event.embedding is not None:
            self.samples.remove(event.sample)
        return True

    def ends_with(self, sample: int | None) -> bool:
        """Returns whether cancelling that sample ends the request. None stands for all samples."""
        return sample is None or self.samples == {sample}


_FLUSH_RETRY_S = 0.05


@dataclass(frozen=True)
class EngineView:
    """One engine as the status routes see it, on a worker or on a router."""

    name: str
    info: WorkerInfo
    client: EngineClient

    @property
    def current_info(self) -> WorkerInfo:
        """The engine's `WorkerInfo`, updated with any role switch or cordon since it started."""
        return replace(self.info, **asdict(self.client.duty)) if self.client.duty else self.info

    async def load(self) -> dict[str, int | float | str] | None:
        """Returns the engine's load under SGLang's field names, or None if the engine is unreachable."""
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
        """Empties the prefix cache, retrying for `timeout_s`. Returns the reason if that fails."""
        deadline = time.monotonic() + timeout_s
        while (flushed := await self.client.flush()) is False and time.monotonic() < deadline:
            await asyncio.sleep(_FLUSH_RETRY_S)
        if flushed is None:
            return "the engine is unreachable"
        return None if flushed else "requests hold pages; try again when it is idle, or with ?timeout=SECONDS"


async def count_tokens(engines: Sequence[EngineView], *, with_prompts: bool) -> int:
    """Returns how many tokens the engines have generated, plus their prefilled tokens if `with_prompts`."""
    replies = await asyncio.gather(*(engine.client.fresh_stats() for engine in engines))
    stats = [each for each in replies if each is not None]
    return sum(one.generation_tokens_total + with_prompts * one.prompt_tokens_computed_total for one in stats)


def internal_states(engines: Sequence[EngineView]) -> list[dict[str, float]]:
    """Returns the `internal_states` field, which SGLang's benchmarks read from `/server_info`."""
    return [{"last_gen_throughput": engine.client.last_busy_tokens_per_s} for engine in engines]
