"""The base class of the parsers that turn a model's streamed text into reasoning, text and tool calls.

`answer_parser.py` feeds one of them the text of each token. `reasoning.py` and `tool_calls.py` subclass it.
"""

from abc import ABC, abstractmethod

from ..conversation.parts import Part, merge_parts
from .text_reader import Parse, TextReader


class StreamParser(ABC):
    """Parses one answer. A subclass implements `_read_answer`, which appends its parts to `_output`."""

    def __init__(self) -> None:
        self.is_in_reasoning = False
        self._reader = TextReader()
        self._parser = self._read_answer()
        self._output: list[Part] = []
        self._is_cut_off = False
        self._num_tokens = 0
        self._num_tokens_at_close = 0

    @property
    def reasoning_tokens(self) -> int:
        """The number of tokens up to and including the one that closed the reasoning, or 0 without any."""
        return self._num_tokens if self.is_in_reasoning else self._num_tokens_at_close

    def add(self, piece: str) -> list[Part]:
        """Reads the text of one token, which may be empty, and returns the parts that it completes."""
        self._num_tokens += 1
        self._reader.feed(self._parser, piece)
        return self._pop_output()

    def finish(self, *, is_cut_off: bool = False) -> list[Part]:
        """Ends the answer, and returns whatever was still held back.

        `is_cut_off` means that a token limit or an abort ended the answer, and the model had more to say.
        """
        self._is_cut_off = is_cut_off
        self._reader.feed(self._parser, "", is_last=True)
        return self._pop_output()

    @abstractmethod
    def release_space(self) -> list[Part]:
        """Returns the white space at the end of the text, which is held back in case a call follows it."""

    @abstractmethod
    def _read_answer(self) -> Parse[None]:
        """Reads the whole answer from `_reader`."""

    def _close_reasoning(self) -> None:
        self.is_in_reasoning, self._num_tokens_at_close = False, self._num_tokens

    def _pop_output(self) -> list[Part]:
        output, self._output = self._output, []
        return merge_parts(output) if len(output) > 1 else output
