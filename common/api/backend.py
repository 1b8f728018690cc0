"""What the API needs from whatever makes the tokens: a worker's engine, or a router's cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from ..errors import SetupError
from ..messages import Sampling, TokenEvent, WorkerInfo
from .tokenizer import Tokenizer

Listener = Callable[[TokenEvent], None]


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]

    @classmethod
    def of(cls, info: WorkerInfo, tokenizer: Tokenizer) -> Self:
        if tokenizer.vocab_size > info.vocab_size:
            raise SetupError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, but the model {info.model_path!r} knows "
                f"only {info.vocab_size}; give the model's own with --tokenizer-path"
            )
        eos_token_ids = frozenset(info.eos_token_ids)
        return cls(info.served_model_name, tokenizer, info.vocab_size, info.context_length, eos_token_ids)


class Backend(Protocol):
    """No method blocks, and all are called on the event loop."""

    def model(self) -> ServedModel:
        """What can be served now. Raises a 503 `ApiError` that says what is missing, if nothing can."""

    def submit(self, request_id: str, prompt: list[int], sampling: Sampling, listener: Listener) -> None:
        """Raises as `model` does, or else calls the listener with each event, up to a finish or a failure."""

    def cancel(self, request_id: str) -> None:
        """No event follows. Harmless once the request has ended, and a listener may call it."""
