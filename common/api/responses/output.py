"""Builds the output items of a response from the parts of the model's answer.

`OutputBuilder` divides the answer into items. Each item class writes its own JSON object, and the bodies of
the SSE events that open, extend and close it. `events.py` numbers and encodes those events.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from ..conversation.answer import AnswerReader
from ..conversation.parts import CallStart, Part, Reasoning, Text
from ..http.json_encoding import Slices
from ..openai.token_details import TokenDetails
from ..text.output_processor import Finish, SampleOutput
from .body import INCLUDE_ENCRYPTED_REASONING, ResponsesBody
from .ids import item_id
from .items import encode_reasoning

Json = dict[str, Any]
NO_TOKENS = range(0)


class OutputItem(ABC):
    """One item of a response's `output`, which grows as the model writes it."""

    id_prefix: ClassVar[str]

    def __init__(self, response_id: str, index: int) -> None:
        self.id = item_id(self.id_prefix, response_id, index)
        self.index = index
        self.pieces: list[str] = []
        self.status = "completed"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def empty_object(self) -> Json:
        """Returns the item as it is before its first delta."""

    @abstractmethod
    def full_object(self, *, with_logprobs: bool) -> Json:
        """Returns the item with all that it holds so far."""

    @abstractmethod
    def delta_event(self, text: object, tokens: range) -> Json:
        """Returns the event that adds `text`. `tokens` are the positions whose logprobs go with it."""

    def opening_events(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self.empty_object()}

    def closing_events(self) -> Iterator[Json]:
        item = self.full_object(with_logprobs=True)
        yield {"type": "response.output_item.done", "output_index": self.index, "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self.index, **fields}


class ReasoningOutput(OutputItem):
    """The model's reasoning, which is both the item's `content` and its `summary`.

    It streams in the summary's events. OpenAI and the Open Responses specification give the events of the
    content different names, and most clients show only the summary.
    """

    id_prefix = "rs"

    def __init__(self, response_id: str, index: int, has_encrypted_content: bool) -> None:
        super().__init__(response_id, index)
        self._has_encrypted_content = has_encrypted_content

    def empty_object(self) -> Json:
        return {"type": "reasoning", "id": self.id, "status": "in_progress", "summary": [], "content": []}

    def full_object(self, *, with_logprobs: bool) -> Json:
        text = self.text
        item = self.empty_object() | {
            "status": self.status,
            "summary": [_summary_part(text)],
            "content": [{"type": "reasoning_text", "text": text}],
        }
        return item | {"encrypted_content": encode_reasoning(text)} if self._has_encrypted_content else item

    def delta_event(self, text: object, tokens: range) -> Json:
        return self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def opening_events(self) -> Iterator[Json]:
        yield from super().opening_events()
        yield self._event("reasoning_summary_part.added", summary_index=0, part=_summary_part(""))

    def closing_events(self) -> Iterator[Json]:
        yield self._event("reasoning_summary_text.done", summary_index=0, text=self.text)
        yield self._event("reasoning_summary_part.done", summary_index=0, part=_summary_part(self.text))
        yield from super().closing_events()


class MessageOutput(OutputItem):
    """An assistant message with one text part."""

    id_prefix = "msg"

    def __init__(self, response_id: str, index: int, output: SampleOutput, details: TokenDetails) -> None:
        super().__init__(response_id, index)
        self.tokens = NO_TOKENS  # the positions whose logprobs the message shows
        self._output = output
        self._details = details

    def empty_object(self) -> Json:
        return {"type": "message", "id": self.id, "status": "in_progress", "role": "assistant", "content": []}

    def full_object(self, *, with_logprobs: bool) -> Json:
        part = self._part(self.text, self.tokens if with_logprobs else NO_TOKENS)
        return self.empty_object() | {"status": self.status, "content": [part]}

    def delta_event(self, text: object, tokens: range) -> Json:
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=self._logprobs(tokens))

    def opening_events(self) -> Iterator[Json]:
        yield from super().opening_events()
        yield self._event("content_part.added", content_index=0, part=self._part("", NO_TOKENS))

    def closing_events(self) -> Iterator[Json]:
        text = self.text
        yield self._event(
            "output_text.done", content_index=0, text=text, logprobs=self._logprobs(self.tokens)
        )
        yield self._event("content_part.done", content_index=0, part=self._part(text, self.tokens))
        yield from super().closing_events()

    def _part(self, text: str, tokens: range) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs(tokens)}

    def _logprobs(self, tokens: range) -> list[Any] | Slices:
        if not tokens:
            return []
        return self._details.message_logprobs(self._output, tokens.start, tokens.stop)


