"""What OpenAI's chat and completion formats have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...protocol.engine import Priority, Role
from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.events import HOLE, event, template, to_json
from ..http.json_slices import VALUES_PER_SLICE, Slices, event_slices, json_array, json_slices
from ..inputs.bootstrap_fields import Hosts, Ports, Rooms, handoffs
from ..inputs.prompt import CacheSalt, Rid
from ..inputs.request import ApiRequest, LoraPath, Writer
from ..inputs.sampling_params import (
    Named,
    Natural,
    SamplingFields,
    SamplingInputs,
    make_prompt,
    shared_fields,
)
from ..structured_output.fields import ResponseFormat
from ..text.output_processor import Finish, SampleOutput
from ..text.stop_checker import SearchBudget

WITHOUT_EFFECT = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"})


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    only_as: ClassVar[Mapping[str, object]] = {"include_obfuscation": False}


class OpenAiBody(SamplingFields, kw_only=True):
    max_tokens: Natural | None = None
    max_completion_tokens: Natural | None = None
    min_tokens: Natural = 0
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    rid: Rid | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | None = None
    model: str | None = None
    lora_path: LoraPath = None
    bootstrap_host: Hosts = None
    bootstrap_port: Ports = None
    bootstrap_room: Rooms = None

    without_effect: ClassVar[frozenset[str]] = SamplingFields.without_effect | WITHOUT_EFFECT
    only_as: ClassVar[Mapping[str, object]] = {
        "store": False,
        "return_hidden_states": False,
        "return_routed_experts": False,
    }

    @property
    def is_slow(self) -> bool:
        return super().is_slow or (self.response_format is not None and self.response_format.type != "text")

    def either(self, first: str, second: str) -> Named:
        """The value of a field that has two names."""
        one, other = getattr(self, first), getattr(self, second)
        if one is not None and other is not None and one != other:
            raise ApiError(400, f"`{first}` and `{second}` differ; give one", first)
        return Named(first, one) if other is None else Named(second, other)


class Choice(ABC):
    """Turns one answer into the fields of its choice. It is asked once: for the whole, or for each piece."""

    reasoning_tokens = 0
    plain_piece: dict[str, Any] | None = None  # of a later piece, if that is only its text in a hole

    def __init__(self, answer: SampleOutput) -> None:
        self._answer = answer

    @abstractmethod
    def whole(self, finish: Finish) -> dict[str, Any]: ...

    @abstractmethod
    def piece(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]: ...

    def reason(self, finish: Finish) -> str:
        return finish.reason


class OpenAiRequest(ApiRequest):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAiBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        self.id = body.rid or f"{self.id_prefix}-{self.id}"
        self.stream = body.stream
        self._body = body
        self._role = role
        self._stream_options = body.stream_options or StreamOptions()
        self._created = int(time.time())
        self._made: list[Choice] = []

    @abstractmethod
    def _choice(self, answer: SampleOutput) -> Choice: ...

    def _add_prompts(self, prompts: Sequence[list[int]], **more: Any) -> None:
        """`more` completes the `SamplingInputs`."""
        body, options = self._body, self.model.options
        recipe = SamplingInputs(
            fields=body,
            defaults=options.sampling_defaults,
            max_tokens=body.either("max_tokens", "max_completion_tokens"),
            min_tokens=Named("min_tokens", body.min_tokens),
            seed=body.either("seed", "sampling_seed"),
            budget=SearchBudget(),
            **more,
        )
        count = len(prompts)
        sides = handoffs(body, self._role, options.default_bootstrap_port, count, count * body.n)
        shared = shared_fields(self.model, recipe, count)
        for tokens, side in zip(prompts, sides, strict=True):
            self._add(make_prompt(self.model, recipe, shared, self.id, tokens, side), count)

    def whole(self, answers: Sequence[SampleOutput]) -> Slices:
        def entry(answer: SampleOutput) -> list[dict[str, Any]]:
            assert answer.finish
            self._made.append(choice := self._choice(answer))
            return [_entry(answer, choice, choice.whole(answer.finish), answer.finish)]

        def usage() -> Slices:  # its reasoning tokens are known only once the choices have been encoded
            yield to_json(self._usage(answers))

        choices = json_array(map(entry, answers))
        return json_slices(self._envelope(self.whole_object, choices) | {"usage": usage()})

    def writer(self, answer: SampleOutput) -> Writer:
        self._made.append(choice := self._choice(answer))
        options, pieces, prompt_size = self._stream_options, answer.pieces, len(answer.prompt.tokens)
        counts = options.continuous_usage_stats

        def chunk(content: dict[str, Any], finish: Finish | None, count: Any, total: Any) -> dict[str, Any]:
            body = self._envelope(self.chunk_object, [_entry(answer, choice, content, finish)])
            if counts:
                cached = answer.reading.cached_tokens
                return body | {"usage": _usage(prompt_size, count, total, cached, choice.reasoning_tokens)}
            return body | {"usage": None} if options.include_usage else body

        plain = choice.plain_piece and template(chunk(choice.plain_piece, None, HOLE, HOLE))

        def long_event(start: int, end: int, finish: Finish | None) -> Slices:
            yield from event_slices(chunk(choice.piece(start, end, finish), finish, end, prompt_size + end))

        def write(start: int, end: int, finish: Finish | None) -> bytes | Slices:
            if plain and start and not finish:
                text = to_json(pieces[start] if end == start + 1 else "".join(pieces[start:end]))
                return plain % (text, b"%d" % end, b"%d" % (prompt_size + end)) if counts else plain % text
            if (not start or end > start + 1) and answer.count_values(start, end) > VALUES_PER_SLICE:
                return long_event(start, end, finish)
            return event(to_json(chunk(choice.piece(start, end, finish), finish, end, prompt_size + end)))

        return write

    def closing(self, answers: Sequence[SampleOutput]) -> bytes:
        if not self._stream_options.include_usage:
            return b""
        return event(to_json(self._envelope(self.chunk_object, []) | {"usage": self._usage(answers)}))

    def _envelope(self, kind: str, choices: list[dict[str, Any]] | Slices) -> dict[str, Any]:
        name = self.model_name
        return {"id": self.id, "object": kind, "created": self._created, "model": name, "choices": choices}

    def _usage(self, answers: Sequence[SampleOutput]) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.prompts)
        count = sum(len(answer.tokens) for answer in answers)
        cached = sum(answer.reading.cached_tokens for answer in answers if answer.sample == 0)
        reasoning = sum(choice.reasoning_tokens for choice in self._made)
        return _usage(prompt_tokens, count, prompt_tokens + count, cached, reasoning)


def _entry(
    answer: SampleOutput, choice: Choice, content: dict[str, Any], finish: Finish | None
) -> dict[str, Any]:
    entry = {"index": answer.index, "logprobs": None, **content, "finish_reason": None}
    if finish:
        entry |= {"finish_reason": choice.reason(finish), "matched_stop": finish.matched}
    return entry


def _usage(prompt: int, completion: object, total: object, cached: int, reasoning: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "reasoning_tokens": reasoning,  # where SGLang has it
    }
