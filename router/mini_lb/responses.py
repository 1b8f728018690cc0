"""The Responses API on the proxy, which holds the response store itself.

SGLang's prefill and decode workers cannot store responses, and the next turn may reach another pair. So the
proxy replaces `previous_response_id` and each `item_reference` by the stored items, and sends the workers
`store: false`. It then restores those two fields in the response, and stores that before it relays the end.
"""

import asyncio
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ...common.api.errors import ApiError
from ...common.api.http.body_budget import LARGE_BODY_BYTES
from ...common.api.http.json_decoding import INVALID_JSON, decode_as
from ...common.api.http.json_encoding import DONE, to_json
from ...common.api.responses.events import failure_events
from ...common.api.responses.store.responses import ResponseStore
from .api_formats import ApiFormat
from .bodies import Fields, decoded_event
from .client_io import charge_stored_input

_LAST_EVENTS = (b"completed", b"incomplete", b"failed")
# These events hold the response object. JSON escapes its newlines, so no text of the model can match.
_LIFECYCLE_EVENT = re.compile(rb"event: response\.(created|in_progress|%b)\ndata: " % b"|".join(_LAST_EVENTS))
_ITEM_PATH = re.compile(r"input\[(\d+)\]")

T = TypeVar("T")


class _ItemIdentity(msgspec.Struct):
    """The fields of an input item that show whether it is an `item_reference`, whose type is optional."""

    type: Any = None
    id: Any = None
    role: Any = None

    @property
    def is_reference(self) -> bool:
        return isinstance(self.id, str) and self.type in ("item_reference", None) and self.role is None


class ResponsesFormat(ApiFormat):
    """The state of one Responses request. Call `expand` before its body is sent to the workers."""

    changes_replies = True

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._will_store = False
        self._previous_id: str | None = None
        self._input_items: list[bytes] = []
        self._num_history_items = 0
        self._initial_response: dict[str, Any] = {}
        self._last_events = b""  # the events that the client got last, for their sequence number
        self._unsent_events = b""  # events that are withheld because storing the response failed

    async def expand(self, request: web.Request, fields: Fields) -> None:
        """Changes a request's fields in place, so that the workers need no store."""
        wants_storing = _decode_field(fields, "store", bool | None) is not False
        self._will_store = wants_storing and self._store.is_enabled and request.path == "/v1/responses"
        self._previous_id = _decode_field(fields, "previous_response_id", str | None)
        own_items, references = await _off_loop_if_large(len(fields.get("input", b"")), _split_input, fields)
        stored = await self._store.load_input(self._previous_id, references)
        if self._will_store:
            await self._store.check_writable()
        await charge_stored_input(request, stored.num_bytes)
        items, self._num_history_items = stored.expand(own_items), len(stored.history)
        if stored.num_bytes:
            fields["input"] = msgspec.Raw(b"[%b]" % b",".join(items))
        if self._will_store:
            self._store.check_size(items)
            self._input_items = items
            fields.pop("request_id", None)  # SGLang would make it the id, under which the response is stored
        fields.pop("previous_response_id", None)
        if request.path == "/v1/responses":
            fields["store"] = msgspec.Raw(b"false")

    async def finish_reply(self, data: bytes) -> bytes:
        response = await _off_loop_if_large(len(data), self._restore_fields, data)
        await self._save(response, len(data))
        return await _off_loop_if_large(len(data), to_json, response)

    async def pass_events(self, events: bytes) -> tuple[bytes, bool]:
        self._unsent_events = b""
        passed, position = b"", 0
        while match := _LIFECYCLE_EVENT.search(events, position):
            passed += events[position : match.start()]
            position = events.index(b"\n\n", match.end()) + 2
            data = memoryview(events)[match.end() : position]
            body = await _off_loop_if_large(len(data), _decode_reply, Fields, data)
            response = await _off_loop_if_large(len(data), self._restore_fields, body.get("response", b""))
            if match[1] == b"failed":
                response["store"] = False
            elif match[1] in _LAST_EVENTS:
                self._unsent_events = passed
                await self._save(response, len(data))
            else:
                self._initial_response = response
            body["response"] = response
            passed = await _off_loop_if_large(len(data), _append_event, passed, body, match[1])
            if match[1] in _LAST_EVENTS:
                return passed, True
        self._last_events = passed + events[position:] if position else events
        return self._last_events, False

    def for_client(self, error: ApiError) -> ApiError:
        """Counts an item's position from the client's first item, and not from the history's."""
        if not (self._num_history_items and (match := _ITEM_PATH.match(str(error.param)))):
            return error
        if (index := int(match[1]) - self._num_history_items) < 0:
            message = f"the stored items that `previous_response_id` names cannot be used: {error}"
            return ApiError(error.status, message, "previous_response_id")
        path = f"input[{index}]"
        message, param = (text.replace(match[0], path) for text in (str(error), str(error.param)))
        return ApiError(error.status, message, param)

    def failure_events(self, error: ApiError) -> bytes:
        earlier = (self._unsent_events or self._last_events).rstrip()
        last = decoded_event(earlier.rpartition(b"\n\n")[2])
        number = last.get("sequence_number") if isinstance(last, dict) else None
        numbers = itertools.count(number + 1 if isinstance(number, int) else 0)
        return self._unsent_events + failure_events(error, self._initial_response, numbers)

    def _restore_fields(self, data: bytes | msgspec.Raw) -> dict[str, Any]:
        """Decodes the top level of a worker's response object, and gives it the fields that `expand` took."""
        return {
            **_decode_reply(Fields, data),
            "store": self._will_store,
            "previous_response_id": self._previous_id,
        }

    async def _save(self, response: dict[str, Any], num_bytes: int) -> None:
        if self._will_store:
            output = await _off_loop_if_large(num_bytes, _without_logprobs, response.get("output", b""))
            response_id = _decode_reply(str, response.get("id", b""))
            await self._store.save(response_id, response | {"output": output}, self._input_items)


