"""Formats the parts of an answer as Anthropic's content blocks, and as the SSE events that stream them.

`messages.py` gives a `Content` the parts. A reply that is not streamed is built by the same code, so it
equals what a client accumulates from the events.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import msgspec

from ..conversation.parts import CallArguments, CallStart, Part, Reasoning, Text
from ..http.json_encoding import HOLE, event, template, to_json
from .signature import sign
from .tool_input import ToolInput


def typed_event(kind: str, **fields: object) -> bytes:
    """Encodes one event of a Messages stream, whose SSE name repeats its `type`."""
    return event(to_json({"type": kind, **fields}), kind)


_PING = typed_event("ping")


class Block(ABC):
    """One content block. Its methods `start`, `add` and `stop` return the events for each step."""

    def __init__(self, index: int, empty: dict[str, Any], delta_type: str, delta_field: str) -> None:
        self._index = index
        self._empty = empty
        delta = {"type": delta_type, delta_field: HOLE}
        kind = "content_block_delta"
        self._delta_template = template({"type": kind, "index": index, "delta": delta}, kind)

    def start(self) -> bytes:
        return typed_event("content_block_start", index=self._index, content_block=self._empty)

    @abstractmethod
    def add(self, text: str) -> bytes: ...

    def stop(self) -> bytes:
        return typed_event("content_block_stop", index=self._index)

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """Returns the block as a reply that is not streamed shows it."""


class TextOutput(Block):
    def __init__(self, index: int) -> None:
        super().__init__(index, {"type": "text", "text": ""}, "text_delta", "text")
        self._pieces: list[str] = []

    def add(self, text: str) -> bytes:
        self._pieces.append(text)
        return self._delta_template % to_json(text)

    def whole(self) -> dict[str, Any]:
        return self._empty | {"text": "".join(self._pieces)}


class ThinkingOutput(Block):
    """A thinking block. If the reasoning is omitted, pings keep the connection from looking idle."""

    def __init__(self, index: int, is_omitted: bool) -> None:
        empty = {"type": "thinking", "thinking": "", "signature": ""}
        super().__init__(index, empty, "thinking_delta", "thinking")
        self._is_omitted = is_omitted
        self._pieces: list[str] = []

    def add(self, text: str) -> bytes:
        self._pieces.append(text)
        return _PING if self._is_omitted else self._delta_template % to_json(text)

    def stop(self) -> bytes:
        delta = {"type": "signature_delta", "signature": self.whole()["signature"]}
        return typed_event("content_block_delta", index=self._index, delta=delta) + super().stop()

    def whole(self) -> dict[str, Any]:
        reasoning = "".join(self._pieces)
        signature = sign(reasoning, is_omitted=self._is_omitted)
        return self._empty | {"thinking": "" if self._is_omitted else reasoning, "signature": signature}


class ToolUseOutput(Block):
    def __init__(self, index: int, call: CallStart) -> None:
        empty = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        super().__init__(index, empty, "input_json_delta", "partial_json")
        self.input = ToolInput()

    def add(self, text: str) -> bytes:
        return self._delta(self.input.add(text))

    def stop(self) -> bytes:
        return self._delta(self.input.finish()) + super().stop()

    def whole(self) -> dict[str, Any]:
        return self._empty | {"input": msgspec.Raw(self.input.object_json())}

    def _delta(self, text: str) -> bytes:
        return self._delta_template % to_json(text) if text else b""


class Content:
    """The content blocks of one answer. A part of another kind than the one before it begins a new block."""

    def __init__(self, omits_reasoning: bool) -> None:
        self.blocks: list[Block] = []
        self._omits_reasoning = omits_reasoning
        self._open_kind: type | None = None  # the kind of part that continues the last block

    @property
    def tool_inputs(self) -> list[ToolInput]:
        return [block.input for block in self.blocks if isinstance(block, ToolUseOutput)]

    def add(self, parts: Iterable[Part]) -> bytes:
        """Returns the events for the answer's next parts."""
        events = b""
        for part in parts:
            if type(part) is not self._open_kind:
                events += self._start_block(part)
            if not isinstance(part, CallStart):
                events += self.blocks[-1].add(part.text)
        return events

    def stop(self) -> bytes:
        """Returns the events that end the last block."""
        return self.blocks[-1].stop() if self.blocks else b""

    def _start_block(self, part: Part) -> bytes:
        events, index = self.stop(), len(self.blocks)
        if isinstance(part, CallStart):
            self.blocks.append(ToolUseOutput(index, part))
            self._open_kind = CallArguments
        elif isinstance(part, Reasoning):
            self.blocks.append(ThinkingOutput(index, self._omits_reasoning))
            self._open_kind = Reasoning
        else:
            self.blocks.append(TextOutput(index))
            self._open_kind = Text
        return events + self.blocks[-1].start()