class CallOutput(OutputItem):
    """A function call. `fields` has its `call_id`, its `name` and any `namespace`."""

    id_prefix = "fc"

    def __init__(self, response_id: str, index: int, fields: dict[str, str]) -> None:
        super().__init__(response_id, index)
        self._fields = fields

    def empty_object(self) -> Json:
        item = {"type": "function_call", "id": self.id, "status": "in_progress", "arguments": ""}
        return item | self._fields

    def full_object(self, *, with_logprobs: bool) -> Json:
        return self.empty_object() | {"status": self.status, "arguments": self.text}

    def delta_event(self, text: object, tokens: range) -> Json:
        return self._event("function_call_arguments.delta", delta=text)

    def closing_events(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", name=self._fields["name"], arguments=self.text)
        yield from super().closing_events()


class Delta(NamedTuple):
    """What some tokens added to one item. An item that has only begun has neither text nor tokens."""

    item: OutputItem
    text: str
    tokens: range  # the positions whose logprobs go with the text


class OutputBuilder:
    """Reads consecutive ranges of a sample's tokens into `items`. Only the last item can still grow."""

    def __init__(
        self,
        response_id: str,
        body: ResponsesBody,
        output: SampleOutput,
        reader: AnswerReader,
        details: TokenDetails,
    ) -> None:
        self.items: list[OutputItem] = []
        self.output = output
        self.reader = reader
        self.has_logprobs = details.num_top is not None
        self._response_id = response_id
        self._details = details
        self._has_encrypted_reasoning = INCLUDE_ENCRYPTED_REASONING in body.include
        self._namespaced_functions = body.namespaced_functions()
        self._num_assigned_tokens = 0  # with logprobs, the later tokens have not yet produced any text

    def read(self, start: int, end: int, finish: Finish | None) -> list[Delta]:
        """Adds the tokens from `start` to `end`. `finish` is given with the last range."""
        deltas = []
        if self.has_logprobs and not self.reader.is_plain_text:
            # Reading one token at a time shows which tokens belong to a message.
            for position in range(start + 1, end):
                parts = self.reader.read(position - 1, position, is_last=False)
                deltas += [self._add(part, position) for part in parts]
            start = max(start, end - 1)
        deltas += [self._add(part, end) for part in self.reader.read(start, end, is_last=finish is not None)]
        if finish is None:
            return deltas

        # Clients expect a finished response to have a message or a call, even if the model wrote neither.
        has_answer = any(not isinstance(item, ReasoningOutput) for item in self.items)
        needs_message = not has_answer and (finish.reason == "stop" or not self.items)
        has_trailing_tokens = self.has_logprobs and self._num_assigned_tokens < end
        if needs_message or (has_trailing_tokens and isinstance(self.items[-1], MessageOutput)):
            deltas.append(self._add(Text(""), end))
        if finish.reason != "stop":
            self.items[-1].status = "incomplete"
        return deltas

    def _add(self, part: Part, end: int) -> Delta:
        """Adds a part that was complete after `end` tokens."""
        item, tokens = self._item_for(part), NO_TOKENS
        text = "" if isinstance(part, CallStart) else part.text
        item.pieces.append(text)
        if self.has_logprobs:
            if isinstance(item, MessageOutput):
                tokens = range(max(self._num_assigned_tokens, self.reader.reasoning_tokens), end)
                item.tokens = range(item.tokens.start, end) if item.tokens else tokens
            self._num_assigned_tokens = end
        return Delta(item, text, tokens)

    def _item_for(self, part: Part) -> OutputItem:
        """Returns the last item if the part continues it, and otherwise begins a new item."""
        items, response_id = self.items, self._response_id
        last = items[-1] if items else None
        if isinstance(part, Text) and not isinstance(last, MessageOutput):
            items.append(MessageOutput(response_id, len(items), self.output, self._details))
        elif isinstance(part, Reasoning) and not isinstance(last, ReasoningOutput):
            items.append(ReasoningOutput(response_id, len(items), self._has_encrypted_reasoning))
        elif isinstance(part, CallStart):
            names = self._namespaced_functions.get(part.name, {"name": part.name})
            items.append(CallOutput(response_id, len(items), {"call_id": part.id, **names}))
        return items[-1]


def _summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}
