"""The proxy's routes that need no pair: one worker answers, or all of them do."""

import asyncio
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from ... import __version__
from ...common.api.errors import ApiError
from ...common.http_client import read_at_most
from ..flush_reply import flush_reply
from ..workers import Worker
from .bodies import decoded
from .pool import Pool
from .relay import MAX_REPLY_BYTES, refusal_of

# Each release of SGLang has at least one of a pair.
_OTHER_NAMES = {
    "/model_info": "/get_model_info",
    "/get_model_info": "/model_info",
    "/server_info": "/get_server_info",
    "/get_server_info": "/server_info",
}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


class WorkerRoutes:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def from_prefill(self, request: web.Request) -> bytes:
        turned_away: set[Worker] = set()
        while True:
            worker = self._pool.choose("prefill")
            worker.load += 1
            try:
                return await self._ask(worker, request)
            except ApiError as error:
                if worker in turned_away or not await self._pool.is_due_to_a_drain(error, worker):
                    raise
                turned_away.add(worker)
            finally:
                worker.load -= 1

    async def health_generate(self, request: web.Request) -> web.Response:
        """Passes if a worker of each role does."""
        answers = await self._ask_all(request, "GET")
        failed = {
            worker.name: str(answer) for worker, answer in answers.items() if isinstance(answer, ApiError)
        }
        for role in ("prefill", "decode"):
            if all(worker.name in failed for worker in self._pool.usable(role)):
                raise ApiError(503, f"no {role} worker makes tokens: {failed}")
        return json_response({"status": "ok", "failed": failed})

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
        status, body = flush_reply(problems)
        return json_response(body, status)

    async def abort_request(self, request: web.Request) -> web.Response:
        for worker, answer in (await self._ask_all(request)).items():
            if isinstance(answer, ApiError) and not worker.problem:
                raise answer
        return web.Response()

    async def _ask_all(
        self, request: web.Request, method: str | None = None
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

        await request.read()  # once, for all
        workers = list(self._pool.workers)
        return dict(zip(workers, await asyncio.gather(*map(answer_of, workers)), strict=True))

    async def _ask(self, worker: Worker, request: web.Request, method: str | None = None) -> bytes:
        body, paths = None if method else await request.read() or None, [request.rel_url.raw_path_qs]
        if name := request.match_info.get("name"):  # as one segment, or `..` would lead to any route
            paths = [f"/v1/models/{quote(name, safe='', errors='replace')}"]
        paths += [_OTHER_NAMES[request.path]] if request.path in _OTHER_NAMES else []
        for path in paths:
            async with self._pool.call(
                worker, method or request.method, path, request.headers, body
            ) as reply:
                if reply.status == 200:
                    return await read_at_most(reply.content, MAX_REPLY_BYTES)
                refusal = await refusal_of(worker, reply)
            if refusal.status != 404:
                break
        raise refusal


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if not isinstance(value, dict):
        return value
    secret = ("_key", "_keys", "_password")
    return {name: _without_secrets(each) for name, each in value.items() if not name.endswith(secret)}
