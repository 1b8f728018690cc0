"""A request, checked and tokenised: the prompts to submit, and how to write their answers."""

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
from ..http.json_slices import Slices
from ..text.answer import Answer, Finish
from .adapters import adapters_named
from .prompt import Prompt

MAX_CHOICES = 4096
MAX_LOGPROB_VALUES = 2**23
MAX_GRAMMAR_CHARS_IN_ALL = 2**25

# Gives the event for an answer's tokens from `start` up to `end`. The ranges follow one another.
# A large event is given as slices, which do their work only when they are read.
Writer = Callable[[int, int, Finish | None], bytes | Slices]


class Job(ABC):
    """Building one may take long, and may happen on any thread."""

    def __init__(self, body: Any, model: ServedModel, role: Role | None) -> None:
        self.model = model
        self.id = secrets.token_hex(16)  # what the client knows it by
        self.stream = False
        self.prompts: list[Prompt] = []
        self._priority: int = body.priority
        self._salt: str | None = body.cache_salt
        self._asked = asked = adapters_named(model, body.model, body.lora_path)
        self.adapters = set(filter(None, asked if isinstance(asked, list) else [asked]))  # their names
        self.model_name = asked if isinstance(asked, str) else model.name  # in its reply
        self._choices = self._logprob_values = self._grammar_chars = 0

    @abstractmethod
    def whole(self, answers: Sequence[Answer]) -> Slices:
        """The body of a reply that is not streamed. The call may raise `ApiError`, but the slices do not."""

    def writer(self, answer: Answer) -> Writer:
        raise NotImplementedError("this route does not stream")

    def id_of(self, answer: Answer) -> str:
        """The `id` that the client sees beside that answer."""
        return self.id

    def closing(self, answers: Sequence[Answer]) -> bytes:
        """The events that follow those of the last answer."""
        return b""

    def _adapter_of_next(self, prompts: int) -> str | None:
        """Its digest."""
        if isinstance(names := self._asked, list) and len(names) != prompts:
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
            (self._grammar_chars, MAX_GRAMMAR_CHARS_IN_ALL, "characters of grammar over its prompts"),
        ):
            if size > limit:
                raise ApiError(400, f"the request asks for {size} or more {what}, and the limit is {limit}")
        if (adapter := self._adapter_of_next(prompts)) or self._priority or self._salt:
            seed = chain_seed(adapter=adapter, cache_salt=self._salt)
            submit = structs.replace(prompt.submit, priority=self._priority, hash_seed=seed, adapter=adapter)
            prompt = replace(prompt, submit=submit)
        self.prompts.append(prompt)
