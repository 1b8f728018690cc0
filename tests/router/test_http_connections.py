"""Limits on heads, chunks, pipelining, silence and file descriptors, on every kind of HTTP port."""

import contextlib
import functools
import http.client
import json
import resource
import select
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.servers.certificates import write_certificate
from support.servers.clusters import free_port
from support.servers.fake_servers import AppServer, FakeServers
from support.servers.processes import wait_until
from twostroke.common.api.http.body_budget import MAX_BODY_BYTES
from twostroke.common.net import http_connections
from twostroke.common.net.address import ANY_PORT, listen
from twostroke.common.net.http_framing import MAX_CHUNKS, MAX_HEADER_BYTES, MAX_HEADERS, RequestFraming
from twostroke.deploy.server.follower_host import _create_app as create_follower_app
from twostroke.deploy.server.http import still_loading
from twostroke.transfer.bootstrap import serve_liveness_endpoint

ROUTERS = ["router", "router-tls", "mini-lb", "mini-lb-tls"]
EVERY_PORT = [*ROUTERS, "worker", "loading", "follower", "boot-id"]
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /tokenize HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
BODY = b'{"prompt": "a river"}'


def connect(port, certificate=None):
    sock = socket.create_connection(("127.0.0.1", port), timeout=30)
    if certificate is None:
        return sock
    return ssl.create_default_context(cafile=certificate).wrap_socket(sock, server_hostname="127.0.0.1")


def read_responses(sock, count=1):
    """Gives the status and the body of each."""
    responses = []
    with sock.makefile("rb") as file:
        for _ in range(count):
            status = int(file.readline().split()[1])
            length = int(http.client.parse_headers(file).get("content-length", 0))
            responses.append((status, file.read(length)))
    return responses


def is_closed(sock):
    with contextlib.suppress(ConnectionResetError):
        return sock.recv(1) == b""
    return True


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def ports(tiny_tokenizer, tls):
    with FakeServers(tiny_tokenizer) as servers:
        prefill, decode = servers.worker("prefill"), servers.worker("decode")
        found = {"worker": decode}
        for name in ROUTERS:
            settings = tls if name.endswith("tls") else {}
            found[name] = servers.router([prefill], [decode], mini_lb=name.startswith("mini"), **settings)
        for name, app in (("loading", still_loading), ("follower", create_follower_app(1))):
            found[name] = servers.enter_context(contextlib.closing(AppServer(app)))
        numbers = {name: server.address.port for name, server in found.items()}
        serve_liveness_endpoint(witness := listen("127.0.0.1", ANY_PORT, ""), "boot")
        numbers["boot-id"] = witness.getsockname()[1]
        ports = {
            name: SimpleNamespace(
                number=number,
                connect=functools.partial(connect, number, tls["ssl_certfile"] if "tls" in name else None),
            )
            for name, number in numbers.items()
        }
        for name in ROUTERS:
            wait_until(
                lambda port=ports[name]: ask(port, b"GET /readiness HTTP/1.1\r\nHost: x\r\n\r\n")[0] == 200
            )
        yield ports


def ask(port, request):
    with port.connect() as sock:
        sock.sendall(request)
        return read_responses(sock)[0]


def assert_refused(port, request, status, cause):
    found, body = ask(port, request)
    assert found == status and str(cause) in json.loads(body)["error"]["message"], (found, body)


@pytest.mark.parametrize("name", EVERY_PORT)
def test_a_head_beyond_the_limits_is_refused_while_the_client_still_sends(ports, name):
    port, start, huge = ports[name], HEALTH[:-2], b"a" * 2**23
    assert_refused(port, start + b"Cookie: " + huge, 431, MAX_HEADER_BYTES)
    assert_refused(port, start + b"A: b\r\n" * MAX_HEADERS + b"\r\n", 431, MAX_HEADERS)
    assert_refused(port, b"\r\n" * 2**20, 431, MAX_HEADER_BYTES)
    assert_refused(port, b"GET /" + huge, 414, MAX_HEADER_BYTES)
    assert_refused(port, b"\x16\x03\x01", 400, "not valid HTTP")
    assert_refused(port, b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400, "not a proxy")
    largest = start + b"A: b\r\n" * (MAX_HEADERS - 2) + b"Cookie: "
    largest = largest.ljust(MAX_HEADER_BYTES - 4, b"a") + b"\r\n\r\n"
    assert ask(port, largest)[0] == (503 if name == "loading" else 200)


