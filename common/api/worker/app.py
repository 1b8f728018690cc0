"""Builds a worker's HTTP app: the shared API over its engines, and the routes that describe it to routers."""

from collections.abc import Sequence
from urllib.parse import urlencode

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from ...auth.cluster_key import ClusterKeys
from ...auth.route_access import AccessPolicy
from ...auth.signed_http import reply_headers
from ...config.base import public_values
from ...config.server import ServerSettings
from ...protocol.worker_info import WorkerInfo
from ..app import create_app, json_response
from ..backend import count_tokens, internal_states
from ..errors import ApiError
from ..http.drain import Drainer
from ..http.middleware import AuthMiddleware
from ..http.request_log import RequestLog
from ..inputs.bootstrap_fields import MODEL_HEADER
from ..status_routes import GenerationProbe, add_status_routes, flush_all
from ..text.tokenizer import Tokenizer
from ..timeouts import with_timeouts
from .backend import EngineBackend

_DEFAULTS = ServerSettings()


def _model_header(info: WorkerInfo) -> str:
    is_explicit = "true" if info.is_name_explicit else "false"
    return urlencode({"served_model_name": info.served_model_name, "has_explicit_name": is_explicit})


def create_worker_app(
    infos: Sequence[WorkerInfo],
    host: str,
    tokenizer: Tokenizer,
    cluster_keys: ClusterKeys,
    settings: ServerSettings = _DEFAULTS,
) -> FastAPI:
    """Creates the app. `infos` describes each replica's engine, whose token socket is dialled at `host`."""
    common = {
        "dp_size": len(infos),
        "public_keys": cluster_keys.public_keys,
        "tokenizer_digest": tokenizer.digest,
    }
    infos = [msgspec.structs.replace(info, dp_rank=rank, **common) for rank, info in enumerate(infos)]
    request_log = RequestLog(settings.telemetry, "worker")
    backend = EngineBackend(infos, host, tokenizer, cluster_keys, request_log)
    engines = backend.engines
    probe = GenerationProbe(
        backend, lambda: count_tokens(engines, with_prompts=True), settings.health_generate_timeout
    )
    ranks, flags = {str(rank): engine for rank, engine in enumerate(engines)}, public_values(settings)

    def check_readiness(model: str | None) -> None:
        backend.model(model)

    async def check_generation(model: str | None) -> None:
        backend.check_health()
        await probe.check()

    drainer = Drainer(backend.drain)
    timed = with_timeouts(backend, settings)
    app = create_app(
        timed,
        drainer,
        request_log,
        settings,
        backend.stay_connected,
        backend.metrics,
        check_readiness,
    )
    app.add_middleware(AuthMiddleware, access=AccessPolicy(settings, cluster_keys))
    add_status_routes(app, backend, lambda: engines, check_generation)

    @app.get("/health")
    async def health() -> Response:
        """Returns 200 if every engine is alive and stepping."""
        backend.check_health()
        current = [engine.current_info for engine in engines]
        role_fields = {"role": current[0].role, "is_cordoned": any(info.is_cordoned for info in current)}
        response = json_response(
            drainer.health() | {name: value for name, value in role_fields.items() if value}
        )
        response.headers[MODEL_HEADER] = _model_header(infos[0])
        return response

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info(request: Request) -> Response:
        """Returns every setting except the keys, and the `WorkerInfo` of the replica that `dp_rank` names."""
        rank = request.query_params.get("dp_rank", "0")
        if rank not in ranks:
            raise ApiError(400, f"dp_rank must be from 0 to {len(infos) - 1}, not {rank[:20]!r}")
        info = ranks[rank].current_info
        more = {"max_req_input_len": info.context_length - 1, "internal_states": internal_states(engines)}
        body = msgspec.json.encode(flags | msgspec.to_builtins(info) | more)
        headers = reply_headers(cluster_keys, "/server_info", request.headers, body)
        return Response(body, headers=headers, media_type="application/json")

    @app.get("/tokenizer")
    async def tokenizer_snapshot() -> Response:
        """Returns the tokenizer and chat template that this worker loaded at start-up.

        Routers download it.
        """
        return Response(tokenizer.snapshot, media_type="application/json")

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    async def flush_cache(request: Request) -> Response:
        """Empties the prefix cache."""
        problems = [f"{name}: {why}" for name, why in (await flush_all(request, engines)).items() if why]
        if problems:
            return PlainTextResponse(f"The cache was not flushed. {'; '.join(problems)}\n", 400)
        return PlainTextResponse("Cache flushed.\n")

    return app
