"""The proxy's routes that need no hand-off. Each is forwarded to one prefill worker, or to all workers."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import StreamReader, web

from ... import __version__
from ...common.api.errors import ApiError, first_success
from ...common.api.http.json_decoding import INVALID_JSON
from ...common.net.http_client import read_at_most
from ..routing.model_names import Scope
from ..workers.registry import flush_reply
from ..workers.worker import Worker
from .bodies import decoded, model_in, parse_fields, with_default_model
from .client_io import (
    ClientDisconnectedError,
    cached_body,
    json_stream_response,
    read_start,
    relay_large_reply,
)
from .pool import Pool
from .relay import MAX_REPLY_BYTES, error_from_reply

_ROUTES_WITH_LARGE_REPLIES = ("/embeddings", "/tokenize", "/detokenize")
# Each release of SGLang has at least one of these two spellings, so a 404 is retried with the other.
_ROUTE_ALIASES = {
    "/model_info": "/get_model_info",
    "/get_model_info": "/model_info",
    "/server_info": "/get_server_info",
    "/get_server_info": "/server_info",
}


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


class WorkerRoutes:
    """Handles the routes of `--mini-lb` that need no hand-off, by forwarding them to workers."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def from_prefill(self, request: web.Request) -> bytes:
        """Forwards a request to a prefill worker of the model that it names, and returns the reply."""
        names = self._pool.names
        if request.method == "POST":
            name = model_in(parse_fields(await cached_body(request)))
            return await self._ask_one(names.resolve(name), request)
        if name := request.match_info.get("name") or request.query.get("model"):
            return await self._ask_one(names.resolve(name), request)
        if len(names.listed()) <= 1:
            return await self._ask_one(names.groups()[0], request)
        replies = await self._ask_each_model(request)
        first_reply = next(iter(replies.values()))
        return self._join_model_lists(replies) if request.path == "/v1/models" else first_reply

    async def _ask_each_model(self, request: web.Request) -> dict[str, bytes]:
        """Returns one response for each served name. Raises the first model's error if no model answers."""
        names = self._pool.names

        asked = [name for name in names.listed() if names.current_scope(name)] or names.listed()
        calls = (_reply_or_error(self._ask_one(name, request)) for name in asked)
        replies = dict(zip(asked, await asyncio.gather(*calls), strict=True))
        if answered := {name: reply for name, reply in replies.items() if isinstance(reply, bytes)}:
            return answered
        raise next(reply for reply in replies.values() if isinstance(reply, ApiError))

    def _join_model_lists(self, replies: dict[str, bytes]) -> bytes:
        """Merges `/v1/models` responses. An adapter whose name is ambiguous is listed as `MODEL:ADAPTER`."""
        cards: dict[str, dict[str, Any]] = {}
        for name, reply in replies.items():
            try:
                listed = msgspec.json.decode(reply, type=_ModelList).data
            except INVALID_JSON as error:
                raise ApiError(502, f"a worker of {name!r} gives no list of models: {error}") from None
            for card in listed:
                if card.get("parent") and not self._leads_to(str(card.get("id")), name):
                    card["id"] = f"{card['parent']}:{card.get('id')}"
                cards.setdefault(str(card.get("id")), card)
        return msgspec.json.encode({"object": "list", "data": list(cards.values())})

    def _leads_to(self, asked: str, name: str) -> bool:
        try:
            return self._pool.names.resolve(asked) in (name, None)
        except ApiError:
            return False

    async def _ask_one(self, scope: Scope, request: web.Request) -> bytes:
        """Forwards a request to one prefill worker, and tries another if that one is draining."""
        drained: set[Worker] = set()
        while True:
            worker = self._pool.choose_prefill(scope)
            worker.load += 1
            try:
                return await self._ask(worker, request)
            except ApiError as error:
                if worker in drained or not await self._pool.is_caused_by_drain(error, worker):
                    raise
                drained.add(worker)
            finally:
                worker.load -= 1

    async def health_generate(self, request: web.Request) -> web.Response:
        """Returns 200 if a worker of each role generates a token, for some model or for the one named."""
        names, name = self._pool.names, request.query.get("model")
        scopes = [names.resolve(name)] if name else names.groups()
        failed = await first_success(self._check_generation(scope, request) for scope in scopes)
        return json_response({"status": "ok", "failed": failed})

    async def _check_generation(self, scope: Scope, request: web.Request) -> dict[str, str]:
        """Returns the errors of the model's failed workers. Raises a 503 if all workers of a role failed."""
        replies = await self._ask_all(request, "GET", self._pool.names.workers_of(scope))
        failed = {worker.name: str(reply) for worker, reply in replies.items() if isinstance(reply, ApiError)}
        for role in ("prefill", "decode"):
            if all(worker.name in failed for worker in self._pool.usable(role, scope)):
                raise ApiError(503, f"no {role} worker makes tokens: {failed}")
        return failed

    async def server_info(self, request: web.Request) -> web.Response:
        body: dict[str, Any] = {"version": __version__, "prefill": [], "decode": [], "internal_states": []}
        for worker, reply in (await self._ask_all(request)).items():
            if isinstance(reply, bytes) and isinstance(info := decoded(reply), dict):
                # SGLang's workers list their keys among their settings.
                body[worker.role].append(_without_secrets(info))
        for info in body["decode"]:
            body["internal_states"] += info.get("internal_states", [])
        return json_response(body)

    async def flush_cache(self, request: web.Request) -> web.Response:
        replies = await self._ask_all(request)
        problems = {
            each.name: None if isinstance(reply, bytes) else str(reply) for each, reply in replies.items()
        }
        return json_response(*flush_reply(problems))

    async def abort_request(self, request: web.Request) -> web.Response:
        for worker, reply in (await self._ask_all(request)).items():
            if isinstance(reply, ApiError) and not worker.problem:
                raise reply
        return web.Response()

    async def _ask_all(
        self, request: web.Request, method: str | None = None, among: list[Worker] | None = None
    ) -> dict[Worker, bytes | ApiError]:
        """Forwards a request to every worker, or sends a bodiless one if `method` is given."""

        async def reply_of(worker: Worker) -> bytes | ApiError:
            if worker.problem:
                return ApiError(503, worker.problem)
            return await _reply_or_error(self._ask(worker, request, method))

        if method is None:
            await cached_body(request)  # the body is read once, before the concurrent calls
        workers = list(self._pool.workers if among is None else among)
        return dict(zip(workers, await asyncio.gather(*map(reply_of, workers)), strict=True))

    async def _ask(self, worker: Worker, request: web.Request, method: str | None = None) -> bytes:
        body, paths = None if method else await cached_body(request) or None, [request.rel_url.raw_path_qs]
        if body and request.path == "/v1/embeddings":
            fields = parse_fields(body)
            if self._pool.would_refuse_path(model_in(fields), worker):
                body = msgspec.json.encode(with_default_model(fields))
        if name := request.match_info.get("name"):  # is quoted as one segment, or `..` could reach any route
            paths = [f"/v1/models/{quote(name, safe='', errors='replace')}"]
        paths += [_ROUTE_ALIASES[request.path]] if request.path in _ROUTE_ALIASES else []
        for path in paths:
            async with self._pool.call(
                worker, method or request.method, path, request.headers, [memoryview(body or b"")]
            ) as reply:
                if reply.status == 200:
                    return await _read_or_relay(request, reply.content)
                if reply.status != 404 or path == paths[-1]:
                    # An error in a local variable would make a cycle, which keeps the body in memory.
                    raise await error_from_reply(worker, reply)
        raise AssertionError("the last path returns or raises")


class ReplyRelayed(Exception):
    """The worker's response was too large to buffer, and has already been written to the client."""

    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response


async def _reply_or_error(call: Awaitable[bytes]) -> bytes | ApiError:
    try:
        return await call
    except ApiError as error:
        return error


async def _read_or_relay(request: web.Request, content: StreamReader) -> bytes:
    start, is_all = await read_start(content)
    if is_all or not request.path.endswith(_ROUTES_WITH_LARGE_REPLIES):
        return start + await read_at_most(content, MAX_REPLY_BYTES)
    response = json_stream_response()
    with contextlib.suppress(ClientDisconnectedError):
        await relay_large_reply(request, response, start, content)
    raise ReplyRelayed(response)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if not isinstance(value, dict):
        return value
    secret = ("_key", "_keys", "_password")
    return {name: _without_secrets(each) for name, each in value.items() if not name.endswith(secret)}
