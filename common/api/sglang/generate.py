"""SGLang's `/generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import UNSET, Meta, UnsetType

from ...config.api import SamplingDefaults
from ...protocol.engine import MAX_TOP_LOGPROBS, Priority, Role, Scoring
from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_slices import Slices, json_array, json_slices
from ..inputs.adapters import LoraPath
from ..inputs.bootstrap_fields import Hosts, Ports, Rooms, handoffs
from ..inputs.prompt import CacheSalt, Rid, as_batch, batch_tokens, check_vocabulary
from ..inputs.request import Job, Writer
from ..inputs.sampling_params import (
    Named,
    Natural,
    Recipe,
    SamplingFields,
    SharedFields,
    make_prompt,
    shared_fields,
)
from ..structured_output.fields import structure_of
from ..structured_output.sandbox import trial_cpu_s
from ..text.answer import Answer
from ..text.stop_checker import SearchBudget
from .generate_output import Output, OutputStyle, output_id

# Each prompt may bring its own grammar, and other large requests wait while those are compiled.
BASE_GRAMMAR_S = 10.0
GRAMMAR_S_PER_PROMPT = 0.05
_DEFAULT_MAX_TOKENS = 128

_Start = Annotated[int, Meta(ge=-1)]
_Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

T = TypeVar("T")


class SamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: Natural | UnsetType | None = UNSET
    min_new_tokens: Natural = 0
    stream_interval: Annotated[int, Meta(ge=1)] | None = None

    keeps_null: ClassVar[frozenset[str]] = frozenset({"max_new_tokens"})  # as in SGLang, for no limit


class GenerateBody(Fields, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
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
        {"log_metrics", "no_logs", "custom_labels", "conversation_id"}
    )
    only_as: ClassVar[Mapping[str, object]] = {
        "background": False,
        "return_bytes": False,
        "return_entropy": False,
        "return_hidden_states": False,
        "return_routed_experts": False,
    }

    @property
    def is_slow(self) -> bool:
        params = self.sampling_params or []
        return any(each.is_slow for each in params) if isinstance(params, list) else params.is_slow


class GenerateJob(Job):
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
        recipes = _recipes(body, model, count)
        choices = sum(recipe.fields.n for recipe, _ in recipes)
        for tokens, (recipe, shared), scoring, start, rid, side in zip(
            batch_tokens(model, inputs, is_batch, param),
            recipes,
            _scorings(body, model, count),
            _for_each(body.logprob_start_len, count, "logprob_start_len"),
            _for_each(rids, count, "rid"),
            handoffs(body, role, model.options.default_bootstrap_port, count, choices),
            strict=True,
        ):
            if scoring:
                recipe = replace(recipe, scoring=scoring, shown_from=_shown_from(start, len(tokens)))
            self._add(make_prompt(model, recipe, shared, rid, tokens, side), count)
        self._style = OutputStyle(
            model.tokenizer,
            is_list=is_batch or choices > 1,
            is_incremental=body.stream and model.options.incremental_streaming_output,
            has_token_text=body.return_text_in_logprobs,
        )

    def whole(self, answers: Sequence[Answer]) -> Slices:
        if not self._style.is_list:
            return json_slices(Output(answers[0], self._style).whole())
        return json_array([Output(answer, self._style).whole()] for answer in answers)

    def writer(self, answer: Answer) -> Writer:
        return Output(answer, self._style).events

    def id_of(self, answer: Answer) -> str:
        return output_id(answer)


def _for_each(given: T | list[T], prompts: int, param: str) -> list[T]:
    if not isinstance(given, list):
        return [given] * prompts
    if len(given) != prompts:
        raise ApiError(400, f"`{param}` has {len(given)} entries for {prompts} prompts", param)
    return given


def _recipes(body: GenerateBody, model: ServedModel, prompts: int) -> list[tuple[Recipe, SharedFields]]:
    budget = SearchBudget()

    def recipe(fields: SamplingParams, path: str) -> Recipe:
        structure = structure_of(model.tokenizer, fields, path=path)
        asked = fields.max_new_tokens
        return Recipe(
            fields=fields,
            path=path,
            defaults=SamplingDefaults(),
            max_tokens=Named(f"{path}max_new_tokens", None if asked is UNSET else asked),
            default_max_tokens=_DEFAULT_MAX_TOKENS if asked is UNSET else None,
            min_tokens=Named(f"{path}min_new_tokens", fields.min_new_tokens),
            seed=Named(f"{path}sampling_seed", fields.sampling_seed),
            budget=budget,
            grammar=structure.grammar(model.tokenizer),
            kept_tokens=structure.kept_tokens,
            stream_interval=fields.stream_interval,
        )

    if not isinstance(body.sampling_params, list):
        for_all = recipe(body.sampling_params or SamplingParams(), "sampling_params.")
        return [(for_all, shared_fields(model, for_all, prompts))] * prompts
    params: list[SamplingParams] = _for_each(body.sampling_params, prompts, "sampling_params")
    limit_s, cpu_before_s = BASE_GRAMMAR_S + GRAMMAR_S_PER_PROMPT * prompts, trial_cpu_s()
    recipes = []
    for index, fields in enumerate(params):
        each = recipe(fields, f"sampling_params[{index}].")
        recipes.append((each, shared_fields(model, each, 1)))
        if index and trial_cpu_s() - cpu_before_s > limit_s:
            cause = f"compiling the grammars of {prompts} prompts takes over {limit_s:.0f} s of CPU time"
            raise ApiError(400, f"{cause}; send them in smaller batches", "sampling_params")
    return recipes


def _scorings(body: GenerateBody, model: ServedModel, prompts: int) -> list[Scoring | None]:
    param = "token_ids_logprob"
    given: list[Any] = body.token_ids_logprob or []
    kinds = set(map(type, given))
    if int in kinds and len(kinds) > 1:
        raise ApiError(400, f"`{param}` must be a list of token ids, or one such list for each prompt", param)
    lists = [each or [] for each in _for_each([given] * prompts if kinds <= {int} else given, prompts, param)]
    for token_ids in lists:
        if len(token_ids) > MAX_TOP_LOGPROBS:
            raise ApiError(
                400, f"`{param}` has {len(token_ids)} ids, and the limit is {MAX_TOP_LOGPROBS}", param
            )
        check_vocabulary(model, token_ids, param)
    wanted = _for_each(body.return_logprob, prompts, "return_logprob")
    tops = _for_each(body.top_logprobs_num, prompts, "top_logprobs_num")
    return [
        Scoring(top, tuple(token_ids)) if is_wanted else None
        for is_wanted, top, token_ids in zip(wanted, tops, lists, strict=True)
    ]


def _shown_from(start: int, prompt_size: int) -> int | None:
    if start > prompt_size:
        message = f"`logprob_start_len` of {start} is beyond the prompt's {prompt_size} tokens"
        raise ApiError(400, message, "logprob_start_len")
    return start if 0 <= start < prompt_size else None
