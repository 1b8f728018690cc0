"""The proxy's routes that need no pair: one worker answers, or all of them do."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import StreamReader, web

from ... import __version__
from ...common.api.errors import ApiError
from ...common.net.http_client import read_at_most
from ..routing.model_names import Scope
from ..workers.registry import flush_reply
from ..workers.worker import Worker
from .bodies import decoded, model_in, parse_fields, with_default_model
from .client_io import ClientDisconnectedError, cached_body, read_start, relay_large_reply, response_for_large
from .pool import Pool
from .relay import MAX_REPLY_BYTES, refusal_of

_ROUTES_WITH_LARGE_REPLIES = ("/embeddings", "/tokenize", "/detokenize")
# Each release of SGLang has at least one of a pair.
_OTHER_NAMES = {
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
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def from_prefill(self, request: web.Request) -> bytes:
        """Passes a request on to a prefill worker of the model that it names."""
        names = self._pool.names
        if request.method == "POST":
            return await self._ask_one(
                names.resolve(model_in(parse_fields(await cached_body(request)))), request
            )
        if name := request.match_info.get("name") or request.query.get("model"):
            return await self._ask_one(names.resolve(name), request)
        if len(names.listed()) <= 1:
            return await self._ask_one(names.groups()[0], request)
        replies = await self._ask_each_model(request)
        return (
            self._join_model_lists(replies) if request.path == "/v1/models" else next(iter(replies.values()))
        )

    async def _ask_each_model(self, request: web.Request) -> dict[str, bytes]:
        """The replies by served name. Raises the first model's error if no model answers."""
        names = self._pool.names

        async def reply_of(name: str) -> bytes | ApiError:
            try:
                return await self._ask_one(name, request)
            except ApiError as error:
                return error

        asked = [name for name in names.listed() if names.current_scope(name)] or names.listed()
        replies = dict(zip(asked, await asyncio.gather(*map(reply_of, asked)), strict=True))
        if answered := {name: reply for name, reply in replies.items() if isinstance(reply, bytes)}:
            return answered
        raise next(reply for reply in replies.values() if isinstance(reply, ApiError))

    def _join_model_lists(self, replies: dict[str, bytes]) -> bytes:
        """An adapter whose name alone does not settle a model is listed as `MODEL:ADAPTER`."""
        cards: dict[str, dict[str, Any]] = {}
        for name, reply in replies.items():
            try:
                listed = msgspec.json.decode(reply, type=_ModelList).data
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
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
        """Passes if a worker of each role does, for some model or for the one that `model` names."""
        names, name = self._pool.names, request.query.get("model")
        scopes = [names.resolve(name)] if name else names.groups()
        checks = [asyncio.create_task(self._check_generation(scope, request)) for scope in scopes]
        causes = []
        try:
            for check in asyncio.as_completed(checks):  # one stuck model must not delay the answer
                try:
                    return json_response({"status": "ok", "failed": await check})
                except ApiError as error:
                    causes.append(str(error))
        finally:
            for task in checks:
                task.cancel()
            await asyncio.gather(*checks, return_exceptions=True)
        raise ApiError(503, "; ".join(causes))

    async def _check_generation(self, scope: Scope, request: web.Request) -> dict[str, str]:
        """Returns the errors of the model's workers that failed. Raises a 503 if a whole role did."""
        answers = await self._ask_all(request, "GET", self._pool.names.workers_of(scope))
        failed = {
            worker.name: str(answer) for worker, answer in answers.items() if isinstance(answer, ApiError)
        }
        for role in ("prefill", "decode"):
            if all(worker.name in failed for worker in self._pool.usable(role, scope)):
                raise ApiError(503, f"no {role} worker makes tokens: {failed}")
        return failed

    async def server_info(self, request: web.Request) -> web.Response:
        body: dict[str, Any] = {"version": __version__, "prefill": [], "decode": [], "internal_states": []}
        for worker, answer in (await self._ask_all(request)).items():
            if isinstance(answer, bytes) and isinstance(info := decoded(answer), dict):
                # SGLang's workers list their keys among their settings.
                body[worker.role].append(_without_secrets(info))
        for info in body["decode"]:
            body["internal_states"] += info.get("internal_states", [])
        return json_response(body)

    async def flush_cache(self, request: web.Request) -> web.Response:
        answers = await self._ask_all(request)
        problems = {
            each.name: None if isinstance(said, bytes) else str(said) for each, said in answers.items()
        }
        return json_response(*flush_reply(problems))

    async def abort_request(self, request: web.Request) -> web.Response:
        for worker, answer in (await self._ask_all(request)).items():
            if isinstance(answer, ApiError) and not worker.problem:
                raise answer
        return web.Response()

    async def _ask_all(
        self, request: web.Request, method: str | None = None, among: list[Worker] | None = None
    ) -> dict[Worker, bytes | ApiError]:
        async def answer_of(worker: Worker) -> bytes | ApiError:
            try:
                return (
                    ApiError(503, worker.problem)
                    if worker.problem
                    else await self._ask(worker, request, method)
                )
            except ApiError as error:
                return error

        if method is None:
            await cached_body(request)  # once, for all
        workers = list(self._pool.workers if among is None else among)
        return dict(zip(workers, await asyncio.gather(*map(answer_of, workers)), strict=True))

    async def _ask(self, worker: Worker, request: web.Request, method: str | None = None) -> bytes:
        body, paths = None if method else await cached_body(request) or None, [request.rel_url.raw_path_qs]
        if body and request.path == "/v1/embeddings":
            fields = parse_fields(body)
            if self._pool.would_refuse_path(model_in(fields), worker):
                body = msgspec.json.encode(with_default_model(fields))
        if name := request.match_info.get("name"):  # as one segment, or `..` would lead to any route
            paths = [f"/v1/models/{quote(name, safe='', errors='replace')}"]
        paths += [_OTHER_NAMES[request.path]] if request.path in _OTHER_NAMES else []
        for path in paths:
            async with self._pool.call(
                worker, method or request.method, path, request.headers, [memoryview(body or b"")]
            ) as reply:
                if reply.status == 200:
                    return await _read_or_relay(request, reply.content)
                if reply.status != 404 or path == paths[-1]:
                    # An error in a local variable would make a cycle, which keeps the body in memory.
                    raise await refusal_of(worker, reply)
        raise AssertionError("the last path returns or raises")


class ReplyRelayed(Exception):
    """The worker's reply was too large to hold, and has been written to the client already."""

    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response


async def _read_or_relay(request: web.Request, content: StreamReader) -> bytes:
    start, is_all = await read_start(content)
    if is_all or not request.path.endswith(_ROUTES_WITH_LARGE_REPLIES):
        return start + await read_at_most(content, MAX_REPLY_BYTES)
    response = response_for_large()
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