@pytest.mark.parametrize("name", ROUTERS)
def test_chunk_extensions_and_trailers_count_as_headers(ports, name):
    port, huge = ports[name], b"a" * 2**23
    assert_refused(port, CHUNKED + b"1;" + huge, 431, "chunk extensions")
    assert_refused(port, CHUNKED + (b"1;" + b"a" * 999 + b"\r\n \r\n") * 99, 431, "chunk extensions")
    assert_refused(port, CHUNKED + b"0\r\nA: " + huge, 431, "trailers")
    assert_refused(port, CHUNKED + b"0\r\n" + b"A: b\r\n" * MAX_HEADERS, 431, MAX_HEADERS)
    assert_refused(port, CHUNKED + b"size\r\n", 400, "chunk")


@pytest.mark.parametrize("name", ROUTERS)
def test_a_client_that_asks_to_close_still_reads_an_early_refusal(ports, name):
    head = POST + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
    assert_refused(ports[name], head + bytes(2**25), 413, MAX_BODY_BYTES)


def test_the_number_of_chunks_is_limited(ports):
    assert_refused(ports["router"], CHUNKED + b"1\r\n \r\n" * (MAX_CHUNKS + 1), 413, MAX_CHUNKS)


SIZED = POST + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
IN_CHUNKS = CHUNKED + b"4;a=b\r\n\r\n\r\n\r\n%x\r\n%b\r\n0\r\nA: b\r\n\r\n" % (len(BODY), BODY)


@pytest.mark.parametrize("request_bytes", [HEALTH, SIZED, IN_CHUNKS], ids=["no body", "sized", "chunked"])
def test_a_request_ends_at_the_same_byte_wherever_it_is_cut(request_bytes):
    sent = b"\r\n" + request_bytes + HEALTH
    for cut in range(len(sent)):
        framing, buffer, taken = RequestFraming(), bytearray(), b""
        for data in (sent[:cut], sent[cut:]):
            buffer += data
            while buffer and not framing.is_complete and (part := framing.pop_part(buffer)):
                taken += part
        assert (framing.is_complete, taken, buffer) == (True, request_bytes, HEALTH), cut


@pytest.mark.parametrize("name", ROUTERS)
def test_pipelined_requests_are_answered_in_order(ports, name):
    offers_http2 = SIZED.replace(b"Host: x", b"Host: x\r\nConnection: Upgrade\r\nUpgrade: h2c")
    with ports[name].connect() as sock:
        sock.sendall((SIZED + HEALTH + IN_CHUNKS + b"\r\n" + offers_http2) * 10)
        responses = read_responses(sock, 40)
    assert [(status, b"tokens" in body) for status, body in responses] == [
        (200, True),
        (200, False),
        (200, True),
        (200, True),
    ] * 10


@pytest.mark.parametrize("name", ["router", "mini-lb"])
def test_a_client_that_pipelines_without_reading_is_held_back(ports, name):
    requests, sent_bytes = b"GET /status HTTP/1.1\r\nHost: x\r\n\r\n" * 2**12, 0
    with ports[name].connect() as sock:
        while select.select([], [sock], [], 0.3)[1]:
            sent_bytes += sock.send(requests[sent_bytes % len(requests) :])
            assert sent_bytes < 2**24  # more than the kernel buffers
        assert ask(ports[name], HEALTH)[0] == 200


