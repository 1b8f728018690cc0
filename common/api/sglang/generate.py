"""SGLang's native `/generate` route: its request fields, and its response format with `meta_info`.

As in SGLang, each streamed event repeats the whole output so far, unless `--incremental-streaming-output` is
set.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import UNSET, Meta, Raw, UnsetType

from ...config.api import SamplingDefaults
from ...protocol.engine import MAX_TOP_LOGPROBS, Priority, Role, Scoring
from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_encoding import (
    HOLE,
    VALUES_PER_SLICE,
    Slices,
    event_slices,
    json_array,
    json_slices,
    ranges,
    template,
    to_json,
)
from ..images.prompt import Tokenized, insert_images
from ..images.sources import ImageSource, RequestImages
from ..inputs.bootstrap_fields import Hosts, Ports, Rooms, handoffs
from ..inputs.prompt import CacheSalt, Input, Rid, as_batch, check_vocabulary, per_prompt, prompt_tokens
from ..inputs.request import ApiRequest, EventWriter, LoraPath
from ..inputs.sampling_params import (
    FieldValue,
    Natural,
    SamplingFields,
    SamplingInputs,
    SharedFields,
    make_prompt,
    shared_fields,
)
from ..structured_output.fields import parse_structured_output
from ..structured_output.sandbox import sandbox_cpu_s
from ..text.output_processor import Finish, SampleOutput
from ..text.stop_checker import SearchBudget
from ..text.tokenizer import Tokenizer
from .image_data import ImageData, image_sources, markers_by_prompt

_MAX_COPIED_BYTES = 2**18  # an event that repeats more logprobs than this is written in slices

_Entries = Callable[[int, int], list[Any]]  # returns a logprob field's entries for a range of positions


class OutputStyle(NamedTuple):
    """The formatting options that all outputs of one request share."""

    tokenizer: Tokenizer
    is_list: bool
    is_incremental: bool
    has_token_text: bool


class GenerateOutput:
    """Formats one output as a response object or as SSE events.

    The text, token ids and logprobs that later events repeat are kept as encoded JSON, without their
    brackets, so that each part is encoded only once.
    """

    def __init__(self, output: SampleOutput, style: OutputStyle) -> None:
        self._output = output
        self._style = style
        self._scoring = output.prompt.submit.sampling.scoring
        self._text = self._ids = b""
        self._sent_logprobs: dict[str, list[bytes]] = defaultdict(list)  # by field, in slices
        self._sent_logprob_bytes = 0
        self._text_template = b""

    def full_response(self) -> dict[str, Any]:
        self._extend(0, end := len(self._output.tokens))
        return self._full_body(0, end, self._output.finish)

    def events(self, start: int, end: int, finish: Finish | None) -> bytes | Slices:
        """Encodes the SSE event for the tokens from `start` to `end`. This is the request's `EventWriter`."""
        if self._style.is_incremental:
            self._text = self._ids = b""
        self._extend(start, end)
        if finish or self._scoring:
            slices = event_slices(self._indexed(self._full_body(start, end, finish)))
            is_large = self._output.count_values(start, end) > VALUES_PER_SLICE
            return slices if is_large or self._sent_logprob_bytes > _MAX_COPIED_BYTES else b"".join(slices)
        if not self._text_template:
            self._text_template = template(self._indexed(self._body(HOLE, HOLE, HOLE, None, {})))
        return self._text_template % (b'"%b"' % self._text, b"[%b]" % self._ids, b"%d" % end)

    def _extend(self, start: int, end: int) -> None:
        self._text += to_json("".join(self._output.pieces[start:end]))[1:-1]
        self._ids = _joined(self._ids, self._output.tokens[start:end].tolist())

    def _full_body(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        logprobs: dict[str, Slices] = {}
        if self._scoring:
            kinds: dict[str, _Entries] = {"token": self._token_entries}
            if self._scoring.top:
                kinds["top"] = self._top_entries
            if self._scoring.token_ids:
                kinds["token_ids"] = self._token_id_entries
            is_repeated = not (finish or self._style.is_incremental)
            prompt_start = 0 if start else -self._output.prompt.num_shown_tokens
            for handoff, positions in (("input", (prompt_start, 0)), ("output", (start, end))):
                for kind, entries_in in kinds.items():
                    name = f"{handoff}_{kind}_logprobs"
                    logprobs[name] = self._logprob_array(name, entries_in, *positions, is_repeated)
        return self._body(Raw(b'"%b"' % self._text), Raw(b"[%b]" % self._ids), end, finish, logprobs)

    def _logprob_array(
        self, name: str, entries_in: _Entries, start: int, end: int, is_repeated: bool
    ) -> Slices:
        """Yields the entries of earlier events and then the new ones, which it keeps if `is_repeated`."""
        sent = self._sent_logprobs[name]
        yield b"["
        yield from sent
        separator = b"," if sent else b""
        for first, last in ranges(start, end, self._output.prompt.values_per_token):
            text, separator = separator + to_json(entries_in(first, last))[1:-1], b","
            yield text
            if is_repeated:
                self._sent_logprob_bytes += len(text)
                sent.append(sent.pop() + text if sent and len(sent[-1]) < _MAX_COPIED_BYTES else text)
        yield b"]"

    def _token_entries(self, start: int, end: int) -> list[Any]:
        own = [score and score.logprob for score in self._output.logprobs_in(start, end)]
        return list(map(self._triple, own, self._output.tokens_in(start, end)))

    def _top_entries(self, start: int, end: int) -> list[Any]:
        scores = self._output.logprobs_in(start, end)
        return [score and list(map(self._triple, score.top, score.top_tokens)) for score in scores]

    def _token_id_entries(self, start: int, end: int) -> list[Any]:
        assert self._scoring
        scores, wanted = self._output.logprobs_in(start, end), self._scoring.token_ids
        return [score and list(map(self._triple, score.of_token_ids, wanted)) for score in scores]

    def _triple(self, logprob: Any, token: int) -> tuple[float | None, int, str | None]:
        style = self._style
        return logprob, token, style.tokenizer.token_label(token).text if style.has_token_text else None

    def _indexed(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"index": self._output.index} if self._style.is_list else body

    def _body(
        self, text: Raw, ids: Raw, count: object, finish: Finish | None, logprobs: dict[str, Slices]
    ) -> dict[str, Any]:
        output, prompt = self._output, self._output.prompt
        meta_info = {
            "id": output_id(output),
            "finish_reason": finish and _finish_reason(finish, count),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": count,
            "cached_tokens": output.prompt_output.cached_tokens,
            "cached_tokens_details": None,
            "reasoning_tokens": 0,  # this route does not separate reasoning from the content
            "weight_version": "default",
            **logprobs,
        }
        if finish:
            meta_info["e2e_latency"] = output.latency_s
        return {"text": text, "output_ids": ids, "meta_info": meta_info}


def output_id(output: SampleOutput) -> str:
    prompt = output.prompt
    return prompt.rid if prompt.samples == 1 else f"{prompt.rid}_{output.sample}"


def _joined(earlier: bytes, entries: list[Any]) -> bytes:
    new = to_json(entries)[1:-1]
    return b"%b,%b" % (earlier, new) if earlier and new else earlier or new


def _finish_reason(finish: Finish, count: object) -> dict[str, Any]:
    if finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    detail = {"matched": finish.matched} if finish.reason == "stop" else {"length": count}
    return {"type": finish.reason, **detail}


# Each prompt of a batch may have its own grammar, and other large requests wait while those are compiled. So
# a batch may spend a base time on compiling, plus a little for each prompt.
BASE_GRAMMAR_S = 10.0
GRAMMAR_S_PER_PROMPT = 0.05
_DEFAULT_MAX_TOKENS = 128

_Start = Annotated[int, Meta(ge=-1)]
_Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class SamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: Natural | UnsetType | None = UNSET
    min_new_tokens: Natural = 0
    stream_interval: Annotated[int, Meta(ge=1)] | None = None

    keeps_null: ClassVar[frozenset[str]] = frozenset({"max_new_tokens"})  # as in SGLang, null means no limit


class GenerateBody(Fields, kw_only=True, dict=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: ImageData | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    stream: bool = False
    rid: Rid | list[Rid] | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | None = None
    model: str | None = None
    lora_path: LoraPath = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Start | list[_Start] = -1
    top_logprobs_num: _Top | list[_Top] = 0
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool = False
    bootstrap_host: Hosts = None
    bootstrap_port: Ports = None
    bootstrap_room: Rooms = None

    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"log_metrics", "no_logs", "custom_labels", "conversation_id", "session_id", "routing_key"}
        | {"received_time", "external_trace_header", "http_worker_ipc"}
    )
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        "background": False,
        "return_bytes": False,
        "return_entropy": False,
        "return_hidden_states": False,
        "return_routed_experts": False,
        "routed_experts_start_len": 0,
    }
    absent_if_empty: ClassVar[frozenset[str]] = frozenset({"image_data"})

    @cached_property
    def images(self) -> RequestImages:
        return RequestImages(self.mm_processor_kwargs or {})

    def image_sources(self) -> list[ImageSource]:
        return [source for group in image_sources(self.image_data) for source in group]

    @property
    def needs_grammar_check(self) -> bool:
        params = self.sampling_params or []
        return (
            any(each.needs_grammar_check for each in params)
            if isinstance(params, list)
            else params.needs_grammar_check
        )

    @property
    def num_plain_token_ids(self) -> int:
        return len(ids) if (ids := self.input_ids) and isinstance(ids[0], int) else 0


