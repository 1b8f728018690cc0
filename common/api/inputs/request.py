"""Defines `ApiRequest`, the base class of a validated and tokenised request, and resolves its LoRA adapter.

Each route has a subclass, which builds the prompts from the body and formats the response. A request may name
an adapter as SGLang does (`lora_path`, or `MODEL:ADAPTER` in `model`) or as vLLM does (its name in `model`).
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ...page_hashes import chain_seed
from ...protocol.engine import Role
from ..backend import ServedModel
from ..errors import ApiError
from ..http.json_encoding import DONE, Slices, event
from ..text.output_processor import Finish, SampleOutput
from .prompt import Prompt

LoraPath = str | list[str | None] | None  # one adapter for all prompts, or one for each

PLACEHOLDER_MODEL_NAMES = ("", "default", "unknown")  # SGLang and its router send these if no model is named
_MAX_NAMES_SHOWN = 32


def adapters_named(model: ServedModel, asked: str | None, lora_path: LoraPath) -> LoraPath:
    """Returns the adapter names that the fields `model` (here `asked`) and `lora_path` select.

    Raises an `ApiError` if the model lacks one of them, or if the two fields disagree.
    """
    given = (lora_path or None) if not isinstance(lora_path, list) else [each or None for each in lora_path]
    names = set(given) if isinstance(given, list) else {given}
    for name in names:
        if name is not None and name not in model.adapters:
            raise _unknown_name_error(400, "adapter", name, model, "lora_path")
    in_model = adapter_in(model, asked or "", is_strict=not any(names))
    if in_model and given and names != {in_model}:
        raise ApiError(400, "`model` and `lora_path` name different adapters; give one", "lora_path")
    return given or in_model


def adapter_in(model: ServedModel, asked: str, is_strict: bool = True) -> str | None:
    """Returns the adapter that the `model` field names, or None for the base model.

    A model without adapters accepts any name. A model with adapters raises a 404 for an unknown name, so that
    a misspelt adapter does not silently get the base model.
    """
    if asked in model.adapters:
        return asked
    if asked == model.name or asked in model.aliases or asked in PLACEHOLDER_MODEL_NAMES:
        return None
    has_model_prefix = asked.startswith(f"{model.name}:")
    name = asked[len(model.name) + 1 :] if has_model_prefix else asked.partition(":")[2]
    if name in model.adapters:
        return name
    if name and (has_model_prefix or model.adapters):
        raise _unknown_name_error(404, "adapter", name, model, "model")
    if model.adapters and is_strict and not has_model_prefix:
        raise _unknown_name_error(404, "model or adapter", asked, model, "model")
    return None


def quoted_names(names: Iterable[str]) -> str:
    """Lists the first few names of models or adapters, for an error message."""
    shown = list(map(repr, names))
    shown[_MAX_NAMES_SHOWN:] = ["and more (see GET /v1/models)"] if shown[_MAX_NAMES_SHOWN:] else []
    return ", ".join(shown)


def _unknown_name_error(status: int, kind: str, name: str, model: ServedModel, param: str) -> ApiError:
    known = (
        f"the adapters {quoted_names(model.adapters)}" if model.adapters else "no adapters (see --lora-paths)"
    )
    return ApiError(status, f"there is no {kind} {name[:200]!r}; the model {model.name!r} has {known}", param)


MAX_CHOICES = 4096
MAX_LOGPROB_VALUES = 2**23
MAX_TOTAL_GRAMMAR_CHARS = 2**25

# An `EventWriter` encodes the SSE event for one output's tokens from `start` to `end`. It is called with
# consecutive ranges. It returns a large event as slices, which are encoded only when they are read.
EventWriter = Callable[[int, int, Finish | None], bytes | Slices]


class ApiRequest(ABC):
    """A validated request: the prompts to submit, and the format of the response.

    The constructor tokenises, so it may be slow, and may run on any thread.

    Its subclasses are `GenerationRequest`, `EmbeddingRequest` and `GenerateRequest`.
    """

    def __init__(self, body: Any, model: ServedModel, role: Role | None) -> None:
        self.model = model
        self.id = secrets.token_hex(16)  # the id that the client sees
        self.stream = False
        self.prompts: list[Prompt] = []
        self._priority: int = body.priority
        self._salt: str | None = body.cache_salt
        self._adapter_names = asked = adapters_named(model, body.model, body.lora_path)
        self.adapters = set(filter(None, asked if isinstance(asked, list) else [asked]))  # by name
        self.model_name = asked if isinstance(asked, str) else model.name  # is shown in the response
        self._choices = self._logprob_values = self._grammar_chars = 0

    @abstractmethod
    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        """Returns the body of a response that is not streamed.

        This call may raise an `ApiError`. Reading the slices must not, since the status has been sent by
        then.
        """

    def event_writer(self, output: SampleOutput) -> EventWriter:
        """Returns the function that encodes one output's SSE events."""
        raise NotImplementedError("this route does not stream")

    def output_id(self, output: SampleOutput) -> str:
        """Returns the `id` that the client sees for this output."""
        return self.id

    async def before_end(self, outputs: Sequence[SampleOutput]) -> None:  # noqa: B027 (most need nothing)
        """Runs after the last token, before the client can see the end. An `ApiError` fails the request."""

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes | Slices:
        """Returns the SSE events that end a stream, after the last output's events."""
        return DONE

    def failure_events(self, error: ApiError) -> bytes:
        """Returns the SSE events that end a stream which has failed after its first event."""
        return event(error.body()) + DONE

    def _next_adapter_digest(self, prompts: int) -> str | None:
        """Returns the digest of the adapter for the next prompt to be added, if it has one."""
        if isinstance(names := self._adapter_names, list) and len(names) != prompts:
            raise ApiError(400, f"`lora_path` has {len(names)} entries for {prompts} prompts", "lora_path")
        name = names[len(self.prompts)] if isinstance(names, list) else names
        return name and self.model.adapters[name]

    def _add(self, prompt: Prompt, prompts: int) -> None:
        """Adds the next of the request's `prompts` prompts.

        Raises a 400 if the request's total cost is too high.
        """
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
        if (adapter := self._next_adapter_digest(prompts)) or self._priority or self._salt:
            seed = chain_seed(adapter=adapter, cache_salt=self._salt)
            submit = structs.replace(prompt.submit, priority=self._priority, hash_seed=seed, adapter=adapter)
            prompt = replace(prompt, submit=submit)
        self.prompts.append(prompt)
