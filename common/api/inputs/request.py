"""A request, checked and tokenised: the prompts to submit, and how to write their answers.

Which LoRA adapter a request names, in SGLang's spellings or vLLM's.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ...page_hashes import chain_seed
from ...protocol.engine import Role
from ..backend import ServedModel
from ..errors import ApiError
from ..http.json_encoding import Slices
from ..text.output_processor import Finish, SampleOutput
from .prompt import Prompt

LoraPath = str | list[str | None] | None  # one for all prompts, or one for each

PLACEHOLDER_MODEL_NAMES = ("", "default", "unknown")  # SGLang and its router put these in place of no name
_MAX_NAMES_SHOWN = 32


def adapters_named(model: ServedModel, asked: str | None, lora_path: LoraPath) -> LoraPath:
    """`asked` is the body's `model`. Every name in the result is one of the model's adapters."""
    given = (lora_path or None) if not isinstance(lora_path, list) else [each or None for each in lora_path]
    names = set(given) if isinstance(given, list) else {given}
    for name in names:
        if name is not None and name not in model.adapters:
            raise _unknown(400, "adapter", name, model, "lora_path")
    in_model = adapter_in(model, asked or "", is_strict=not any(names))
    if in_model and given and names != {in_model}:
        raise ApiError(400, "`model` and `lora_path` name different adapters; give one", "lora_path")
    return given or in_model


def adapter_in(model: ServedModel, asked: str, is_strict: bool = True) -> str | None:
    """Any name will do for a model without adapters. With them, a misspelt one must not get the base."""
    if asked in model.adapters:
        return asked
    if asked == model.name or asked in model.aliases or asked in PLACEHOLDER_MODEL_NAMES:
        return None
    is_of_the_base = asked.startswith(f"{model.name}:")
    name = asked[len(model.name) + 1 :] if is_of_the_base else asked.partition(":")[2]
    if name in model.adapters:
        return name
    if name and (is_of_the_base or model.adapters):
        raise _unknown(404, "adapter", name, model, "model")
    if model.adapters and is_strict and not is_of_the_base:
        raise _unknown(404, "model or adapter", asked, model, "model")
    return None


def _unknown(status: int, kind: str, name: str, model: ServedModel, param: str) -> ApiError:
    shown = [*map(repr, model.adapters)]
    shown[_MAX_NAMES_SHOWN:] = ["and more (see GET /v1/models)"] if shown[_MAX_NAMES_SHOWN:] else []
    known = f"the adapters {', '.join(shown)}" if shown else "no adapters (see --lora-paths)"
    return ApiError(status, f"there is no {kind} {name[:200]!r}; the model {model.name!r} has {known}", param)


MAX_CHOICES = 4096
MAX_LOGPROB_VALUES = 2**23
MAX_TOTAL_GRAMMAR_CHARS = 2**25

# Gives the event for an answer's tokens from `start` up to `end`. The ranges follow one another.
# A large event is given as slices, which do their work only when they are read.
EventWriter = Callable[[int, int, Finish | None], bytes | Slices]


class ApiRequest(ABC):
    """Building one may take long, and may happen on any thread."""

    def __init__(self, body: Any, model: ServedModel, role: Role | None) -> None:
        self.model = model
        self.id = secrets.token_hex(16)  # what the client knows it by
        self.stream = False
        self.prompts: list[Prompt] = []
        self._priority: int = body.priority
        self._salt: str | None = body.cache_salt
        self._adapter_names = asked = adapters_named(model, body.model, body.lora_path)
        self.adapters = set(filter(None, asked if isinstance(asked, list) else [asked]))  # their names
        self.model_name = asked if isinstance(asked, str) else model.name  # in its reply
        self._choices = self._logprob_values = self._grammar_chars = 0

    @abstractmethod
    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        """The body of a reply that is not streamed. The call may raise `ApiError`, but the slices do not."""

    def event_writer(self, output: SampleOutput) -> EventWriter:
        raise NotImplementedError("this route does not stream")

    def output_id(self, output: SampleOutput) -> str:
        """The `id` that the client sees beside that answer."""
        return self.id

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes:
        """The events that follow those of the last answer."""
        return b""

    def _adapter_of_next(self, prompts: int) -> str | None:
        """Its digest."""
        if isinstance(names := self._adapter_names, list) and len(names) != prompts:
            raise ApiError(400, f"`lora_path` has {len(names)} entries for {prompts} prompts", "lora_path")
        name = names[len(self.prompts)] if isinstance(names, list) else names
        return name and self.model.adapters[name]

    def _add(self, prompt: Prompt, prompts: int) -> None:
        """The next of that many. Keeps what one request can make the server hold within limits."""
        self._choices += prompt.samples
        self._logprob_values += prompt.logprob_values
        if not (prompt.submit.shared_id and self.prompts):  # a grammar that all prompts share counts once
            self._grammar_chars += len(prompt.submit.sampling.grammar or "")
        for size, limit, what in (
            (self._choices, MAX_CHOICES, "answers (prompts times `n`)"),
            (self._logprob_values, MAX_LOGPROB_VALUES, "logprobs and echoed tokens"),
            (self._grammar_chars, MAX_TOTAL_GRAMMAR_CHARS, "characters of grammar over its prompts"),
        ):
            if size > limit:
                raise ApiError(400, f"the request asks for {size} or more {what}, and the limit is {limit}")
        if (adapter := self._adapter_of_next(prompts)) or self._priority or self._salt:
            seed = chain_seed(adapter=adapter, cache_salt=self._salt)
            submit = structs.replace(prompt.submit, priority=self._priority, hash_seed=seed, adapter=adapter)
            prompt = replace(prompt, submit=submit)
        self.prompts.append(prompt)
