"""Reads one sample's output as reasoning, text and tool calls, for the chat, Responses and Messages APIs."""

from typing import Literal, NamedTuple

from ..parsers.reasoning import ReasoningSection, ReasoningSplitter
from ..text.output_processor import Finish, SampleOutput
from ..tool_formats.base import ToolFormat
from .messages import Tool
from .parts import Part, Reasoning, Text, merge_parts


class ParserSettings(NamedTuple):
    """How the outputs of one request are split into reasoning, text and tool calls."""

    reasoning: ReasoningSection | None
    separates_reasoning: bool
    tool_format: ToolFormat | None
    tools: list[Tool]


class AnswerReader:
    """Turns consecutive ranges of a sample's tokens into parts.

    A whole answer goes through the same incremental parsers as a stream, so the two cannot differ.
    """

    def __init__(self, output: SampleOutput, settings: ParserSettings) -> None:
        self._output = output
        self._separates_reasoning = settings.separates_reasoning
        self._reasoning_parser = ReasoningSplitter(settings.reasoning) if settings.reasoning else None
        self._tool_parser = settings.tool_format and settings.tool_format.parser(settings.tools)

    @property
    def reasoning_tokens(self) -> int:
        """The number of reasoning tokens that have been read."""
        return self._reasoning_parser.reasoning_tokens if self._reasoning_parser else 0

    @property
    def is_plain_text(self) -> bool:
        """Whether the answer can hold nothing but text, which then equals the output's `pieces`."""
        return not (self._reasoning_parser or self._tool_parser)

    def read(self, start: int, end: int, *, is_last: bool) -> list[Part]:
        """Returns the merged parts that the tokens from `start` to `end` complete."""
        pieces = self._output.pieces[start:end]
        reasoning, content = "", "".join(pieces)
        if parser := self._reasoning_parser:
            splits = [*map(parser.add, pieces), parser.finish() if is_last else ("", "")]
            if self._separates_reasoning:
                reasoning, content = map("".join, zip(*splits, strict=True))
        parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
        if not self._tool_parser:
            return [*parts, Text(content)] if content else parts
        parts += self._tool_parser.add(content) + (self._tool_parser.finish() if is_last else [])
        return merge_parts(parts)

    def finish_reason(self, finish: Finish) -> Literal["stop", "length", "abort", "tool_calls"]:
        """Returns why the answer ended. Call it after the last `read`."""
        has_calls = self._tool_parser and self._tool_parser.num_calls
        return "tool_calls" if has_calls and finish.reason == "stop" else finish.reason
