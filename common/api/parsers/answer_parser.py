"""Parses one sample's text into reasoning, text and tool calls as its tokens arrive, and applies its stops.

`SampleOutput` in `text/output_processor.py` feeds an `AnswerParser`, and `conversation/answer.py` reads the
result. Parsing cannot wait for the response, because a stop string ends generation only if it is in the text
that is meant for the user.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..conversation.messages import Tool
from ..conversation.parts import CallStart, Part, Reasoning, Text
from ..reasoning_formats.base import ReasoningSection
from ..text.stop_checker import StopChecker, Stops
from ..tool_formats.base import ToolFormat
from .stream_parser import StreamParser


class ParserSettings(NamedTuple):
    """How the outputs of one request are parsed. It has a reasoning section, a tool format or both."""

    reasoning: ReasoningSection | None
    separates_reasoning: bool = True  # otherwise the reasoning and its markers are returned as text
    tool_format: ToolFormat | None = None
    tools: Sequence[Tool] = ()  # those that the model may call
    first_call_position: int = 0  # see `ToolFormat.next_call_position`

    def new_parser(self) -> StreamParser:
        new_tool_parser = None
        if self.tool_format:
            new_tool_parser = functools.partial(self.tool_format.parser, self.tools, self.first_call_position)
        if section := self.reasoning:
            return section.format.parser(section.state, not self.separates_reasoning, new_tool_parser)
        assert new_tool_parser, "plain text needs no parser"
        return new_tool_parser()


class AnswerParser:
    """The parts of one answer so far. They only grow, so a slow SSE stream can read them later.

    Stop strings and stop patterns see only the answer's text: never its reasoning, the markers of its format
    or the arguments of a call.
    """

    def __init__(self, settings: ParserSettings, stops: Stops) -> None:
        self.has_calls = False
        self.stop: str | None = None  # the stop string or stop pattern that has ended the answer
        self._parser = settings.new_parser()
        self._separates_reasoning = settings.separates_reasoning
        self._stop_checker = StopChecker(stops) if stops.strings or stops.patterns else None
        self._parts: list[Part] = []
        self._num_parts_after = array("i", [0])  # the length of `_parts` after each number of tokens
        self._has_ended = False

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def add(self, piece: str, skipped: str = "") -> None:
        """Reads one token's text. `skipped` is the text of a special token that the client does not see."""
        self._append(self._parser.add(piece))
        if skipped and self._stop_checker and not self._parser.is_in_reasoning:
            self._append(self._parser.release_space())
            if self.stop is None:
                self._append_text(self._stop_checker, "", skipped)
        self._num_parts_after.append(len(self._parts))

    def finish(self, *, is_cut_off: bool) -> None:
        """Ends the answer and adds what was held back, unless the answer has already ended."""
        if not self._has_ended:
            self._has_ended = True
            self._append(self._parser.finish(is_cut_off=is_cut_off))
            self._end_text()

    def parts_of(self, start: int, end: int | None) -> list[Part]:
        """Returns the parts that the tokens from `start` to `end` completed. None means the answer's end."""
        return self._parts[self._num_parts_after[start] : None if end is None else self._num_parts_after[end]]

    def _append(self, parts: list[Part]) -> None:
        for part in parts:
            if self._stop_checker:
                if self.stop is not None:
                    return
                if isinstance(part, Text):
                    self._append_text(self._stop_checker, part.text)
                    continue
                self._end_text()
            if isinstance(part, CallStart):
                self.has_calls = True
            elif not self._separates_reasoning and isinstance(part, Reasoning):
                part = Text(part.text)
            self._parts.append(part)

    def _append_text(self, checker: StopChecker, text: str, skipped: str = "") -> None:
        text, self.stop = checker.add(text, skipped=skipped)
        if text:
            self._parts.append(Text(text))

    def _end_text(self) -> None:
        """Adds the text that was held back as the start of a stop, since no match can span another part."""
        if self._stop_checker and self.stop is None and (held := self._stop_checker.restart()):
            self._parts.append(Text(held))
