"""The request fields and the response format that `/v1/chat/completions` and `/v1/completions` share.

`OpenAiRequest` writes the outer object of a response or a stream chunk, including `usage`. Each route
supplies a `Choice`, which writes the fields of one entry in `choices`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...protocol.engine import Role
from ..backend import ServedModel
from ..generation import GenerationBody, GenerationRequest
from ..http.body import Fields
from ..http.json_encoding import (
    DONE,
    HOLE,
    VALUES_PER_SLICE,
    Slices,
    event,
    event_slices,
    json_array,
    json_slices,
    template,
    to_json,
)
from ..inputs.request import EventWriter
from ..inputs.sampling_params import (
    FieldValue,
    Natural,
)
from ..structured_output.fields import ResponseFormat
from ..text.output_processor import Finish, SampleOutput

WITHOUT_EFFECT = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"})


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"include_obfuscation": False}


class OpenAiBody(GenerationBody, kw_only=True):
    """The fields that both routes accept."""

    max_tokens: Natural | None = None
    max_completion_tokens: Natural | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    without_effect: ClassVar[frozenset[str]] = GenerationBody.without_effect | WITHOUT_EFFECT
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        "store": False,
        "return_hidden_states": False,
        "return_routed_experts": False,
    }

    @property
    def needs_grammar_check(self) -> bool:
        return super().needs_grammar_check or (
            self.response_format is not None and self.response_format.type != "text"
        )

    @property
    def token_limit(self) -> FieldValue:
        return self.either("max_tokens", "max_completion_tokens")


class Choice(ABC):
    """Formats one output as an entry of `choices`. It is used for one whole response, or for one stream."""

    reasoning_tokens = 0
    # If chunks in mid-stream hold only text, this is their content, with a `HOLE` for the text.
    text_only_delta: dict[str, Any] | None = None

    def __init__(self, output: SampleOutput) -> None:
        self._output = output

    @abstractmethod
    def full_response(self, finish: Finish) -> dict[str, Any]:
        """Returns the choice's fields in a response that is not streamed."""

    @abstractmethod
    def delta(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        """Returns the choice's fields in the stream chunk for the tokens from `start` to `end`."""

    def finish_reason(self, finish: Finish) -> str:
        return finish.reason


class OpenAiRequest(GenerationRequest):
    """A request on one of the two routes. A subclass adds its prompts and creates its choices."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAiBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role, f"{self.id_prefix}-")
        self._stream_options = body.stream_options or StreamOptions()
        self._created = int(time.time())
        self._choices_made: list[Choice] = []

    @abstractmethod
    def _create_choice(self, output: SampleOutput) -> Choice: ...

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        def entry(output: SampleOutput) -> list[dict[str, Any]]:
            assert output.finish
            self._choices_made.append(choice := self._create_choice(output))
            return [_choice_entry(output, choice, choice.full_response(output.finish), output.finish)]

        def usage() -> Slices:  # is lazy, because encoding the choices counts the reasoning tokens
            yield to_json(self._usage(outputs))

        choices = json_array(map(entry, outputs))
        return json_slices(self._response_body(self.response_object, choices) | {"usage": usage()})

    def event_writer(self, output: SampleOutput) -> EventWriter:
        self._choices_made.append(choice := self._create_choice(output))
        options, pieces, prompt_size = self._stream_options, output.pieces, len(output.prompt.tokens)
        has_usage = options.continuous_usage_stats

        def chunk(content: dict[str, Any], finish: Finish | None, count: Any, total: Any) -> dict[str, Any]:
            body = self._response_body(self.chunk_object, [_choice_entry(output, choice, content, finish)])
            if has_usage:
                cached = output.prompt_output.cached_tokens
                return body | {"usage": _usage(prompt_size, count, total, cached, choice.reasoning_tokens)}
            return body | {"usage": None} if options.include_usage else body

        text_template = choice.text_only_delta and template(chunk(choice.text_only_delta, None, HOLE, HOLE))

        def large_event(start: int, end: int, finish: Finish | None) -> Slices:
            yield from event_slices(chunk(choice.delta(start, end, finish), finish, end, prompt_size + end))

        def write(start: int, end: int, finish: Finish | None) -> bytes | Slices:
            if text_template and start and not finish:
                text = to_json(pieces[start] if end == start + 1 else "".join(pieces[start:end]))
                return text_template % (
                    (text, b"%d" % end, b"%d" % (prompt_size + end)) if has_usage else text
                )
            if (not start or end > start + 1) and output.count_values(start, end) > VALUES_PER_SLICE:
                return large_event(start, end, finish)
            return event(to_json(chunk(choice.delta(start, end, finish), finish, end, prompt_size + end)))

        return write

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes:
        if not self._stream_options.include_usage:
            return DONE
        usage = self._response_body(self.chunk_object, []) | {"usage": self._usage(outputs)}
        return event(to_json(usage)) + DONE

    def _response_body(self, kind: str, choices: list[dict[str, Any]] | Slices) -> dict[str, Any]:
        name = self.model_name
        return {"id": self.id, "object": kind, "created": self._created, "model": name, "choices": choices}

    def _usage(self, outputs: Sequence[SampleOutput]) -> dict[str, Any]:
        """Returns the `usage` object. A prompt's tokens count once, however many samples it has."""
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.prompts)
        count = sum(len(output.tokens) for output in outputs)
        cached = sum(output.prompt_output.cached_tokens for output in outputs if output.sample == 0)
        reasoning = sum(choice.reasoning_tokens for choice in self._choices_made)
        return _usage(prompt_tokens, count, prompt_tokens + count, cached, reasoning)


def _choice_entry(
    output: SampleOutput, choice: Choice, content: dict[str, Any], finish: Finish | None
) -> dict[str, Any]:
    entry = {"index": output.index, "logprobs": None, **content, "finish_reason": None}
    if finish:
        entry |= {"finish_reason": choice.finish_reason(finish), "matched_stop": finish.matched}
    return entry


def _usage(prompt: int, completion: object, total: object, cached: int, reasoning: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "reasoning_tokens": reasoning,  # SGLang reports it here
    }
