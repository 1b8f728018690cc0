"""A worker's own HTTP port: the API over that worker's engines, and what the worker says about itself."""

from collections.abc import Sequence

import msgspec
from fastapi import FastAPI, Request, Response

from ..challenge import reply_headers
from ..messages import WorkerInfo
from ..trust import Trust
from .app import create_app, json_response
from .engine_backend import EngineBackend
from .errors import ApiError
from .tokenizer import Tokenizer


def create_worker_app(infos: Sequence[WorkerInfo], host: str, tokenizer: Tokenizer, trust: Trust) -> FastAPI:
    """Takes what each replica's engine says of itself, and the host at which to dial their token sockets."""
    backend = EngineBackend(infos, host, tokenizer, trust)
    app = create_app(backend, backend.stay_connected, backend.metrics)
    descriptions = {
        str(rank): msgspec.json.encode(
            msgspec.structs.replace(info, dp_size=len(infos), dp_rank=rank, public_keys=trust.public_keys)
        )
        for rank, info in enumerate(infos)
    }

    @app.get("/health")
    async def health() -> Response:
        backend.check_health()
        return json_response({"status": "ok"})

    @app.get("/server_info")
    async def server_info(request: Request) -> Response:
        rank = request.query_params.get("dp_rank", "0")
        if (body := descriptions.get(rank)) is None:
            raise ApiError(400, f"dp_rank must be from 0 to {len(infos) - 1}, not {rank[:20]!r}")
        headers = reply_headers(trust, "/server_info", request.headers, body)
        return Response(body, headers=headers, media_type="application/json")

    return app
