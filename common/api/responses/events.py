"""Encodes the SSE events of a streamed response. `request.py` creates one `EventStream` for each stream.

Most tokens only extend the open item, and their event is filled into a byte template. `--mini-lb` uses
`failure_events` too, when it loses a worker in mid-stream.
"""

import itertools
from collections.abc import Iterable, Iterator

from msgspec import Raw

from ..errors import ApiError
from ..http.body_budget import LARGE_BODY_BYTES
from ..http.json_encoding import DONE, HOLE, VALUES_PER_SLICE, Slices, event_slices, template, to_json
from ..text.output_processor import Finish
from .output import NO_TOKENS, Delta, Json, OutputBuilder, OutputItem


class EventStream:
    """Turns the growth of a response's items into events, which it numbers from 0."""

    def __init__(self, builder: OutputBuilder, initial_response: Json) -> None:
        self.sequence_numbers = itertools.count()
        # The first and the last events repeat parts of the request, such as its tools.
        num_repeated_bytes = sum(len(each) for each in initial_response.values() if isinstance(each, Raw))
        self.repeats_large_request = num_repeated_bytes > LARGE_BODY_BYTES
        self._builder = builder
        self._initial_response = initial_response
        self._pieces = builder.output.pieces
        self._is_text_only = builder.reader.is_plain_text and not builder.has_logprobs
        self._open_item: OutputItem | None = None
        self._delta_template = b""  # of the open item, with holes for the text and the sequence number

    def write(self, start: int, end: int, finish: Finish | None) -> bytes | Slices:
        """Encodes the events for the tokens from `start` to `end`. It implements `EventWriter`."""
        item = self._open_item
        if item and self._is_text_only and not finish:
            text = self._pieces[start] if end == start + 1 else "".join(self._pieces[start:end])
            item.pieces.append(text)
            return self._delta_template % (to_json(text), next(self.sequence_numbers)) if text else b""
        builder = self._builder
        if builder.output.count_values(start, end) > VALUES_PER_SLICE or (
            not start and self.repeats_large_request
        ):
            return self._read_and_encode(start, end, finish)
        deltas = builder.read(start, end, finish)
        is_within_item = start and not finish and (not deltas or deltas[0].item is deltas[-1].item is item)
        if is_within_item and not deltas:
            return b""
        if is_within_item and len(deltas) == 1 and not deltas[0].tokens:
            return self._delta_template % (to_json(deltas[0].text), next(self.sequence_numbers))
        slices = encode_events(self._events(start, deltas, finish), self.sequence_numbers)
        # An item's closing events repeat all its logprobs.
        is_large = builder.has_logprobs and builder.output.count_values(0, end) > VALUES_PER_SLICE
        return slices if is_large and not is_within_item else b"".join(slices)

    def _read_and_encode(self, start: int, end: int, finish: Finish | None) -> Slices:
        deltas = self._builder.read(start, end, finish)
        yield from encode_events(self._events(start, deltas, finish), self.sequence_numbers)

    def _events(self, start: int, deltas: list[Delta], finish: Finish | None) -> Iterator[Json]:
        if start == 0:
            yield {"type": "response.created", "response": self._initial_response}
            yield {"type": "response.in_progress", "response": self._initial_response}
        for item, text, tokens in deltas:
            if item is not self._open_item:
                if self._open_item:
                    yield from self._open_item.closing_events()
                yield from item.opening_events()
                self._open(item)
            if text or tokens:
                yield item.delta_event(text, tokens)
        if finish and self._open_item:
            yield from self._open_item.closing_events()

    def _open(self, item: OutputItem) -> None:
        body: Json = item.delta_event(HOLE, NO_TOKENS) | {"sequence_number": HOLE}
        before, _, after = template(body, body["type"]).rpartition(b"%b")
        self._open_item, self._delta_template = item, before + b"%d" + after


def encode_events(events: Iterable[Json], sequence_numbers: Iterator[int]) -> Slices:
    """Encodes events under their `type` as the SSE event's name, and gives each the next sequence number."""
    for body in events:
        yield from event_slices(body | {"sequence_number": next(sequence_numbers)}, body["type"])


def failure_events(error: ApiError, response: Json, sequence_numbers: Iterator[int]) -> bytes:
    """Returns the events that end a failed stream. `response` is the response as far as it has come.

    OpenAI defines the `error` event with its fields at the top level, and Open Responses with an `error`
    object, so the event has both. The `openai` client raises an exception for that object.
    """
    if error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status < 500 else "server_error"
    fields = {"code": code, "message": str(error), "param": error.param}
    failed = response | {"status": "failed", "error": {"code": code, "message": str(error)}, "store": False}
    events: list[Json] = [
        {"type": "error", **fields, "error": {"type": error.openai_type, **fields}},
        {"type": "response.failed", "response": failed},
    ]
    return b"".join(encode_events(events, sequence_numbers)) + DONE
