"""The parser of Harmony, the format in which gpt-oss writes its reasoning, its text and its tool calls.

An answer is a series of messages, each with a header and a body. The prompt holds the first `<|start|>`:

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>TEXT<|return|>

The recipient, `to=functions.NAME`, may also stand before the channel. `tool_formats/harmony.py` and
`reasoning_formats/harmony.py` both use this parser.
"""

import re

from ..conversation.parts import Reasoning
from .reasoning import SectionState
from .text_reader import SPACE, Parse
from .tool_calls import ToolCallParser

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (CHANNEL, START, CONSTRAIN, MESSAGE, END, CALL, RETURN)
NEXT_MESSAGE = f"{START}assistant"
BODY_ENDS = (END, CALL, RETURN, START, CHANNEL)  # the last two end a body whose `<|end|>` is missing

_HEADER_ENDS = (MESSAGE, END, CALL, RETURN, START)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_TEXT_HEADERS = tuple(f"{CHANNEL}{channel}{MESSAGE}" for channel in ("analysis", "commentary", "final"))


class HarmonyParser(ToolCallParser):
    """Reads the `analysis` channel as reasoning, a message to a tool as a call, and the rest as text.

    A message to a tool that is not offered becomes text with its header, exactly as it was written. A
    newline joins two messages of the same kind.
    """

    _begins_in_body = False
    _keeps_markers = False
    _has_reasoning = False
    _has_text = False

    def begin(self, state: SectionState, keeps_markers: bool) -> None:
        """Sets where the prompt has left the model. With `keeps_markers`, headers count as reasoning."""
        self.is_in_reasoning = state == "continued"
        self._begins_in_body = state != "optional"
        self._keeps_markers = keeps_markers

    def _read_answer(self) -> Parse[None]:
        if self._begins_in_body:
            yield from self._read_body()
        while (yield from self._reader.peek()):
            yield from self._read_calls()
        self._end_content()

    def _read_calls(self) -> Parse[None]:
        """Reads one message, which need not be a call."""
        has_body = yield from self._hold_header()
        header = "".join(self._held)
        recipient = _RECIPIENT.search(header)
        if recipient and (yield from self._read_call(recipient[1], *BODY_ENDS)):
            yield from self._reader.read_run(SPACE)
        elif has_body and not recipient:
            self._held.clear()
            self._begin_message(header)
        elif self._is_only_markup(header):
            self._held.clear()
            self._emit_markup(header)
        self._release_held()
        yield from self._read_body()

    def _hold_header(self) -> Parse[bool]:
        """Holds a message's header, if it has one, and returns whether `<|message|>` ended it."""
        reader, hold = self._reader, self._held.append
        if (yield from self._hold(START)):
            yield from reader.read("assistant", hold)
            yield from self._hold_space()
        if not (yield from reader.sees_any((CHANNEL, "to=", MESSAGE))):
            return False
        yield from reader.read_until_any(_HEADER_ENDS, hold)
        return (yield from reader.read(MESSAGE, hold))

    def _is_only_markup(self, header: str) -> bool:
        """Returns whether an incomplete header, such as a token limit leaves, holds nothing of the answer."""
        rest = header.strip().removeprefix(START).removeprefix("assistant")
        return bool(header.strip()) and any(each.startswith(rest) for each in _TEXT_HEADERS)

    def _begin_message(self, header: str) -> None:
        self._emit_markup(header)
        if _ANALYSIS.search(header):
            self.is_in_reasoning = True
            if self._has_reasoning and not self._keeps_markers:
                self._emit_reasoning("\n")
            self._has_reasoning = True
        else:
            if self._has_text and not self._keeps_markers:
                self._emit_content("\n")
            self._has_text = True

    def _read_body(self) -> Parse[None]:
        sink = self._emit_reasoning if self.is_in_reasoning else self._emit_content
        marker = yield from self._reader.read_until_any(BODY_ENDS, sink)
        if marker in (END, CALL, RETURN):
            yield from self._reader.read(marker, self._emit_markup if marker == END else None)
        if marker and self.is_in_reasoning:
            self._close_reasoning()

    def _emit_markup(self, text: str) -> None:
        if self._keeps_markers:
            self._output += self.release_space()
            self._emit_reasoning(text)

    def _emit_reasoning(self, text: str) -> None:
        self._output.append(Reasoning(text))
