"""Runs real routers and worker APIs on threads of the test's process, in front of fake engines."""

import asyncio
import concurrent.futures
import contextlib
import functools
import http.client
import json
import os
import threading
from types import SimpleNamespace

import uvloop
from aiohttp import web

from twostroke.common.api.text.tokenizer import load_tokenizer
from twostroke.common.api.worker.app import create_worker_app
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.router import RouterSettings, WorkerUrl
from twostroke.common.config.server import ServerSettings
from twostroke.common.net.address import Address, PortRange, listen
from twostroke.deploy.server.http import serving
from twostroke.deploy.server.mini_lb import serving_proxy
from twostroke.router.app import create_router_app
from twostroke.router.mini_lb.app import create_proxy_app

from .fake_engine import FakeEngine
from .processes import open_request, post_json, readiness_of, stream_events, wait_until

cached_tokenizer = functools.cache(load_tokenizer)


class AppServer:
    """Serves an ASGI or aiohttp app on a thread, with the same server code as the commands."""

    def __init__(self, app, host="127.0.0.1", port=0, settings=None):
        settings = settings or ServerSettings()
        listener = listen(host, PortRange(port, port), "--port")
        self.address = Address(host, listener.getsockname()[1])
        self.url = f"{settings.scheme}://{self.address}"
        self._app = app
        self._closing = concurrent.futures.Future()
        serve = serving_proxy if isinstance(app, web.Application) else serving

        async def run():
            self._loop = asyncio.get_running_loop()
            with listener:
                async with serve(app, listener, settings):
                    await asyncio.wrap_future(self._closing)

        self._thread = threading.Thread(target=uvloop.run, args=(run(),), daemon=True)
        self._thread.start()

    def begin_closing(self):
        if not self._closing.done():
            self._closing.set_result(None)

    def close(self):
        self.begin_closing()
        self._thread.join()

    def drain(self):
        """Begins a worker's drain, and returns a future for its end."""
        ending = asyncio.run_coroutine_threadsafe(self._app.state.drainer.drain(), self._loop)
        wait_until(lambda: self._app.state.drainer.is_draining)
        return ending

    def wait_ready(self):
        wait_until(lambda: readiness_of(self.url) == "ready", what=f"{self.url} to be ready")
        return self

    def post(self, path, body):
        return post_json(self.url + path, body)

    def call(self, method, path, body=None, key=None):
        """Returns the status and the answer, which is decoded if it is JSON."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with PendingRequest(self.address, path, b"" if body is None else body, headers, method) as request:
            if "json" in request.response.headers.get("content-type", ""):
                return request.result()
            return request.response.status, request.response.read().decode()

    def stream(self, path, body):
        """Returns all events of a streamed reply, and checks that it ends with `[DONE]`."""
        with open_request(self.url + path, body | {"stream": True}, timeout_s=30) as response:
            assert response.status == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            lines = response.readlines()
        assert lines[-2:] == [b"data: [DONE]\n", b"\n"]
        return list(stream_events(lines))

    def begin(self, path, body, headers=None):
        """Sends a request without waiting for its answer."""
        return PendingRequest(self.address, path, body, headers or {})


class PendingRequest(contextlib.AbstractContextManager):
    """An HTTP request that has been sent and not yet read. Leaving the block disconnects."""

    def __init__(self, address, path, body, headers, method="POST"):
        self._connection = http.client.HTTPConnection(address.host, address.port, timeout=30)
        self._connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)

    def __exit__(self, *_):
        self._connection.close()

    @functools.cached_property
    def response(self):
        return self._connection.getresponse()

    def result(self):
        return self.response.status, json.load(self.response)

    def next_event(self):
        """Returns the next server-sent event, or None for `[DONE]`."""
        while (line := self.response.readline()) == b"\n":
            pass
        return None if line == b"data: [DONE]\n" else json.loads(line.removeprefix(b"data: "))


def _replica_fields(role, rank):
    return {"disaggregation_bootstrap_port": 8998 + rank} if role == "prefill" else {}


class FakeWorker(AppServer):
    """A worker's real HTTP API in front of one `FakeEngine` for each replica."""

    def __init__(self, tokenizer, role, host, port, cluster_keys, dp_size, settings, info):
        info = {"tokenizer_path": tokenizer} | info
        self.engines = [
            FakeEngine(role, host, cluster_keys, **_replica_fields(role, rank) | info)
            for rank in range(dp_size)
        ]
        self.engine = self.engines[0]
        infos = [engine.info for engine in self.engines]
        own = info["tokenizer_path"]  # a test may edit a folder of its own, so that is read anew
        is_own = own != tokenizer and os.path.isdir(own)
        loaded = load_tokenizer(own) if is_own else cached_tokenizer(tokenizer)
        app = create_worker_app(infos, host, loaded, cluster_keys, settings)
        super().__init__(app, host, port, settings)

    def close(self):
        for engine in self.engines:
            engine.close()
        super().close()


