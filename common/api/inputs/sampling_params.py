"""Validates the sampling fields that all generation routes share, and builds each `Prompt` from them.

A route collects its fields in a `SamplingInputs`, calls `shared_fields` once, and then calls `make_prompt`
for each prompt.
"""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from ...config.api import SamplingDefaults
from ...protocol.engine import (
    MAX_LOGIT_BIASES,
    MAX_PROMPT_LOGPROBS,
    MAX_SAMPLES,
    Export,
    Import,
    Sampling,
    Scoring,
    Submit,
)
from ...protocol.images import PromptImage
from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..parsers.answer_parser import ParserSettings
from ..text.detokenizer import Detokenizer
from ..text.stop_checker import MAX_STOP_PATTERNS, NO_STOPS, SearchBudget, StopPatterns, Stops
from .prompt import Prompt, check_vocabulary
from .request import MAX_LOGPROB_VALUES

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 1024
_ANY_LENGTH = 2**31 - 1  # the largest `max_new_tokens` that a `Sampling` can hold

Natural = Annotated[int, Meta(ge=0)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]  # an empty one is left out
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class SamplingFields(Fields, kw_only=True):
    """The sampling fields that have the same name on every generation route."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    sampling_seed: int | None = None
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()
    stop_regex: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOP_PATTERNS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    json_schema: str | dict[str, Any] | bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    # Only transformers' fast tokenizers are loaded, and those ignore this field too.
    without_effect: ClassVar[frozenset[str]] = frozenset({"spaces_between_special_tokens"})
    holds_json: ClassVar[frozenset[str]] = frozenset({"json_schema", "structural_tag"})

    @property
    def needs_grammar_check(self) -> bool:
        grammars = self.json_schema, self.regex, self.ebnf, self.structural_tag
        return bool(self.stop_regex) or any(each is not None for each in grammars)


class FieldValue(NamedTuple):
    """A number, with the name of the request field that held it, for error messages."""

    param: str
    value: int | None
    shrinks_to_fit: bool = False  # a token limit that exceeds the context is lowered instead of refused


@dataclass(frozen=True, kw_only=True)
class SamplingInputs:
    """Everything besides the prompt that decides its sampling, with the routes' differences evened out."""

    fields: SamplingFields
    path: str = ""  # the JSON path to `fields`, for error messages
    defaults: SamplingDefaults
    max_tokens: FieldValue
    default_max_tokens: int | None  # None means the rest of the context
    min_tokens: FieldValue
    seed: FieldValue
    budget: SearchBudget
    grammar: str | None = None
    scoring: Scoring | None = None
    shown_from: int | None = None
    returns_prompt_ids: bool = False
    kept_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs to see in the text
    parsers: ParserSettings | None = None
    end_of_turn: tuple[str, ...] = ()  # markers that end the answer as the model's EOS tokens do
    stream_interval: int | None = None


class SharedFields(NamedTuple):
    """The parts that are built once for all prompts with the same sampling fields."""

    sampling: Sampling  # each prompt fills in its own limits, seed and scoring
    stops: Stops
    hidden_tokens: frozenset[int]
    id: str | None  # see `common/protocol/shared_sampling.py`


def shared_fields(model: ServedModel, inputs: SamplingInputs, prompts: int) -> SharedFields:
    """Validates the sampling fields, and builds what `prompts` prompts can share."""
    fields = inputs.fields
    stops = Stops(
        _as_tuple(fields.stop),
        StopPatterns.of(_as_tuple(fields.stop_regex), inputs.budget, f"{inputs.path}stop_regex"),
        keep=fields.no_stop_trim,
    )
    hidden = model.tokenizer.special_ids if fields.skip_special_tokens else frozenset()
    hidden = hidden - inputs.kept_tokens if inputs.kept_tokens else hidden
    may_be_large = inputs.grammar or fields.logit_bias or fields.stop_token_ids
    shared_id = secrets.token_hex(16) if may_be_large and prompts > 1 else None
    return SharedFields(_sampling(model, inputs), stops, hidden, shared_id)


def make_prompt(
    model: ServedModel,
    inputs: SamplingInputs,
    shared: SharedFields,
    rid: str,
    tokens: list[int],
    handoff: Export | Import | None,
    images: tuple[PromptImage, ...] = (),
) -> Prompt:
    """Builds one `Prompt`. Raises a 400 if its token limit or its logprobs do not fit."""
    scoring = _scoring(inputs, len(tokens))
    is_prefill_half = isinstance(handoff, Export)  # the decode worker then applies the stops and limits
    limit = _max_tokens(model, inputs, len(tokens), is_prefill_half)
    sampling = replace(
        shared.sampling,
        max_new_tokens=max(limit, 1),
        min_new_tokens=min(inputs.min_tokens.value or 0, limit),
        seed=_seed(inputs.seed),
        scoring=scoring,
    )
    end_of_turn = () if inputs.fields.ignore_eos else inputs.end_of_turn
    return Prompt(
        rid=rid,
        submit=Submit(secrets.token_hex(16), tokens, sampling, handoff, shared_id=shared.id, images=images),
        limit=min(limit, 1) if is_prefill_half else limit,
        stops=NO_STOPS if is_prefill_half else shared.stops,
        parsers=inputs.parsers,
        end_strings=[each for each in end_of_turn if each not in model.tokenizer.added_tokens],
        hidden_tokens=shared.hidden_tokens,
        detokenizer=Detokenizer.after_prompt(model.tokenizer, shared.hidden_tokens, tokens),
        stream_interval=inputs.stream_interval or model.options.stream_interval,
        shown_from=None if is_prefill_half else inputs.shown_from,
        returns_ids=inputs.returns_prompt_ids and not is_prefill_half,
    )


