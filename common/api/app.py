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

from ... import __version__
from ..metrics import CONTENT_TYPE, ApiMetrics
from .backend import Backend
from .errors import ApiError
from .model_routes import add_model_routes
from .turns import Turns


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

    app = FastAPI(title="Twostroke", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.turns = Turns()
    add_model_routes(app, backend, metrics)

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
    async def refuse(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        if error.status_code == 404:
            paths = (route.path_format for route in app.routes if isinstance(route, APIRoute))
            message += f"; the routes are {', '.join(dict.fromkeys(paths))}"
        elif error.headers and "Allow" in error.headers:
            message += f"; it takes {error.headers['Allow']}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def report_bug(_: Request, error: Exception) -> Response:
        return ApiError(500, f"internal error ({type(error).__name__}); see the server's log").response()

    return app
