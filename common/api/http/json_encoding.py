"""Encodes responses as JSON and as server-sent events (SSE), without blocking the event loop for long.

The encoder holds the GIL for a whole call, and a response's Python objects take ten times its encoded size.
So each large part of a response is a `Slices`: a generator that builds and encodes a few thousand values at a
time. The small events in the middle of a stream are most of the API's work, and are filled into templates.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

VALUES_PER_SLICE = 2048  # tokens or logprobs; encoding that many takes about 2 ms

Slices = Iterator[bytes]  # pieces of JSON text or of SSE events, encoded on demand


def json_slices(body: object) -> Slices:
    """Encodes `body`. A `Slices` inside it is inserted as the JSON text of that value."""
    nested: list[Slices] = []

    def defer(value: Slices) -> msgspec.Raw:
        nested.append(value)
        return HOLE

    first, *later = msgspec.json.encode(body, enc_hook=defer).split(bytes(HOLE))
    yield first
    for slices, text in zip(nested, later, strict=True):
        yield from slices
        yield text


def json_array(batches: Iterable[list[Any]]) -> Slices:
    """Encodes one array with the items of all batches. An item may hold `Slices`."""
    opening = b"["
    for batch in filter(None, batches):
        slices = json_slices(batch)
        text = opening + next(slices)[1:]
        for following in slices:
            yield text
            text = following
        yield text[:-1]
        opening = b","
    yield b"]" if opening == b"," else b"[]"


def json_string(parts: Iterable[str]) -> Slices:
    """Encodes the concatenation of the parts as one JSON string."""
    yield b'"'
    for part in parts:
        yield to_json(part)[1:-1]
    yield b'"'


def json_list(
    items_in: Callable[[int, int], list[Any]], start: int, end: int, values_per_position: int = 1
) -> list[Any] | Slices:
    """Returns the items for a range of token positions. They are lazy unless they fit in one slice."""
    if (end - start) * values_per_position <= VALUES_PER_SLICE:
        return items_in(start, end)
    return json_array(itertools.starmap(items_in, ranges(start, end, values_per_position)))


def json_ids(tokens: Sequence[int]) -> list[int] | Slices:
    """Returns a list of token ids, which is lazy unless it fits in one slice."""
    return json_list(lambda start, end: list(tokens[start:end]), 0, len(tokens))


def event_slices(body: object, name: str | None = None) -> Slices:
    """Encodes `body` as one server-sent event. The Responses and Messages APIs give each event a `name`."""
    yield _event_opening(name)
    yield from json_slices(body)
    yield b"\n\n"


def ranges(start: int, end: int, values_per_position: int = 1) -> Iterator[tuple[int, int]]:
    """Divides a range of token positions into sub-ranges that each fit in one slice."""
    step = max(1, VALUES_PER_SLICE // values_per_position)
    return ((first, min(first + step, end)) for first in range(start, end, step))


async def encode_on_thread(slices: Slices, size: int) -> tuple[bytes, bool]:
    """Encodes the next `size` bytes or slightly more. Returns them, and whether they were the last."""

    def encode() -> tuple[bytes, bool]:
        parts, num_bytes = [], 0
        for part in slices:
            parts.append(part)
            if (num_bytes := num_bytes + len(part)) >= size:
                return b"".join(parts), False
        return b"".join(parts), True

    return await asyncio.to_thread(encode)


DONE = b"data: [DONE]\n\n"
HOLE = msgspec.Raw(b"\0")  # marks a placeholder in a template; valid JSON never holds a raw NUL

to_json = msgspec.json.encode


def event(body: bytes, name: str | None = None) -> bytes:
    """Wraps JSON text in one server-sent event."""
    return b"%b%b\n\n" % (_event_opening(name), body)


def template(body: dict[str, Any], name: str | None = None) -> bytes:
    """Encodes an SSE event as a format string, with a `%b` in place of each `HOLE`."""
    return event(to_json(body), name).replace(b"%", b"%%").replace(b"\0", b"%b")


def _event_opening(name: str | None) -> bytes:
    return b"event: %b\ndata: " % name.encode() if name else b"data: "
