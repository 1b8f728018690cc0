"""A worker's own HTTP port: the API over that worker's engine, which runs each request whole."""

import asyncio
from collections.abc import Iterable

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client.core import Metric

from ..address import Address
from ..challenge import reply_headers
from ..engine_client import EngineClient
from ..messages import PING_INTERVAL_S, Cancel, Failure, Sampling, Submit, TokenEvent, WorkerInfo
from ..metrics import engine_metrics
from ..trust import Trust
from .app import create_app, json_response
from .backend import Listener, ServedModel
from .errors import ApiError
from .tokenizer import Tokenizer

_SILENCE_S = 5.0


class EngineBackend:
    def __init__(self, info: WorkerInfo, engine: Address, tokenizer: Tokenizer, trust: Trust) -> None:
        self._model = ServedModel.of(info, tokenizer)
        self._engine = engine
        self._boot_id = info.boot_id
        self._credentials = trust.credentials_for(trust.public_keys)
        self._client = EngineClient(self._take_events, self._take_health, _SILENCE_S)
        self._problem: str | None = "the engine has not answered yet"
        self._listeners: dict[str, Listener] = {}

    def model(self) -> ServedModel:
        if self._problem:
            raise ApiError(503, self._problem)
        return self._model

    def submit(self, request_id: str, prompt: list[int], sampling: Sampling, listener: Listener) -> None:
        self.model()
        self._listeners[request_id] = listener
        self._client.send(Submit(request_id, prompt, sampling))

    def cancel(self, request_id: str) -> None:
        if self._listeners.pop(request_id, None):
            self._client.send(Cancel(request_id))

    async def stay_connected(self) -> None:
        while True:
            await self._client.run(self._engine, self._boot_id, self._credentials)
            await asyncio.sleep(PING_INTERVAL_S)

    async def metrics(self) -> Iterable[Metric]:
        return engine_metrics(await self._client.fresh_stats())

    def _take_events(self, events: list[TokenEvent]) -> None:
        for event in events:
            if listener := self._listeners.get(event.request_id):
                if event.finish or event.failure:
                    del self._listeners[event.request_id]
                listener(event)

    def _take_health(self, problem: str | None) -> None:
        self._problem = problem
        if problem:
            for request_id, listener in list(self._listeners.items()):
                self.cancel(request_id)
                listener(TokenEvent(request_id, 0, 0, None, failure=Failure(503, problem)))


def create_worker_app(info: WorkerInfo, engine: Address, tokenizer: Tokenizer, trust: Trust) -> FastAPI:
    """`engine` is the token socket to dial."""
    backend = EngineBackend(info, engine, tokenizer, trust)
    app = create_app(backend, backend.stay_connected, backend.metrics)

    @app.get("/health")
    async def health() -> Response:
        backend.model()
        return json_response({"status": "ok"})

    @app.get("/server_info")
    async def server_info(request: Request) -> Response:
        body = msgspec.json.encode(msgspec.structs.replace(info, public_keys=trust.public_keys))
        headers = reply_headers(trust, "/server_info", request.headers, body)
        return Response(body, headers=headers, media_type="application/json")

    return app