class FakeSglangWorker(AppServer):
    """Imitates an SGLang worker. /health returns `health`, and other routes `await answer(request)`."""

    def __init__(self, host, port):
        self.health = 200  # None never answers
        self.answer = None
        self.posts = []  # the path, the headers, the body and the connection of each
        self.disconnects = 0
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        super().__init__(app, host, port)

    async def _handle(self, request):
        if request.path == "/health":
            return web.Response(status=self.health or await asyncio.Future())
        if request.method == "POST":
            body, peer = await request.read(), request.transport.get_extra_info("peername")
            self.posts.append(
                SimpleNamespace(path=request.path, headers=request.headers, body=body, peer=peer)
            )
        try:
            return await self.answer(request) if self.answer else web.Response(status=404)
        except asyncio.CancelledError:
            self.disconnects += 1
            raise


class FakeServers(contextlib.ExitStack):
    """Starts servers, and stops them all at the end of the block."""

    def __init__(self, tokenizer):
        super().__init__()
        self._tokenizer = tokenizer
        self._servers = []

    def __exit__(self, *error):
        for server in self._servers:  # uvicorn pauses as it shuts down, which they can do together
            server.begin_closing()
        return super().__exit__(*error)

    def worker(
        self, role="null", host="127.0.0.1", port=0, cluster_keys=NO_KEY, dp_size=1, settings=None, **info
    ):
        """Starts a worker. `info` overrides fields of its `WorkerInfo`, and `settings` of its settings."""
        return self._own(
            FakeWorker(
                self._tokenizer,
                role,
                host,
                port,
                cluster_keys,
                dp_size,
                ServerSettings(**settings or {}),
                info,
            )
        )

    def router(
        self, prefill, decode, host="127.0.0.1", cluster_keys=NO_KEY, port=0, listed_host=None, **settings
    ):
        """Starts a router over workers, each a server or a `WorkerUrl`. `listed_host` overrides --host.

        Every prompt is handed off unless `local_prefill_tokens` is given. None selects the usual default.
        """
        settings.setdefault("local_prefill_tokens", 0)

        def urls(workers):
            return tuple(w if isinstance(w, WorkerUrl) else WorkerUrl(url=w.url) for w in workers)

        settings = RouterSettings(
            host=listed_host or host, prefill=urls(prefill), decode=urls(decode), **settings
        )
        app = (create_proxy_app if settings.mini_lb else create_router_app)(settings, cluster_keys)
        return self._own(AppServer(app, host, port, settings))

    def sglang_worker(self, host="127.0.0.1", port=0):
        return self._own(FakeSglangWorker(host, port))

    def _own(self, server):
        self._servers.append(server)
        return self.enter_context(contextlib.closing(server))


def next_submit(engine, seen=0):
    """Waits until the engine has received more than `seen` requests, and returns the next one."""
    return wait_until(lambda: engine.submits[seen:], what="a Submit")[0]
