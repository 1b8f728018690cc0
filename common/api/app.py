"""Builds the FastAPI app that routers and workers share, with its model list, readiness, metrics and errors.

`router/app.py` and `worker/app.py` call `create_app` with their own `Backend`, and then add their own routes.
"""

import asyncio
import contextlib
import datetime
import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException

from ... import __version__
from ..config.server import ServerSettings
from ..observability.metrics import CONTENT_TYPE
from .backend import Backend, ServedModel
from .errors import ApiError, internal_error
from .http.body_budget import BodyBudget
from .http.drain import Drainer
from .http.middleware import BudgetedRoute, DrainableApp
from .http.request_log import RequestLog
from .http.response import StreamScheduler
from .images.loading import ImageLoader
from .inputs.request import adapter_in
from .responses.routes import add_store_routes
from .responses.store.responses import ResponseStore
from .routes import add_model_routes

# The garbage collector's first threshold must exceed the objects that one step's tokens allocate. Otherwise
# those objects are promoted and trigger full collections, which pause thousands of streams at once.
_GC_THRESHOLD = 20_000


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def create_app(
    backend: Backend,
    drainer: Drainer,
    request_log: RequestLog,
    settings: ServerSettings,
    background: Callable[[], Coroutine[None, None, None]],
    backend_metrics: Callable[[], Awaitable[Iterable[Metric]]],
    degradation: Callable[[str | None], str | None],
) -> FastAPI:
    """Creates the app. The caller adds `/health`.

    `background` runs for as long as the app does. `degradation` takes a model name, or None for all models.
    It returns why service is degraded, returns None if it is not, and raises a 503 if nothing can be served.
    """
    gc.set_threshold(_GC_THRESHOLD)
    created = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(background())
            yield
            task.cancel()
        await request_log.close()

    app = DrainableApp(title="Twostroke", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.stream_scheduler, app.state.drainer = StreamScheduler(), drainer
    app.state.body_budget = BodyBudget(int(10**6 * settings.images.image_memory_mb))
    app.state.image_loader, app.router.route_class = ImageLoader(settings), BudgetedRoute
    add_model_routes(app, backend, request_log)
    add_store_routes(app, ResponseStore(settings))

    def adapter_id(model: ServedModel, adapter: str) -> str:
        """Returns the adapter's name, or `MODEL:ADAPTER` if the name alone would select another model."""
        with contextlib.suppress(ApiError):
            if backend.model(adapter).name == model.name:
                return adapter
        return f"{model.name}:{adapter}"

    def model_card(model: ServedModel, adapter: str | None) -> dict[str, object]:
        """Describes a model in OpenAI's fields and, from `type` on, in Anthropic's."""
        name = adapter_id(model, adapter) if adapter else model.name
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "twostroke",
            "root": adapter or model.name,
            "parent": adapter and model.name,
            "max_model_len": model.context_length,
            "type": "model",
            "display_name": name,
            "created_at": datetime.datetime.fromtimestamp(created, datetime.UTC),
            "lifecycle": "active",
            "max_input_tokens": model.context_length - 1,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [model_card(each, adapter) for each in backend.models() for adapter in (None, *each.adapters)]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Describes the model or adapter that this name selects on the generation routes."""
        if not name:
            return await models()
        model = backend.model(name)
        return json_response(model_card(model, adapter_in(model, name)))

    @app.get("/ready")
    @app.get("/readiness")
    async def readiness(model: str | None = None) -> Response:
        """Returns 200 if some model can be served, or the one that `model` names."""
        drainer.check()
        cause = degradation(model)
        return json_response({"status": "degraded", "cause": cause} if cause else {"status": "ready"})

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(request_log.metrics.render(await backend_metrics()), media_type=CONTENT_TYPE)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        if error.status_code == 404:
            paths = (route.path_format for route in app.routes if isinstance(route, APIRoute))
            message += f"; the routes are {', '.join(dict.fromkeys(paths))}"
        elif error.headers and "Allow" in error.headers:
            message += f"; it takes {error.headers['Allow']}"
        response = ApiError(error.status_code, message).response(request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def report_bug(request: Request, error: Exception) -> Response:
        return internal_error(error).response(request.scope["path"])

    return app