def _as_tuple(one_or_more: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, (one_or_more,) if isinstance(one_or_more, str) else one_or_more))


def _scoring(inputs: SamplingInputs, prompt_size: int) -> Scoring | None:
    """Returns which logprobs the engine must compute. The first prompt token that is shown gets none."""
    if inputs.scoring is None or inputs.shown_from is None or inputs.shown_from + 1 >= prompt_size:
        return inputs.scoring
    scored = prompt_size - inputs.shown_from - 1
    if scored * inputs.scoring.values > MAX_PROMPT_LOGPROBS:
        raise ApiError(
            400,
            f"{inputs.scoring.values} logprobs for each of {scored} prompt tokens exceed the limit of "
            f"{MAX_PROMPT_LOGPROBS} for a prompt",
        )
    return replace(inputs.scoring, prompt_from=inputs.shown_from + 1)


def _max_tokens(model: ServedModel, inputs: SamplingInputs, prompt_size: int, is_prefill_half: bool) -> int:
    """Returns the output token limit.

    A prefill worker does not check it, since only decode's context counts.
    """
    available = _ANY_LENGTH if is_prefill_half else model.context_length - prompt_size
    (param, asked, shrinks_to_fit), min_tokens = inputs.max_tokens, inputs.min_tokens.value or 0
    if asked is None:
        limit = min(inputs.default_max_tokens or available, available)
        if inputs.scoring:  # the default also shrinks to fit the limit on logprobs
            num_values = MAX_LOGPROB_VALUES // inputs.fields.n - inputs.returns_prompt_ids * prompt_size
            num_shown = 0 if inputs.shown_from is None else prompt_size - inputs.shown_from
            limit = min(limit, max(num_values // inputs.scoring.values - num_shown, 1))
    elif asked > available and not (is_prefill_half or shrinks_to_fit or model.options.allow_auto_truncate):
        raise ApiError(
            400,
            f"the prompt's {prompt_size} tokens and `{param}` of {asked} exceed the context length of "
            f"{model.context_length} tokens; ask for at most {available}",
            param,
        )
    else:
        limit = min(asked, available)
    if min_tokens > (max_tokens := limit if asked is None else asked):
        name = inputs.min_tokens.param
        raise ApiError(400, f"`{name}` of {min_tokens} is more than the token limit of {max_tokens}", name)
    return limit


def _sampling(model: ServedModel, inputs: SamplingInputs) -> Sampling:
    fields, defaults = inputs.fields, inputs.defaults
    check_vocabulary(model, fields.stop_token_ids, f"{inputs.path}stop_token_ids")
    stop_token_ids = frozenset(fields.stop_token_ids)
    turn_ends = model.token_ids_of(inputs.end_of_turn)
    top_k = defaults.top_k if fields.top_k is None else fields.top_k
    if fields.top_p == 0:  # top-p always keeps the likeliest token, and the engine takes no `top_p` of 0
        top_k = 1
    return Sampling(
        max_new_tokens=1,
        temperature=defaults.temperature if fields.temperature is None else fields.temperature,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=fields.top_p or defaults.top_p,
        min_p=defaults.min_p if fields.min_p is None else fields.min_p,
        stop_token_ids=stop_token_ids
        if fields.ignore_eos
        else stop_token_ids | model.eos_token_ids | turn_ends,
        samples=fields.n,
        presence_penalty=fields.presence_penalty,
        frequency_penalty=fields.frequency_penalty,
        repetition_penalty=fields.repetition_penalty or defaults.repetition_penalty,
        logit_bias=_biases(model, fields.logit_bias, f"{inputs.path}logit_bias") if fields.logit_bias else (),
        grammar=inputs.grammar,
    )


def _seed(seed: FieldValue) -> int:
    if seed.value is None:
        return secrets.randbits(63)
    if not -(2**63) <= seed.value < 2**64:
        raise ApiError(400, f"`{seed.param}` must fit in 64 bits", seed.param)
    return seed.value % 2**63


def _biases(model: ServedModel, given: dict[str, float], param: str) -> tuple[tuple[int, float], ...]:
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise ApiError(400, f"`{param}` has the key {key[:40]!r}, which is not a token id", param)
    biases = {int(key): bias for key, bias in given.items()}
    check_vocabulary(model, list(biases), param)
    return tuple(biases.items())
