"""Reads one sample's output as reasoning, text and tool calls, for the chat, Responses and Messages APIs."""

from typing import Literal

from ..text.output_processor import Finish, SampleOutput
from .parts import Part, Text, merge_parts


class AnswerReader:
    """Returns the parts in consecutive ranges of a sample's tokens.

    The output parses each token as it arrives, streamed or not, so a stream and a whole answer cannot differ.
    """

    def __init__(self, output: SampleOutput) -> None:
        self._pieces = output.pieces
        self._answer = output.answer
        self._num_read_tokens = 0

    @property
    def reasoning_tokens(self) -> int:
        """The number of reasoning tokens that have been read."""
        return min(self._answer.reasoning_tokens, self._num_read_tokens) if self._answer else 0

    @property
    def is_plain_text(self) -> bool:
        """Whether the answer can hold nothing but text, which then equals the output's `pieces`."""
        return self._answer is None

    def read(self, start: int, end: int, *, is_last: bool) -> list[Part]:
        """Returns the merged parts that the tokens from `start` to `end` complete."""
        if self._answer is None:
            return [Text(text)] if (text := "".join(self._pieces[start:end])) else []
        self._num_read_tokens = end
        if is_last:
            self._answer.finish(is_cut_off=True)  # only an aborted answer has not been finished yet
        parts = self._answer.parts_of(start, None if is_last else end)
        return merge_parts(parts) if len(parts) > 1 else parts

    def finish_reason(self, finish: Finish) -> Literal["stop", "length", "abort", "tool_calls"]:
        """Returns why the answer ended. Call it after the last `read`."""
        has_calls = self._answer and self._answer.has_calls
        return "tool_calls" if has_calls and finish.reason == "stop" else finish.reason