class GenerateRequest(ApiRequest):
    """A `/generate` request. Most of its fields hold either one value, or one value for each prompt."""

    def __init__(self, body: GenerateBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        if (body.text is None) == (body.input_ids is None):
            raise ApiError(400, "give exactly one of `text` and `input_ids`", "text")
        param = "text" if body.input_ids is None else "input_ids"
        inputs, is_batch = as_batch(getattr(body, param), param)
        count = len(inputs)
        self.stream = body.stream
        if isinstance(body.rid, str):
            self.id = body.rid
        rids = body.rid if isinstance(body.rid, list) else self.id
        if is_batch and isinstance(rids, str):
            rids = [f"{rids}_{index}" for index in range(count)]
        samplings = _sampling_inputs(body, model, count)
        choices = sum(sampling.fields.n for sampling, _ in samplings)
        for (tokens, images), (sampling, shared), scoring, start, rid, handoff in zip(
            _tokenized(body, model, inputs, is_batch, param),
            samplings,
            _scorings(body, model, count),
            per_prompt(body.logprob_start_len, count, "logprob_start_len"),
            per_prompt(rids, count, "rid"),
            handoffs(body, role, model.options.default_bootstrap_port, count, choices),
            strict=True,
        ):
            if scoring:
                sampling = replace(sampling, scoring=scoring, shown_from=_shown_from(start, len(tokens)))
            self._add(make_prompt(model, sampling, shared, rid, tokens, handoff, images), count)
        self._style = OutputStyle(
            model.tokenizer,
            is_list=is_batch or choices > 1,
            is_incremental=body.stream and model.options.incremental_streaming_output,
            has_token_text=body.return_text_in_logprobs,
        )

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        if not self._style.is_list:
            return json_slices(GenerateOutput(outputs[0], self._style).full_response())
        return json_array([GenerateOutput(output, self._style).full_response()] for output in outputs)

    def event_writer(self, output: SampleOutput) -> EventWriter:
        return GenerateOutput(output, self._style).events

    def output_id(self, output: SampleOutput) -> str:
        return output_id(output)


def _tokenized(
    body: GenerateBody, model: ServedModel, inputs: list[Input], is_batch: bool, param: str
) -> list[Tokenized]:
    prompts = []
    for index, markers in enumerate(markers_by_prompt(body.image_data, len(inputs), is_batch)):
        prompt, name = inputs[index], f"{param}[{index}]" if is_batch else param
        if markers:
            prompts.append(insert_images(body.images, model, prompt, markers, name))
        else:
            prompts.append(Tokenized(prompt_tokens(model, prompt, name)))
    return prompts


def _sampling_inputs(
    body: GenerateBody, model: ServedModel, prompts: int
) -> list[tuple[SamplingInputs, SharedFields]]:
    """Validates `sampling_params`, and returns the result for each prompt."""
    budget = SearchBudget()

    def sampling(fields: SamplingParams, path: str) -> SamplingInputs:
        structure = parse_structured_output(model.tokenizer, fields, path=path)
        asked = fields.max_new_tokens
        return SamplingInputs(
            fields=fields,
            path=path,
            defaults=SamplingDefaults(),
            max_tokens=FieldValue(f"{path}max_new_tokens", None if asked is UNSET else asked),
            default_max_tokens=_DEFAULT_MAX_TOKENS if asked is UNSET else None,
            min_tokens=FieldValue(f"{path}min_new_tokens", fields.min_new_tokens),
            seed=FieldValue(f"{path}sampling_seed", fields.sampling_seed),
            budget=budget,
            grammar=structure.grammar(model.tokenizer),
            kept_tokens=structure.kept_tokens,
            stream_interval=fields.stream_interval,
        )

    if not isinstance(body.sampling_params, list):
        for_all = sampling(body.sampling_params or SamplingParams(), "sampling_params.")
        return [(for_all, shared_fields(model, for_all, prompts))] * prompts
    params: list[SamplingParams] = per_prompt(body.sampling_params, prompts, "sampling_params")
    limit_s, cpu_before_s = BASE_GRAMMAR_S + GRAMMAR_S_PER_PROMPT * prompts, sandbox_cpu_s()
    samplings = []
    for index, fields in enumerate(params):
        each = sampling(fields, f"sampling_params[{index}].")
        samplings.append((each, shared_fields(model, each, 1)))
        if index and sandbox_cpu_s() - cpu_before_s > limit_s:
            cause = f"compiling the grammars of {prompts} prompts takes over {limit_s:.0f} s of CPU time"
            raise ApiError(400, f"{cause}; send them in smaller batches", "sampling_params")
    return samplings


def _scorings(body: GenerateBody, model: ServedModel, prompts: int) -> list[Scoring | None]:
    """Returns the logprobs that each prompt asks for, or None for a prompt that asks for none."""
    param = "token_ids_logprob"
    given: list[Any] = body.token_ids_logprob or []
    kinds = set(map(type, given))
    if int in kinds and len(kinds) > 1:
        raise ApiError(400, f"`{param}` must be a list of token ids, or one such list for each prompt", param)
    lists = [
        each or [] for each in per_prompt([given] * prompts if kinds <= {int} else given, prompts, param)
    ]
    for token_ids in lists:
        if len(token_ids) > MAX_TOP_LOGPROBS:
            raise ApiError(
                400, f"`{param}` has {len(token_ids)} ids, and the limit is {MAX_TOP_LOGPROBS}", param
            )
        check_vocabulary(model, token_ids, param)
    wanted = per_prompt(body.return_logprob, prompts, "return_logprob")
    tops = per_prompt(body.top_logprobs_num, prompts, "top_logprobs_num")
    return [
        Scoring(top, tuple(token_ids)) if is_wanted else None
        for is_wanted, top, token_ids in zip(wanted, tops, lists, strict=True)
    ]


def _shown_from(start: int, prompt_size: int) -> int | None:
    """Returns the first prompt position whose logprobs are listed, or None if none are."""
    if start > prompt_size:
        message = f"`logprob_start_len` of {start} is beyond the prompt's {prompt_size} tokens"
        raise ApiError(400, message, "logprob_start_len")
    return start if 0 <= start < prompt_size else None