def test_silent_and_half_sent_connections_time_out(ports, monkeypatch):
    monkeypatch.setattr(http_connections, "READ_TIMEOUT_S", 1.0)
    with contextlib.ExitStack() as stack:

        def having_sent(name, data):
            sock = stack.enter_context(ports[name].connect())
            sock.sendall(data)
            return sock

        # On a TLS port, these never begin their handshake.
        silent = [stack.enter_context(connect(port.number)) for port in ports.values()]
        stalled = [having_sent(name, HEALTH[:-2]) for name in EVERY_PORT]
        for name in ROUTERS:
            stalled += (having_sent(name, data) for data in (SIZED[:-1], IN_CHUNKS[:-1]))
            stalled.append(having_sent(name, SIZED[:-1].replace(b"/tokenize", b"/register")))
            stalled.append(reused := having_sent(name, HEALTH))
            assert read_responses(reused)[0][0] == 200
            reused.sendall(b"GET /hea")
        assert [read_responses(sock)[0][0] for sock in stalled] == [408] * len(stalled)
        assert all(map(is_closed, silent + stalled))


@pytest.mark.parametrize("name", ["router", "mini-lb"])
def test_a_header_that_trickles_in_times_out(ports, name, monkeypatch):
    monkeypatch.setattr(http_connections, "READ_TIMEOUT_S", 0.2)
    with ports[name].connect() as sock:
        sock.sendall(HEALTH[:-2] + b"Cookie: ")
        wait_until(lambda: sock.send(b"a") and select.select([sock], [], [], 0)[0])
        assert read_responses(sock)[0][0] == 408


def test_a_request_that_waits_for_tokens_has_no_deadline(servers, mini_lb, monkeypatch):
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    router = servers.router([prefill], [decode], mini_lb=mini_lb).wait_ready()
    monkeypatch.setattr(http_connections, "READ_TIMEOUT_S", 0.5)
    decode.engine.script = None
    with router.begin("/v1/completions", {"prompt": "Hi", "max_tokens": 1}) as request:
        submit = wait_until(lambda: decode.engine.submits)[0]
        with connect(router.address.port) as later:
            assert is_closed(later)
        decode.engine.emit(submit, 64, finish="length")
        assert request.result()[0] == 200


@pytest.mark.parametrize(
    ("flags", "uses_tls"), [((), True), (("--mini-lb",), False)], ids=["router-tls", "mini-lb"]
)
def test_new_clients_and_links_to_workers_get_through_more_idle_connections_than_descriptors(
    servers, tls, flags, uses_tls
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    certificate, number = tls["ssl_certfile"] if uses_tls else None, free_port()
    if uses_tls:
        flags += ("--ssl-certfile", certificate, "--ssl-keyfile", tls["ssl_keyfile"])
    port = SimpleNamespace(connect=functools.partial(connect, number, certificate))

    def status_of(path, body):
        with contextlib.suppress(ConnectionRefusedError):
            body = json.dumps(body).encode()
            return ask(
                port, b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (path, len(body), body)
            )[0]

    command = sys.executable, "-m", "twostroke", "router", "--port", str(number), *flags
    with contextlib.ExitStack() as stack:
        limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *command]
        router = stack.enter_context(subprocess.Popen(limited))
        stack.callback(router.kill)
        wait_until(lambda: status_of(b"/workers", {}) == 400, 120)
        for index in range(1100):
            sock = stack.enter_context(connect(number))
            sock.sendall(b"" if uses_tls else (b"", HEALTH[:-2], SIZED[:-1])[index % 3])
        for role in ("prefill", "decode"):
            assert status_of(b"/workers", {"url": servers.worker(role).url, "worker_type": role}) == 202
        wait_until(lambda: status_of(b"/v1/completions", {"prompt": "Hi", "max_tokens": 2}) == 200)


def test_a_server_that_is_full_of_requests_still_answers_probes(servers, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))  # 24 connections, 23 of them for requests
    worker = servers.worker().wait_ready()
    worker.engine.script = None
    with contextlib.ExitStack() as stack:
        for count in range(1, 24):
            stack.enter_context(worker.begin("/v1/completions", {"prompt": "Hi"}))
            wait_until(lambda count=count: len(worker.engine.submits) == count)
        status, body = worker.call("POST", "/v1/completions", {"prompt": "Hi"})
        assert status == 503 and "ulimit -n" in body["message"]
        assert worker.call("GET", "/health")[0] == 200
