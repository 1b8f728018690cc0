"""Incremental detokenisation: turns an answer's tokens into text one token at a time.

`output_processor.py` has one detokenizer for each sample. The pieces that it returns always join to the text
that the tokenizer decodes from the whole sequence in one call, wherever the prompt ends. `hidden_tokens` are
the tokens that give no text, such as special tokens under `skip_special_tokens`.
"""

import codecs
import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from .tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what bytes that are not valid UTF-8 decode to
_MAX_INCOMPLETE_BYTES = 3


class Detokenizer(ABC):
    """The decoding state of one sequence. The work for a token does not depend on the sequence's length."""

    def __init__(self, tokenizer: Tokenizer, hidden_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden_tokens = hidden_tokens
        self._incomplete = b""  # the first bytes of a character
        # The characters that the last token completed, if a later token could still invalidate them. They are
        # returned later, by `add` or `flush`, but stop strings can be searched for in them at once.
        self.tentative = ""
        # The end of the prompt's text that `add` had not returned when the answer began. It can change until
        # the answer has text, since the answer may complete a character that the prompt began.
        self.prompt_tail = ""

    @staticmethod
    def create(tokenizer: Tokenizer, hidden_tokens: frozenset[int]) -> "Detokenizer":
        """Returns a detokenizer for a sequence's first token, of the kind that the tokenizer needs."""
        return (_ByteLevel if tokenizer.is_byte_level else _SentencePiece)(tokenizer, hidden_tokens)

    @staticmethod
    def after_prompt(
        tokenizer: Tokenizer, hidden_tokens: frozenset[int], prompt: Sequence[int]
    ) -> "Detokenizer":
        """Returns a detokenizer for the text that follows the prompt. Each sample uses a `copy` of it."""
        detokenizer = Detokenizer.create(tokenizer, hidden_tokens)
        context: list[int] = []  # the visible tokens at the prompt's end, last first
        for token in reversed(prompt):
            if token not in hidden_tokens and tokenizer.has_token(token):
                context.append(token)
                if detokenizer._is_enough_context(context):
                    break
        for token in reversed(context):
            detokenizer.add(token)
        detokenizer._end_prompt()
        return detokenizer

    def copy(self) -> Self:
        return copy.copy(self)

    @property
    def num_tentative_chars(self) -> int:
        """The number of characters that have been tentative and are still held back."""
        return 0

    @abstractmethod
    def add(self, token: int) -> str:
        """Returns the text that this token makes final."""

    @abstractmethod
    def flush(self) -> str:
        """Returns the text that is left when the sequence ends."""

    @abstractmethod
    def _is_enough_context(self, last_tokens: list[int]) -> bool:
        """Returns whether these tokens, given last first, are all of the prompt that affects later text."""

    @abstractmethod
    def _end_prompt(self) -> None:
        """Assigns the text that is held back to `prompt_tail`, so that the answer does not repeat it."""


class _ByteLevel(Detokenizer):
    """Decodes byte-level BPE (Llama 3, Qwen, DeepSeek), whose text is the tokens' bytes read as UTF-8."""

    _continues_prompt = False  # whether the prompt began the incomplete character

    def add(self, token: int) -> str:
        if token in self._hidden_tokens:
            return ""
        return self._decode(self._incomplete + self._tokenizer.token_bytes(token), is_final=False)

    def flush(self) -> str:
        return self._decode(self._incomplete, is_final=True)

    def _decode(self, data: bytes, *, is_final: bool) -> str:
        text, consumed = codecs.utf_8_decode(data, "replace", is_final)
        self._incomplete = data[consumed:]
        if self._continues_prompt and text:
            self._continues_prompt = False
            if text.startswith(self.prompt_tail):  # the prompt's last bytes have stayed invalid
                return text[len(self.prompt_tail) :]
            self.prompt_tail = ""
        return text

    def _is_enough_context(self, last_tokens: list[int]) -> bool:
        return len(last_tokens) == _MAX_INCOMPLETE_BYTES

    def _end_prompt(self) -> None:
        self.prompt_tail = self._incomplete.decode(errors="replace")
        self._continues_prompt = bool(self._incomplete)


class _SentencePiece(Detokenizer):
    """Decodes SentencePiece (Llama 2, Mistral, Gemma), and any other tokenizer that is not byte-level.

    These may drop the space at the start of a sequence, so each token is decoded along with the previous one.
    They spell rare characters with byte tokens such as `<0xF0>`. If a run of byte tokens is not valid UTF-8,
    the tokenizers library replaces every byte of it, so the characters of a run are tentative until it ends.
    """

    def __init__(self, tokenizer: Tokenizer, hidden_tokens: frozenset[int]) -> None:
        super().__init__(tokenizer, hidden_tokens)
        self._previous: list[int] = []  # the last visible token, if there is one
        self._is_run_invalid = False
        self._run_characters: list[str] = []
        self._run_bytes = 0  # the bytes of the run that are held back, apart from those in `prompt_tail`
        self._prompt_run_text = ""  # the whole characters of the run that the prompt holds
        self._prompt_run_bytes = 0  # the bytes of the run that the prompt holds

    def copy(self) -> Self:
        other = super().copy()
        other._run_characters = self._run_characters.copy()
        return other

    @property
    def num_tentative_chars(self) -> int:
        return len(self._run_characters)

    def add(self, token: int) -> str:
        self.tentative = ""
        if token in self._hidden_tokens or not self._tokenizer.has_token(token):
            return ""
        previous, self._previous = self._previous, [token]
        decode = self._tokenizer.decode
        byte = self._tokenizer.fallback_byte(token)
        if byte is None:
            return self.flush() + decode([*previous, token])[len(decode(previous)) :]
        if self._is_run_invalid:
            return _REPLACEMENT
        self._run_bytes += 1
        data = self._incomplete + byte
        try:
            character, _ = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            self._is_run_invalid = True
            return self._release_run(is_valid=False)
        self._incomplete = b"" if character else data
        if character:
            self.tentative = decode([token]) if character == " " and not previous else character
            self._run_characters += self.tentative
            if self._prompt_run_bytes:
                self.prompt_tail = self._prompt_run_text
        return ""

    def flush(self) -> str:
        self.tentative, self._is_run_invalid = "", False
        return self._release_run(is_valid=not self._incomplete)

    def _release_run(self, *, is_valid: bool) -> str:
        """Ends a run of byte tokens, and returns its characters or one replacement for each byte."""
        text = "".join(self._run_characters) if is_valid else _REPLACEMENT * self._run_bytes
        if self._prompt_run_bytes and not is_valid:
            self.prompt_tail = _REPLACEMENT * self._prompt_run_bytes
        self._incomplete, self._run_characters = b"", []
        self._run_bytes = self._prompt_run_bytes = 0
        return text

    def _is_enough_context(self, last_tokens: list[int]) -> bool:
        return self._tokenizer.fallback_byte(last_tokens[-1]) is None

    def _end_prompt(self) -> None:
        self._prompt_run_text, self._prompt_run_bytes = "".join(self._run_characters), self._run_bytes
        self.prompt_tail = _REPLACEMENT * self._run_bytes if self._incomplete else self._prompt_run_text
        self.tentative, self._run_characters, self._run_bytes = "", [], 0
