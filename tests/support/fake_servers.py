"""Real routers and worker APIs on threads of the test's process, in front of fake engines."""

import contextlib
import functools
import http.client
import json
import threading

import uvicorn

from twostroke.common.address import Address, PortRange, listen
from twostroke.common.api.tokenizer import load_tokenizer
from twostroke.common.api.worker import create_worker_app
from twostroke.common.settings import RouterSettings, ServerSettings, WorkerUrl
from twostroke.common.trust import NO_KEY
from twostroke.router.app import create_router_app

from .fake_engine import FakeEngine
from .processes import open_request, post_json, status_of, stream_events, wait_until

cached_tokenizer = functools.cache(load_tokenizer)


class AppServer:
    def __init__(self, app, host="127.0.0.1", port=0):
        listener = listen(host, PortRange(port, port), "--port")
        self.address = Address(host, listener.getsockname()[1])
        self.url = self.address.url
        config = uvicorn.Config(
            app, loop="uvloop", http="httptools", ws="none", log_config=None, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()

    def wait_ready(self):
        wait_until(lambda: status_of(f"{self.url}/readiness") == 200, what=f"{self.url} to be ready")
        return self

    def post(self, path, body):
        return post_json(self.url + path, body, timeout_s=30)

    def call(self, method, path, body=None, key=None):
        """Returns the status and the answer, which is decoded if it is JSON."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with PendingRequest(self.address, path, b"" if body is None else body, headers, method) as request:
            if "json" in request.response.headers.get("content-type", ""):
                return request.result()
            return request.response.status, request.response.read().decode()

    def stream(self, path, body):
        """All the events of a streamed answer, which must end with `[DONE]`."""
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
    """Leaving the block disconnects."""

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
        """None stands for `[DONE]`."""
        while (line := self.response.readline()) == b"\n":
            pass
        return None if line == b"data: [DONE]\n" else json.loads(line.removeprefix(b"data: "))


def _of_replica(role, rank):
    return {"disaggregation_bootstrap_port": 8998 + rank} if role == "prefill" else {}


class FakeWorker(AppServer):
    def __init__(self, tokenizer, role, host, port, trust, dp_size, settings, info):
        info = {"tokenizer_path": tokenizer} | info
        self.engines = [
            FakeEngine(role, host, trust, **_of_replica(role, rank) | info) for rank in range(dp_size)
        ]
        self.engine = self.engines[0]
        infos = [engine.info for engine in self.engines]
        app = create_worker_app(infos, host, cached_tokenizer(tokenizer), trust, ServerSettings(**settings))
        super().__init__(app, host, port)

    def close(self):
        for engine in self.engines:
            engine.close()
        super().close()


class FakeServers(contextlib.ExitStack):
    """Starts servers, and stops them all at the end of the block."""

    def __init__(self, tokenizer):
        super().__init__()
        self._tokenizer = tokenizer

    def worker(self, role="null", host="127.0.0.1", port=0, trust=NO_KEY, dp_size=1, settings=None, **info):
        """`info` replaces fields of the worker's `WorkerInfo`, and `settings` those of its settings."""
        return self._own(FakeWorker(self._tokenizer, role, host, port, trust, dp_size, settings or {}, info))

    def router(self, prefill, decode, host="127.0.0.1", trust=NO_KEY, **settings):
        """Each worker is given as a server or as a `WorkerUrl`."""

        def urls(workers):
            return tuple(w if isinstance(w, WorkerUrl) else WorkerUrl(url=w.url) for w in workers)

        app = create_router_app(RouterSettings(prefill=urls(prefill), decode=urls(decode), **settings), trust)
        return self._own(AppServer(app, host))

    def _own(self, server):
        return self.enter_context(contextlib.closing(server))


def next_submit(engine, seen=0):
    """Waits for the request after the first `seen`."""
    return wait_until(lambda: engine.submits[seen:], what="a Submit")[0]
