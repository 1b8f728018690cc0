"""Stores responses, and reads them back for `previous_response_id`, `item_reference` and the GET routes.

Routers, workers and `--mini-lb` each have one `ResponseStore`. It handles items as JSON text, so `--mini-lb`
can also keep items that only SGLang's workers understand.
"""

import asyncio
import importlib.util
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ....config.server import ServerSettings
from ....errors import SetupError
from ...conversation.messages import MAX_MESSAGES
from ...errors import ApiError
from ...http.body_budget import LARGE_BODY_BYTES, MAX_BODY_BYTES
from ...http.json_encoding import to_json
from ..ids import response_id_of
from .base import Record, Section, StoreBackend
from .listing import list_items
from .memory import MemoryBackend

_RESPONSE_ID = re.compile(r"[\w-]{1,128}", re.ASCII)


class _HasId(msgspec.Struct):
    id: Any = None


class StoredInput(NamedTuple):
    """The stored items that one request refers to."""

    history: Sequence[bytes]  # the input and the output of the previous response
    referenced: Mapping[int, bytes]  # by the position of the `item_reference` in the request's `input`

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.history)) + sum(map(len, self.referenced.values()))

    def expand(self, own_items: Sequence[bytes]) -> list[bytes]:
        """Returns the history and then the request's own items, with each reference replaced by its item.

        Raises a 400 if a client could not have sent them all in one request.
        """
        items = [*self.history, *(self.referenced.get(index, item) for index, item in enumerate(own_items))]
        if len(items) > MAX_MESSAGES:
            raise _too_much_input(f"{MAX_MESSAGES} items")
        if self.num_bytes and sum(map(len, items)) > MAX_BODY_BYTES:
            raise _too_much_input(f"{MAX_BODY_BYTES} bytes")
        return items


class ResponseStore:
    """The stored responses of one server, or of all servers that share a Redis server.

    A record holds the response's whole history. A conversation can therefore continue after its earlier
    responses have been deleted or evicted, and continuing it takes two reads however long it is.
    """

    def __init__(self, settings: ServerSettings) -> None:
        """Raises `SetupError` if the settings name a Redis server that cannot be used."""
        options = settings.response_store
        self.is_enabled = options.max_bytes > 0
        self._backend = _open_backend(settings)
        if not self.is_enabled:
            self._why_missing = "This server stores no responses."
        else:
            self._why_missing = "It was not stored, or it has been deleted or evicted, or it has expired."
            if not options.response_store_url:
                self._why_missing += (
                    " Or another router stored it: a store in memory belongs to one router or worker. To "
                    "share responses, start them all with the same --response-store-url "
                    "(router.responseStoreUrl in the Helm chart)."
                )

    async def check_writable(self) -> None:
        """Raises a 503 if the store is unreachable or full, before any GPU time is spent on a response."""
        await self._backend.check_writable()

    def check_size(self, input_items: Sequence[bytes]) -> None:
        """Raises a 413 if the input alone is too large for the store."""
        self._backend.check_size(sum(map(len, input_items)))

    async def save(self, response_id: str, response: Mapping[str, Any], input_items: Sequence[bytes]) -> None:
        """Stores a response object, whose `output` is a list and has no logprobs, with its expanded input."""
        record: Record = {
            "response": [to_json(response)],
            "input": input_items,
            "output": list(map(to_json, response["output"])),
        }
        await self._backend.write(response_id, record)

    async def load_input(
        self, previous_response_id: str | None, references: Mapping[int, str]
    ) -> StoredInput:
        """Reads a request's history, and the output items whose ids are the values of `references`."""
        history: list[bytes] = []
        if previous_response_id is not None:
            sections: tuple[Section, ...] = "input", "output"
            for section in sections:
                if (items := await self._read(previous_response_id, section)) is None:
                    message = f"Previous response with id {previous_response_id[:128]!r} not found."
                    message += f" {self._why_missing}"
                    raise ApiError(400, message, "previous_response_id", code="previous_response_not_found")
                history += items
        return StoredInput(history, await self._load_references(references))

    async def retrieve(self, response_id: str, query: Mapping[str, str], includes: Sequence[str]) -> bytes:
        """Answers `GET /v1/responses/{id}`. `includes` has the values of the query's `include`."""
        if query.get("stream", "false").lower() != "false":
            raise ApiError(400, "`stream` is not supported for a stored response", "stream")
        if "message.output_text.logprobs" in includes:
            raise ApiError(400, "`include` cannot ask for logprobs, because they are not stored", "include")
        return (await self._read_existing(response_id, "response"))[0]

    async def list_input_items(self, response_id: str, query: Mapping[str, str]) -> bytes:
        """Answers `GET /v1/responses/{id}/input_items`."""
        items = await self._read_existing(response_id, "input")
        if sum(map(len, items)) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(list_items, response_id, items, query)
        return list_items(response_id, items, query)

    async def delete(self, response_id: str) -> bytes:
        """Answers `DELETE /v1/responses/{id}`."""
        if not (_RESPONSE_ID.fullmatch(response_id) and await self._backend.delete(response_id)):
            raise self._not_found(response_id)
        return to_json({"id": response_id, "object": "response", "deleted": True})

    async def _load_references(self, references: Mapping[int, str]) -> dict[int, bytes]:
        known: dict[str, bytes] = {}  # the output items of the responses that have been read
        referenced, num_bytes = {}, 0
        for index, item_id in references.items():
            if item_id not in known and (response_id := response_id_of(item_id)):
                for item in await self._read(response_id, "output") or ():
                    known[str(msgspec.json.decode(item, type=_HasId).id)] = item
                await asyncio.sleep(0)  # the memory back end never yields to the streams
            if item_id not in known:
                message = f"Item with id {item_id[:128]!r} not found. {self._why_missing}"
                raise ApiError(404, message, f"input[{index}].id")
            referenced[index] = known[item_id]
            if (num_bytes := num_bytes + len(known[item_id])) > MAX_BODY_BYTES:
                raise _too_much_input(f"{MAX_BODY_BYTES} bytes")
        return referenced

    async def _read(self, response_id: str, section: Section) -> Sequence[bytes] | None:
        return await self._backend.read(response_id, section) if _RESPONSE_ID.fullmatch(response_id) else None

    async def _read_existing(self, response_id: str, section: Section) -> Sequence[bytes]:
        if (values := await self._read(response_id, section)) is None:
            raise self._not_found(response_id)
        return values

    def _not_found(self, response_id: str) -> ApiError:
        return ApiError(404, f"Response with id {response_id[:128]!r} not found. {self._why_missing}")


def _open_backend(settings: ServerSettings) -> StoreBackend:
    options = settings.response_store
    if (url := options.redis_url) is None:
        return MemoryBackend(options.max_bytes, options.response_store_ttl_secs)
    if not importlib.util.find_spec("redis"):
        raise SetupError('--response-store-url needs pip install ".[redis]" in the Twostroke folder')
    from .redis import RedisBackend

    return RedisBackend(url, settings)


def _too_much_input(limit: str) -> ApiError:
    message = f"`input` and the stored items that the request refers to exceed the limit of {limit}"
    return ApiError(400, message, "input")
