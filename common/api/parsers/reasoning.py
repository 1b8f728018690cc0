"""The parser of an answer that may begin with reasoning between two markers, such as `<think>...</think>`.

`TaggedReasoning` in `reasoning_formats/base.py` makes one for each answer. The parser passes the text after
the reasoning on to the tool call parser, if the request has tools.
"""

import re
from collections.abc import Callable
from typing import Literal

from ..conversation.parts import Part, Reasoning, Text
from .stream_parser import StreamParser
from .text_reader import SPACE, Parse
from .tool_calls import ToolCallParser

# Where the prompt leaves the model. With "optional" the model may open the reasoning section, with "opened"
# the answer begins inside it, with "continued" the answer resumes reasoning that the final message began,
# and with "closed" the section is over.
SectionState = Literal["optional", "opened", "continued", "closed"]
NewToolParser = Callable[[], ToolCallParser]

_NEWLINES = re.compile(r"\n*")


class ReasoningParser(StreamParser):
    """Splits one answer into its reasoning and what follows. Markers after the reasoning count as text.

    The markers and the newlines after them are dropped, or with `keeps_markers` are a part of the reasoning.

    Some models write a call and end their turn without closing the reasoning. Others only draft a call while
    they reason. So the reasoning is held back from its first call on: it stays reasoning if the closer or a
    token limit follows, and its calls count if the model ends its turn instead.
    """

    def __init__(
        self,
        opener: str,
        closer: str,
        state: SectionState,
        keeps_markers: bool,
        new_tool_parser: NewToolParser | None,
    ) -> None:
        super().__init__()
        self.is_in_reasoning = state in ("opened", "continued")
        self._opener, self._closer, self._state = opener, closer, state
        self._keeps_markers = keeps_markers
        self._tool_parser = new_tool_parser() if new_tool_parser else None
        self._call_finder = new_tool_parser() if new_tool_parser else None  # reads the reasoning
        self._held_text: list[str] = []  # the reasoning that has not been emitted, as it was written
        self._held_parts: list[Part] = []  # what `_call_finder` has made of it, from the first call on
        self._is_past_reasoning = False

    def add(self, piece: str) -> list[Part]:
        return self._parse_content(piece) if self._is_past_reasoning else super().add(piece)

    def finish(self, *, is_cut_off: bool = False) -> list[Part]:
        parts = super().finish(is_cut_off=is_cut_off)
        return parts + self._tool_parser.finish(is_cut_off=is_cut_off) if self._tool_parser else parts

    def release_space(self) -> list[Part]:
        return self._tool_parser.release_space() if self._tool_parser else []

    def _read_answer(self) -> Parse[None]:
        reader = self._reader
        if self._state == "closed":
            yield from reader.read_run(_NEWLINES)
        elif self._state != "continued":
            yield from self._read_opener()
        if self.is_in_reasoning:
            is_closed = yield from reader.read_until(self._closer, self._on_reasoning)
            self._settle_held(makes_calls=not (is_closed or self._is_cut_off))
            if is_closed:
                yield from reader.read(self._closer, self._emit_markup)
                self._close_reasoning()
                yield from reader.read_run(_NEWLINES, self._emit_markup)
        self._is_past_reasoning = True  # `add` bypasses the reader once this run has emptied it
        yield from reader.read_rest(self._on_content)

    def _read_opener(self) -> Parse[None]:
        pieces: list[str] = []
        yield from self._reader.read_run(SPACE, pieces.append)
        space = "".join(pieces)
        if (yield from self._reader.read(self._opener)):
            self.is_in_reasoning = True
            self._emit_markup(space + self._opener)
            yield from self._reader.read_run(_NEWLINES, self._emit_markup)
        elif self.is_in_reasoning:
            self._on_reasoning(space if self._keeps_markers else space.lstrip("\n"))
        else:
            self._on_content(space)

    def _on_reasoning(self, text: str) -> None:
        if not self._call_finder:
            self._emit_reasoning(text)
            return
        self._held_text.append(text)
        for part in self._call_finder.add(text):
            if self._held_parts or not isinstance(part, Text):
                self._held_parts.append(part)
            else:  # a parser changes no text before its first call
                self._output.append(Reasoning(part.text))
                self._held_text = ["".join(self._held_text)[len(part.text) :]]

    def _settle_held(self, *, makes_calls: bool) -> None:
        """Emits the end of the reasoning, either as the calls in it or as it was written."""
        if makes_calls and self._call_finder:
            parts = self._held_parts + self._call_finder.finish()
            self._output += (Reasoning(part.text) if isinstance(part, Text) else part for part in parts)
        else:
            self._emit_reasoning("".join(self._held_text))

    def _on_content(self, text: str) -> None:
        self._output += self._parse_content(text)

    def _parse_content(self, text: str) -> list[Part]:
        if self._tool_parser:
            return self._tool_parser.add(text)
        return [Text(text)] if text else []

    def _emit_markup(self, text: str) -> None:
        if self._keeps_markers:
            self._emit_reasoning(text)

    def _emit_reasoning(self, text: str) -> None:
        if text:
            self._output.append(Reasoning(text))
