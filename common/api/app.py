"""The routes that routers and workers share."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..metrics import CONTENT_TYPE, ApiMetrics
from .backend import Backend, ServedModel
from .errors import ApiError
from .exchange import CLIENT_LEFT, Exchange
from .jobs import Job, chat_job, completion_job, generate_job
from .json_body import read_body
from .replies import ChatReply, CompletionReply, GenerateReply, Reply

_MAX_INLINE_BYTES = 4096  # a larger body takes over a millisecond to tokenise, so a thread does it


def json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def create_app(
    backend: Backend,
    background: Callable[[], Coroutine[None, None, None]],
    backend_metrics: Callable[[], Awaitable[Iterable[Metric]]],
) -> FastAPI:
    """`background` runs for as long as the app does. The caller adds `/health`."""
    metrics = ApiMetrics()
    created = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(background())
            yield
            task.cancel()

    app = FastAPI(title="Twostroke", lifespan=lifespan, openapi_url=None)

    async def generation(
        request: Request, make_job: Callable[[bytes, ServedModel], Job], reply: type[Reply]
    ) -> Response:
        arrived_at = time.monotonic()
        try:
            body = await read_body(request)
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT.status, CLIENT_LEFT.message) from None
        if len(body) <= _MAX_INLINE_BYTES:
            job = make_job(body, backend.model())
        else:
            job = await asyncio.to_thread(make_job, body, backend.model())
        return Exchange(backend, metrics, job, reply, arrived_at)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generation(request, chat_job, ChatReply)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generation(request, completion_job, CompletionReply)

    @app.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        return await generation(request, generate_job, GenerateReply)

    def model_card() -> dict[str, object]:
        model = backend.model()
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "twostroke",
            "root": model.name,
            "parent": None,
            "max_model_len": model.context_length,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Any name finds the served model, as it does on the generation routes."""
        return json_response(model_card()) if name else await models()

    @app.get("/readiness")
    async def readiness() -> Response:
        backend.model()
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(metrics.render(await backend_metrics()), media_type=CONTENT_TYPE)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        if request.method != "GET":  # probes are not counted
            metrics.requests.labels(request.scope["path"], error.status).inc()
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        if error.status_code == 404:
            paths = (route.path_format for route in app.routes if isinstance(route, APIRoute))
            message += f"; the routes are {', '.join(paths)}"
        elif error.headers and "Allow" in error.headers:
            message += f"; it takes {error.headers['Allow']}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def report_bug(_: Request, error: Exception) -> Response:
        return ApiError(500, f"internal error ({type(error).__name__}); see the server's log").response()

    return app
