"""SGLang's routes for health, model information and load, which routers and workers share.

`GenerationProbe` is the check behind `/health_generate`.
"""

import asyncio
import datetime
import secrets
from collections.abc import Awaitable, Callable, Sequence

from fastapi import FastAPI, Request, Response

from ... import __version__
from ..protocol.engine import Sampling, Submit, TokenEvent
from .app import json_response
from .backend import Backend, EngineView, ServedModel
from .errors import ApiError

MAX_FLUSH_TIMEOUT_S = 600
_MIN_FLUSH_TIMEOUT_S = 1  # a request's pages stay held for a moment after its response has ended


def add_status_routes(
    app: FastAPI,
    backend: Backend,
    engines: Callable[[], Sequence[EngineView]],
    check_generation: Callable[[str | None], Awaitable[None]],
) -> None:
    """Adds the routes. `engines()` must return at least one engine while the backend can serve a model."""

    async def loads() -> list[dict[str, int | float | str]]:
        found = await asyncio.gather(*(engine.load() for engine in engines()))
        if not any(found):  # an empty list would look like an idle server, and attract requests
            raise ApiError(503, "no engine is reachable, so the load is unknown")
        return [load for load in found if load]

    @app.get("/liveness")
    async def liveness() -> Response:
        """Returns 200 as long as the process responds."""
        return json_response({"status": "ok"})

    @app.get("/health_generate")
    @app.post("/health_generate")
    async def health_generate(model: str | None = None) -> Response:
        """Returns 200 if some model, or the one that `model` names, can generate a token."""
        await check_generation(model)
        return json_response({"status": "ok"})

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info(model: str | None = None) -> Response:
        """Describes the model that `model` names, or else the first of `/v1/models`."""
        name = (backend.model(model) if model else backend.models()[0]).name
        info = next(engine.info for engine in engines() if engine.info.served_model_name == name)
        return json_response(
            {
                "model_path": info.model_path,
                "tokenizer_path": info.tokenizer_path,
                "served_model_name": name,
                "is_generation": True,
                "has_image_understanding": False,
                "has_audio_understanding": False,
                "preferred_sampling_params": None,
                "weight_version": "default",
                "disaggregation_mode": backend.role or "null",
            }
        )

    @app.get("/get_load")
    async def get_load() -> Response:
        """Returns the load of each engine."""
        return json_response(await loads())

    @app.get("/v1/loads")
    async def v1_loads() -> Response:
        now = datetime.datetime.now(datetime.UTC)
        return json_response({"timestamp": now, "version": __version__, "loads": await loads()})

    @app.get("/get_loads")
    async def get_loads() -> Response:
        """Returns the number of tokens in each engine's KV cache."""
        workers = [{"worker": load["worker"], "load": load["num_tokens"]} for load in await loads()]
        return json_response({"workers": workers})


async def flush_all(request: Request, engines: Sequence[EngineView]) -> dict[str, str | None]:
    """Flushes the engines' prefix caches. Returns each engine's name, with the reason if its flush failed."""
    text = request.query_params.get("timeout", "0")
    try:
        if not 0 <= (timeout_s := float(text)) <= MAX_FLUSH_TIMEOUT_S:
            raise ValueError
    except ValueError:
        message = f"timeout must be from 0 to {MAX_FLUSH_TIMEOUT_S} seconds, not {text[:20]!r}"
        raise ApiError(400, message, "timeout") from None
    problems = await asyncio.gather(
        *(engine.flush(max(timeout_s, _MIN_FLUSH_TIMEOUT_S)) for engine in engines)
    )
    return {engine.name: problem for engine, problem in zip(engines, problems, strict=True)}


_PROGRESS_INTERVAL_S = 1.0


class GenerationProbe:
    """Checks that a backend generates tokens, by submitting a request for one token.

    On a busy server that request has to queue, so progress on other requests passes the check too. `progress`
    returns a token count that grows only if the whole path works. `model` returns the model to probe, where
    the backend has several.
    """

    def __init__(
        self,
        backend: Backend,
        progress: Callable[[], Awaitable[int]],
        timeout_s: float,
        model: Callable[[], ServedModel | None] = lambda: None,
    ) -> None:
        self._model = model
        self._backend = backend
        self._progress = progress
        self._timeout_s = timeout_s
        self._run: asyncio.Task[str | None] | None = None

    async def check(self) -> None:
        """Raises a 503 if the check fails.

        Concurrent callers share one request, since the route needs no key.
        """
        if self._run is None or self._run.done():
            self._run = asyncio.create_task(self._problem())
        if problem := await asyncio.shield(self._run):
            raise ApiError(503, problem)

    async def _problem(self) -> str | None:
        """Returns why no token was generated, or None if one was."""
        request = Submit(f"probe-{secrets.token_hex(8)}", [0], Sampling(max_new_tokens=1), is_probe=True)
        events: asyncio.Queue[TokenEvent] = asyncio.Queue()
        try:
            async with asyncio.timeout(self._timeout_s):
                before = await self._progress()
                try:
                    self._backend.submit(request, events.put_nowait, self._model())
                except ApiError as error:
                    if error.status != 429:
                        raise
                while True:
                    try:
                        failure = (await asyncio.wait_for(events.get(), _PROGRESS_INTERVAL_S)).failure
                    except TimeoutError:
                        if await self._progress() > before:
                            return None
                    else:
                        if failure is None or failure.status != 429:
                            return failure.message if failure else None
        except TimeoutError:
            return f"no token came within --health-generate-timeout {self._timeout_s:g}"
        except ApiError as error:
            return str(error)
        finally:
            self._backend.cancel(request.request_id)