def _decode_field(fields: Fields, name: str, kind: Any) -> Any:
    return decode_as(kind, fields.get(name, b"null"), f"`{name}` is invalid", name)


def _split_input(fields: Fields) -> tuple[list[bytes], dict[int, str]]:
    """Returns the JSON text of each input item, and the id in each `item_reference`, by its position."""
    given = _decode_field(fields, "input", str | list[msgspec.Raw] | None)
    if isinstance(given, str):
        return [to_json({"type": "message", "role": "user", "content": given})], {}
    identities = _decode_field(fields, "input", list[_ItemIdentity] | None) or ()
    references = {index: identity.id for index, identity in enumerate(identities) if identity.is_reference}
    return list(map(bytes, given or ())), references


def _append_event(events: bytes, body: dict[str, Any], name: bytes) -> bytes:
    """Appends a lifecycle event. Open Responses requires `[DONE]` after the last, which SGLang leaves out."""
    ending = DONE if name in _LAST_EVENTS else b""
    return b"".join((events, b"event: response.", name, b"\ndata: ", to_json(body), b"\n\n", ending))


def _without_logprobs(output: msgspec.Raw) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = _decode_reply(list[Fields], output)
    for item in items:
        if parts := _decode_reply(list[Fields] | None, item.get("content", b"null")):
            item["content"] = [part | {"logprobs": []} if "logprobs" in part else part for part in parts]
    return items


def _decode_reply(kind: Any, data: bytes | memoryview | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except INVALID_JSON as error:
        raise ApiError(502, f"the decode worker's response is not in the Responses format: {error}") from None


async def _off_loop_if_large(num_bytes: int, work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.to_thread(work, *arguments) if num_bytes > LARGE_BODY_BYTES else work(*arguments)


def store_routes(store: ResponseStore) -> list[web.RouteDef]:
    """Returns the routes that read and delete stored responses."""

    def reply(body: bytes) -> web.Response:
        return web.Response(body=body, content_type="application/json")

    async def retrieve(request: web.Request) -> web.Response:
        includes = request.query.getall("include[]", []) + request.query.getall("include", [])
        return reply(await store.retrieve(request.match_info["id"], request.query, includes))

    async def delete(request: web.Request) -> web.Response:
        return reply(await store.delete(request.match_info["id"]))

    async def list_input_items(request: web.Request) -> web.Response:
        return reply(await store.list_input_items(request.match_info["id"], request.query))

    return [
        web.get("/v1/responses/{id}", retrieve),
        web.delete("/v1/responses/{id}", delete),
        web.get("/v1/responses/{id}/input_items", list_input_items),
    ]
