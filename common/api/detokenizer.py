"""Tokens to text, one at a time, without ever splitting a character."""

from .tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to, and invalid ones too
_MAX_UNFINISHED_BYTES = 3
_PATIENCE_TOKENS = 8


class Detokenizer:
    """Decodes a short window: the tokens of the last piece, for context, and those not yet shown.

    The context matters because some tokenizers drop the space at the start of whatever they decode.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int], hidden_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden_tokens = hidden_tokens
        self._restart([token for token in context if token not in hidden_tokens], [])
        if self._context_text.endswith(_INCOMPLETE):
            self._restart([], [])

    def add(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._hidden_tokens:
            return ""
        if not self._pending and (fixed := self._tokenizer.fixed_text(token)) is not None:
            return fixed
        if not self._tokenizer.knows(token):
            return ""
        self._pending.append(token)
        text = self._tokenizer.decode(self._context + self._pending)
        if text.endswith(_INCOMPLETE):
            return self._release_invalid(text) if len(self._pending) >= _PATIENCE_TOKENS else ""
        piece = text[len(self._context_text) :]
        self._restart(self._pending, [])
        return piece

    def flush(self) -> str:
        """What is left at the end of an answer."""
        return self._tokenizer.decode(self._context + self._pending)[len(self._context_text) :]

    def _release_invalid(self, text: str) -> str:
        """A long run of invalid bytes must neither stall the stream nor be decoded again for each token."""
        old, recent = self._pending[:-_MAX_UNFINISHED_BYTES], self._pending[-_MAX_UNFINISHED_BYTES:]
        settled = self._tokenizer.decode(self._context + old)
        if settled + self._tokenizer.decode(recent) != text:  # the cut would fall inside a character
            return ""
        piece = settled[len(self._context_text) :]
        self._restart([], recent)
        return piece

    def _restart(self, context: list[int], pending: list[int]) -> None:
        self._context = context
        self._context_text = self._tokenizer.decode(context)
        self._pending = pending
