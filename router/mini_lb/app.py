"""Builds the proxy's aiohttp app: its route table, and the middleware for authentication and draining."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from ...common.api.errors import MESSAGES_PATH, ApiError, headers_for
from ...common.api.http.body_budget import BodyBudget
from ...common.api.http.drain import Drainer
from ...common.api.http.json_encoding import to_json
from ...common.api.http.request_id import REQUEST_ID_HEADER, choose_request_id, request_id_headers
from ...common.api.http.request_log import RequestLog, RequestRecord
from ...common.api.responses.store.responses import ResponseStore
from ...common.auth.cluster_key import ClusterKeys
from ...common.auth.route_access import AccessPolicy
from ...common.config.router import RouterSettings
from ...common.observability.metrics import CONTENT_TYPE
from ..status.collector import StatusCollector
from ..status.page import PAGE, PAGE_HEADERS
from ..workers.kubernetes import with_discovery
from ..workers.registration import MAX_JOIN_BYTES, Membership
from .api_formats import ApiFormat, MessagesFormat
from .bodies import Fields, parse_fields
from .client_io import (
    ClientDisconnectedError,
    body_lease,
    json_stream_response,
    read_body,
    replace_body,
    write_to_client,
)
from .pool import Pool
from .relay import Relay, until_shutdown
from .responses import ResponsesFormat, store_routes
from .worker_routes import ReplyRelayed, WorkerRoutes, json_response

DRAINER = web.AppKey("drainer", Drainer)
_REQUEST_ID = web.RequestKey("request_id", str)


def create_proxy_app(settings: RouterSettings, cluster_keys: ClusterKeys) -> web.Application:
    """Creates the app.

    Run it with `handler_cancellation`, so that a client's disconnect reaches the workers.
    """
    pool, access = Pool(settings), AccessPolicy(settings, cluster_keys)
    request_log = RequestLog(settings.telemetry, "router")
    membership, workers, drainer = Membership(pool, access), WorkerRoutes(pool), Drainer()
    run_pool, body_budget, response_store = with_discovery(pool), BodyBudget(), ResponseStore(settings)

    def degradation(name: str | None = None) -> str | None:
        drainer.check()
        return pool.degradation(name)

    status_collector = StatusCollector(pool.workers, request_log, degradation)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.check(request.method, request.path, request.headers)
            with drainer.track_request(), body_lease(request, body_budget):
                return await handler(request)
        except web.HTTPException as error:
            cause = error.text if error.status == 413 else error.reason
            return _error_response(
                ApiError(error.status, f"{request.method} {request.path}: {cause}"), request.path
            )
        except ApiError as error:
            return _error_response(error, request.path)

    async def run_background_tasks(_: web.Application) -> AsyncIterator[None]:
        tasks = asyncio.gather(run_pool(), status_collector.run())
        yield
        tasks.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await tasks
        await request_log.close()

    async def api_format(request: web.Request, fields: Fields) -> ApiFormat:
        """Returns the format of the request's API, which may change `fields` for the workers."""
        if not request.path.startswith("/v1/responses"):
            return MessagesFormat() if request.path == MESSAGES_PATH else ApiFormat()
        api = ResponsesFormat(response_store)
        await api.expand(request, fields)
        return api

    async def generate(request: web.Request) -> web.StreamResponse:
        request_id = _request_id(request)
        record = RequestRecord(request_log, request.method, request.path, request.headers, request_id)
        status, cause, relay = 499, None, None
        try:
            drainer.check()
            trace_headers = {REQUEST_ID_HEADER: request_id} | (record.span.headers() if record.span else {})
            fields = parse_fields(await read_body(request))
            relay = Relay(pool, request, fields, trace_headers, await api_format(request, fields))
            return await relay.run(drainer)
        except (ApiError, web.HTTPException) as error:
            status, cause = error.status, str(error)
            raise
        finally:
            record.end(relay.status if relay else status, cause)

    async def from_prefill(request: web.Request) -> web.StreamResponse:
        if request.path == "/v1/embeddings":
            drainer.check()
        try:
            async with until_shutdown(drainer):
                body = await workers.from_prefill(request)
        except ReplyRelayed as relayed:
            return relayed.response
        response = json_stream_response(len(body))
        with contextlib.suppress(ClientDisconnectedError):
            await write_to_client(request, response, body, is_last=True)
        return response

    async def count_input_tokens(request: web.Request) -> web.StreamResponse:
        fields = parse_fields(await read_body(request))
        api = await api_format(request, fields)
        replace_body(request, to_json(fields))
        try:
            return await from_prefill(request)
        except ApiError as error:
            raise api.for_client(error) from None

    async def health(_: web.Request) -> web.Response:
        return json_response(drainer.health())

    async def readiness(request: web.Request) -> web.Response:
        cause = degradation(request.query.get("model"))
        return json_response({"status": "degraded", "cause": cause} if cause else {"status": "ready"})

    async def status_page(_: web.Request) -> web.Response:
        return web.Response(body=PAGE, headers=PAGE_HEADERS)

    async def status(_: web.Request) -> web.Response:
        return json_response(status_collector.report())

    async def report_metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=request_log.metrics.render(pool.metrics()), headers={"Content-Type": CONTENT_TYPE}
        )

    async def loads(_: web.Request) -> web.Response:
        return json_response({"workers": [{"worker": each.name, "load": each.load} for each in pool.workers]})

    async def list_workers(_: web.Request) -> web.Response:
        return json_response(pool.listing())

    async def one_worker(request: web.Request) -> web.Response:
        return json_response(membership.find(request.match_info["id"]).describe())

    async def add_worker(request: web.Request) -> web.Response:
        body = await request.read()
        return json_response(*await membership.join(request.path, request.headers, body, str(request.remote)))

    async def remove_worker(request: web.Request) -> web.Response:
        return json_response(membership.remove(request.match_info["id"]), 202)

    async def refuse_role_change(request: web.Request) -> web.Response:
        action = request.match_info["action"]
        raise ApiError(501, f"--mini-lb has no link to engines, so `{action}` needs a router without it")

    # Only `/workers` and `/register` use this limit.
    app = web.Application(middlewares=[admit], client_max_size=MAX_JOIN_BYTES)
    app[DRAINER] = drainer
    app.on_response_prepare.append(_add_request_id)
    app.cleanup_ctx.append(run_background_tasks)
    routes: list[tuple[str, str, Handler]] = [
        ("POST PUT", "/generate", generate),
        ("POST", "/v1/completions /v1/chat/completions /v1/responses /v1/messages", generate),
        ("POST", "/v1/responses/input_tokens", count_input_tokens),
        ("POST", "/v1/messages/count_tokens", from_prefill),
        ("POST", "/v1/embeddings /tokenize /detokenize /v1/tokenize /v1/detokenize", from_prefill),
        ("GET", "/v1/models /v1/models/{name:.+} /model_info /get_model_info", from_prefill),
        ("GET", "/server_info /get_server_info", workers.server_info),
        ("GET POST", "/health_generate", workers.health_generate),
        ("GET POST", "/flush_cache", workers.flush_cache),
        ("POST", "/abort_request", workers.abort_request),
        ("GET", "/health /liveness", health),
        ("GET", "/readiness /ready", readiness),
        ("GET", "/metrics", report_metrics),
        ("GET", "/status", status_page),
        ("GET", "/status.json", status),
        ("GET", "/get_loads", loads),
        ("GET", "/workers", list_workers),
        ("POST", "/workers /register", add_worker),
        ("GET", "/workers/{id:.+}", one_worker),
        ("DELETE", "/workers/{id:.+}", remove_worker),
        ("POST", "/workers/{id:.+}/{action:role|cordon|uncordon}", refuse_role_change),
    ]
    for methods, paths, handler in routes:
        app.add_routes(
            web.route(method, path, handler) for path in paths.split() for method in methods.split()
        )
    app.add_routes(store_routes(response_store))
    return app


def _request_id(request: web.Request) -> str:
    """Returns the request's id, which is chosen at the first call."""
    if _REQUEST_ID not in request:
        sent = request.headers.get(REQUEST_ID_HEADER, "")
        request[_REQUEST_ID] = choose_request_id(sent.encode(errors="surrogateescape"))
    return request[_REQUEST_ID]


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request_id_headers(request.path, _request_id(request)))


def _error_response(error: ApiError, path: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else headers_for(error.status)
    return web.Response(
        body=error.body(path), status=error.status, headers=headers, content_type="application/json"
    )
