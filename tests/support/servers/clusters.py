"""Starts real clusters, with a separate command for each server, and sends them requests."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from twostroke.benchmarks.servers import SPLIT as SPLIT
from twostroke.benchmarks.servers import STRICT

from .processes import get_json, open_request, start, stream_events, wait_until
from .relay import Relay

CPU = ("--device", "cpu", "--cpu-threads", 1)
# The hand-off time-out is longer than any test, so a request can only fail because its fault was detected.
NO_HANDOFF_TIMEOUT = ("--disaggregation-timeout", 600)
# Each pytest process has its own ports, below the ephemeral range, so no other process takes a chosen one.
_FIRST_PORT = 20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_own_ports = iter(range(_FIRST_PORT, _FIRST_PORT + 500))


def free_port():
    for port in _own_ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this test process has used up its ports")


def greedy(prompt, count, **more):
    """Returns a /generate body for `count` greedy tokens. `more` adds sampling parameters."""
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True} | more
    return {"input_ids": prompt, "sampling_params": sampling}


def generate(server, prompt, count, **more):
    """Returns the output tokens of one request."""
    status, answer = server.post("/generate", greedy(prompt, count, **more))
    assert status == 200, answer
    return answer["output_ids"]


def generate_together(server, prompts, count):
    """Sends all prompts at once, and returns the output tokens of each."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: generate(server, prompt, count), prompts))


@contextlib.contextmanager
def stream(server, prompt, count):
    """Opens a streaming request, and yields its events. Leaving the block disconnects."""
    with open_request(f"{server.url}/generate", greedy(prompt, count) | {"stream": True}) as response:
        assert response.status == 200, response.read()
        yield stream_events(response)


def send_and_hold(server, body):
    """Sends a request on a raw socket, and returns the socket.

    Closing it simulates a client that gives up.
    """
    address, data = urlsplit(server.url), json.dumps(body).encode()
    sock = socket.create_connection((address.hostname, address.port))
    head = (
        f"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    )
    sock.sendall(head.encode() + b"\r\n\r\n" + data)
    return sock


def wait_until_empty(*workers):
    """Waits until the workers hold no KV page and have no running or queued request."""
    for worker in workers:
        for name in ("kv_pages_held", "num_running_reqs", "num_queue_reqs"):
            wait_until(lambda w=worker, n=name: w.metric(f"twostroke_{n}") == 0, 30, f"{name} to be 0")


def kv_bytes(worker):
    """Returns the KV bytes that the worker has sent or received."""
    return worker.metric("twostroke_kv_transfer_bytes_total")


def info_of(worker):
    return get_json(f"{worker.url}/server_info")


def workers_of(router):
    """Returns the router's record of each worker, from `/workers`."""
    return get_json(f"{router.url}/workers")["workers"]


def wait_until_healthy(router):
    """Waits until the router can use every worker that it lists."""
    wait_until(lambda: all(each["is_healthy"] for each in workers_of(router)), what="healthy workers")


def sockets_in(namespace, state):
    """Returns the local address of every TCP socket in that state, as `ss` prints it."""
    return {line.split()[2] for line in namespace.run("ss", "-Htn", "state", state).splitlines()}


class Cluster(contextlib.ExitStack):
    """A router, one prefill worker and one decode worker, each of which can be restarted on its port."""

    def __init__(self, model, *flags, prefill=(), decode=(), router=STRICT, host="127.0.0.1", wait=True):
        super().__init__()
        self._flags = {
            role: ("--model", model, "--host", host, "--port", free_port(), *flags, *own)
            for role, own in (
                ("prefill", ("--disaggregation-bootstrap-port", free_port(), *prefill)),
                ("decode", decode),
            )
        }
        name = f"[{host}]" if ":" in host else host
        urls = {role: f"http://{name}:{flags[5]}" for role, flags in self._flags.items()}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.prefill, self.decode = (self._start(role) for role in ("prefill", "decode"))
            workers = ("--prefill", urls["prefill"], "--decode", urls["decode"])
            self.router = self.enter_context(start("router", "--host", host, *workers, *router))
            for server in (self.prefill, self.decode, self.router)[: 3 if wait else 2]:
                server.wait_ready()
            on_failure.pop_all()

    def restart(self, role):
        setattr(self, role, self._start(role).wait_ready())
        self.router.wait_ready()

    def _start(self, role):
        return self.enter_context(start(role, *self._flags[role]))


@contextlib.contextmanager
def relayed_cluster(model, *flags, router=STRICT):
    """Yields a `Cluster` whose KV pages pass through `kv_relay`, where a test can stall or corrupt them.

    The decode worker advertises 127.0.0.2, where relays forward to its real ports.
    """
    decode = ["--advertise-host", "127.0.0.2"]
    with contextlib.ExitStack() as stack:
        for flag in ("--token-port", "--disaggregation-control-port", "--disaggregation-transfer-port"):
            decode += [flag, port := free_port()]
            relay = stack.enter_context(contextlib.closing(Relay(("127.0.0.1", port), ("127.0.0.2", port))))
        cluster = stack.enter_context(Cluster(model, *flags, decode=decode, router=router))
        cluster.kv_relay = relay  # that of the transfer port
        generate(cluster.router, [1], 1)
        assert kv_bytes(cluster.decode)
        yield cluster
