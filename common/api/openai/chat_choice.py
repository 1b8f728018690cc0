"""An answer as a chat message, or as the deltas of one."""

from typing import Any, NamedTuple

from ..http.events import HOLE
from ..http.json_slices import json_list
from ..parsers.reasoning import Reasoning, ReasoningSplitter
from ..parsers.tool_calls import CallDelta, ToolCallParser, joined
from ..parsers.tool_formats import ToolFormat
from ..text.answer import Answer, Finish
from ..text.tokenizer import Tokenizer
from .base import Choice


class Parsing(NamedTuple):
    reasoning: Reasoning | None
    separates_reasoning: bool
    streams_reasoning: bool
    tool_format: ToolFormat | None
    tool_names: list[str]


class ChatChoice(Choice):
    """A whole message is read by the same parsers as a stream, so the two cannot differ."""

    def __init__(self, answer: Answer, tokenizer: Tokenizer, parsing: Parsing) -> None:
        super().__init__(answer)
        self._label = tokenizer.token_label
        self._parsing = parsing
        self._is_scored = answer.prompt.submit.sampling.scoring is not None
        self._splitter = ReasoningSplitter(parsing.reasoning) if parsing.reasoning else None
        self._calls = parsing.tool_format and ToolCallParser(parsing.tool_format, parsing.tool_names)
        self._unsent_thought = ""
        if not (self._is_scored or self._splitter or self._calls):
            self.plain_piece = {"delta": {"content": HOLE}}

    def whole(self, finish: Finish) -> dict[str, Any]:
        thought, content, calls = self._read(0, end := len(self._answer.tokens), is_last=True)
        message = {
            "role": "assistant",
            "content": None if calls and not content else content,
            "reasoning_content": thought or None,
            "tool_calls": list(map(_call, calls)) or None,
        }
        return {"message": message, "logprobs": self._logprobs(0, end)}

    def piece(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        thought, content, calls = self._read(start, end, is_last=finish is not None)
        if not self._parsing.streams_reasoning:
            thought, self._unsent_thought = self._unsent_thought + thought, ""
            if not (content or calls or finish):
                thought, self._unsent_thought = "", thought
        delta: dict[str, Any] = {} if start else {"role": "assistant"}
        if thought:
            delta["reasoning_content"] = thought
        if calls:
            delta["tool_calls"] = list(map(_call, calls))
        if content or not (thought or calls):
            delta["content"] = content
        return {"delta": delta, "logprobs": self._logprobs(start, end)}

    def reason(self, finish: Finish) -> str:
        return (
            "tool_calls" if finish.reason == "stop" and self._calls and self._calls.calls else finish.reason
        )

    def _read(self, start: int, end: int, *, is_last: bool) -> tuple[str, str, list[CallDelta]]:
        """The reasoning, the content and the calls in these tokens."""
        pieces = self._answer.pieces[start:end]
        thought, content = "", "".join(pieces)
        if self._splitter:
            splits = [*map(self._splitter.add, pieces), self._splitter.finish() if is_last else ("", "")]
            self.reasoning_tokens = self._splitter.reasoning_tokens
            if self._parsing.separates_reasoning:
                thought, content = map("".join, zip(*splits, strict=True))
        if not self._calls:
            return thought, content, []
        parts = self._calls.add(content) + (self._calls.finish() if is_last else [])
        calls = joined(part for part in parts if isinstance(part, CallDelta))
        content = "".join(part for part in parts if isinstance(part, str))
        return thought, content, [call for call in calls if isinstance(call, CallDelta)]

    def _logprobs(self, start: int, end: int) -> dict[str, Any] | None:
        if not self._is_scored:
            return None
        content = json_list(self._entries, start, end, self._answer.prompt.values_per_token)
        return {"content": content, "refusal": None}

    def _entries(self, start: int, end: int) -> list[dict[str, Any]]:
        answer = self._answer
        return [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_tokens, score.top))}
            for token, score in zip(answer.tokens[start:end], answer.logprobs.rows(start, end), strict=True)
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._label(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _call(delta: CallDelta) -> dict[str, Any]:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}
