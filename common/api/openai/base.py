"""The request fields and the response format that `/v1/chat/completions` and `/v1/completions` share.

`OpenAiRequest` writes the outer object of a response or a stream chunk, including `usage`. Each route
supplies a `Choice`, which writes the fields of one entry in `choices`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ...protocol.engine import MAX_TOP_LOGPROBS, Role
from ..backend import ServedModel
from ..errors import ApiError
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
    json_ids,
    json_slices,
    template,
    to_json,
)
from ..inputs.prompt import Rid, TokenizeOptions, TruncatedLength, TruncationSide, check_vocabulary
from ..inputs.request import EventWriter
from ..inputs.sampling_params import FieldValue, Natural
from ..structured_output.fields import ResponseFormat, StructuredOutput, at_most_one, parse_structured_output
from ..structured_output.vllm_fields import (
    GUIDED_FIELDS,
    Choices,
    StructuredOutputs,
    WhitespacePattern,
    json_style,
    parse_vllm_fields,
)
from ..text.output_processor import Finish, SampleOutput
from .token_details import TokenDetails

# These fields cannot change an answer. They label a request, or ask another server to store or speed it up.
WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "cache_control"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("session_id", "custom_labels", "guided_decoding_backend"),
        *("mm_payload", "return_mm_kwargs", "return_token_offsets"),  # vLLM reads these on other routes only
        *("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"),  # encode refused outputs
    }
)

NumTopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    without_effect: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})  # it would only pad events


class OpenAiBody(GenerationBody, kw_only=True):
    """The fields that both routes accept."""

    max_tokens: Natural | None = None
    max_completion_tokens: Natural | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    # The remaining fields are vLLM's.
    request_id: Rid | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: TruncationSide = "left"
    include_stop_str_in_output: bool = False
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    prompt_logprobs: NumTopLogprobs | None = None
    logprob_token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_TOP_LOGPROBS)] = ()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: WhitespacePattern | None = None

    without_effect: ClassVar[frozenset[str]] = GenerationBody.without_effect | WITHOUT_EFFECT
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        "length_penalty": 1,
        "routed_experts_prompt_start": 0,
        "routed_experts_start_len": 0,
        "return_hidden_states": False,
        "return_routed_experts": False,
    }
    absent_if_empty: ClassVar[frozenset[str]] = GUIDED_FIELDS | {
        *("request_id", "truncate_prompt_tokens", "truncation_side", "prompt_logprobs", "logprob_token_ids")
    }
    holds_json: ClassVar[frozenset[str]] = GenerationBody.holds_json | {"guided_json"}

    def __post_init__(self) -> None:
        self.no_stop_trim |= self.include_stop_str_in_output  # these are SGLang's and vLLM's names for it

    @property
    def needs_grammar_check(self) -> bool:
        return (
            super().needs_grammar_check
            or (self.response_format is not None and self.response_format.type != "text")
            or any(getattr(self, name) is not None for name in GUIDED_FIELDS)
        )

    @property
    def token_limit(self) -> FieldValue:
        """The limit on the answer. As in vLLM, it is lowered to fit if the prompt may be truncated."""
        limit = self.either("max_tokens", "max_completion_tokens")
        return limit._replace(shrinks_to_fit=self.truncate_prompt_tokens is not None)

    def tokenize_options(self, *, adds_special_tokens_by_default: bool) -> TokenizeOptions:
        adds = adds_special_tokens_by_default if self.add_special_tokens is None else self.add_special_tokens
        return TokenizeOptions(adds, self.truncate_prompt_tokens, self.truncation_side)

    def structured_output(self, model: ServedModel) -> StructuredOutput:
        """Returns the constraint that OpenAI's, SGLang's or vLLM's fields ask for. Blocks."""
        style = json_style(self)
        ours = parse_structured_output(model.tokenizer, self, self.response_format, style=style)
        return at_most_one([ours, *parse_vllm_fields(model.tokenizer, self, style)])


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
    has_one_prompt: ClassVar[bool]  # vLLM then puts the prompt's ids and logprobs outside the choices

    def __init__(self, body: OpenAiBody, model: ServedModel, role: Role | None, num_top: int | None) -> None:
        """`num_top` is the number of alternatives in the answer's logprobs, or None for no logprobs."""
        super().__init__(body, model, role, f"{self.id_prefix}-")
        if body.request_id and not body.rid:
            self.id = f"{self.id_prefix}-{body.request_id}"
        self._details = _token_details(body, model, num_top)
        self._stream_options = body.stream_options or StreamOptions()
        self._created = int(time.time())
        self._choices_made: list[Choice] = []

    def _sampling_inputs(self, body: OpenAiBody, *, echoes_prompt: bool = False) -> dict[str, Any]:
        """Returns the fields of `SamplingInputs` that both routes fill in the same way."""
        return {
            "scoring": self._details.scoring,
            "shown_from": 0 if echoes_prompt or body.prompt_logprobs is not None else None,
            "returns_prompt_ids": body.return_token_ids,
            "stream_interval": max(body.stream_interval, self.model.options.stream_interval),
        }

    @abstractmethod
    def _create_choice(self, output: SampleOutput) -> Choice: ...

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        def entry(output: SampleOutput) -> list[dict[str, Any]]:
            assert output.finish
            self._choices_made.append(choice := self._create_choice(output))
            content = choice.full_response(output.finish) | self._token_fields(output, 0, len(output.tokens))
            return [_choice_entry(output, choice, content, output.finish)]

        def usage() -> Slices:  # is lazy, because encoding the choices counts the reasoning tokens
            yield to_json(self._usage(outputs))

        def slices() -> Slices:  # is lazy, so that a thread builds a large response
            body = self._response_body(self.response_object, json_array(map(entry, outputs)))
            yield from json_slices(body | {"usage": usage()} | self._outer_prompt_fields(outputs[0]))

        return slices()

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

        text_delta = None if self._details.returns_ids else choice.text_only_delta
        text_template = text_delta and template(chunk(text_delta, None, HOLE, HOLE))

        def full_chunk(start: int, end: int, finish: Finish | None) -> dict[str, Any]:
            content = choice.delta(start, end, finish)
            if not start or self._details.returns_ids:
                content |= self._token_fields(output, start, end)
            body = chunk(content, finish, end, prompt_size + end)
            return body if start else body | self._outer_prompt_fields(output)

        def large_event(start: int, end: int, finish: Finish | None) -> Slices:
            yield from event_slices(full_chunk(start, end, finish))

        def write(start: int, end: int, finish: Finish | None) -> bytes | Slices:
            if text_template and start and not finish:
                text = to_json(pieces[start] if end == start + 1 else "".join(pieces[start:end]))
                return text_template % (
                    (text, b"%d" % end, b"%d" % (prompt_size + end)) if has_usage else text
                )
            if (not start or end > start + 1) and output.count_values(start, end) > VALUES_PER_SLICE:
                return large_event(start, end, finish)
            return event(to_json(full_chunk(start, end, finish)))

        return write

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes:
        if not self._stream_options.include_usage:
            return DONE
        usage = self._response_body(self.chunk_object, []) | {"usage": self._usage(outputs)}
        return event(to_json(usage)) + DONE

    def _token_fields(self, output: SampleOutput, start: int, end: int) -> dict[str, Any]:
        """Returns vLLM's fields of a choice, for the tokens from `start` to `end`."""
        fields = {} if start or self.has_one_prompt else self._details.prompt_fields(output)
        return (
            fields | {"token_ids": json_ids(output.tokens[start:end])}
            if self._details.returns_ids
            else fields
        )

    def _outer_prompt_fields(self, output: SampleOutput) -> dict[str, Any]:
        return self._details.prompt_fields(output) if self.has_one_prompt else {}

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


def _token_details(body: OpenAiBody, model: ServedModel, num_top: int | None) -> TokenDetails:
    if body.prompt_logprobs and body.stream:
        raise ApiError(400, "`prompt_logprobs` above 0 is not supported with `stream`", "prompt_logprobs")
    if body.logprob_token_ids and num_top is None:
        raise ApiError(400, "`logprob_token_ids` needs `logprobs`", "logprob_token_ids")
    check_vocabulary(model, body.logprob_token_ids, "logprob_token_ids")
    return TokenDetails(
        tokenizer=model.tokenizer,
        num_top=num_top,
        num_prompt_top=body.prompt_logprobs,
        chosen_ids=body.logprob_token_ids,
        returns_ids=body.return_token_ids,
        labels_by_id=body.return_tokens_as_token_ids,
    )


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
