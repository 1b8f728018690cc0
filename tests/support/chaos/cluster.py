"""Starts a 2P2D cluster for chaos tests, and one undisturbed colocated worker to compare it with."""

import contextlib
import ipaddress
from pathlib import Path

import psutil

from ..models.tiny_models import write_model
from ..servers.clusters import SPLIT, free_port
from ..servers.processes import START_TIMEOUT_S, get_json, start, wait_until
from ..system import namespaces

PREFILLS, DECODES = ("prefill 0", "prefill 1"), ("decode 0", "decode 1")
WORKERS = PREFILLS + DECODES
DP_WORKERS = ("prefill 0", "decode 0")  # With `dp_attention`, these have two attention ranks.
PAGE_BYTES = 16_384
_DP_FLAGS = ("--tp-size", 2, "--attn-dp-size", 2, "--moe-a2a-backend", "torch")
_KV_PORTS = range(16_000, 16_200)


def write_wide_model(folder, family="mistral"):
    """Writes a model whose pages are large enough to be seen in flight on a slow link."""
    return write_model(folder, family, head_dim=32)


class Worker:
    """One worker's address and flags, which stay the same when its process is restarted."""

    def __init__(self, name, flags, host, stack):
        self.name, self.role, self.host = name, name.split()[0], host
        address, port = host.host if host else "127.0.0.1", free_port()
        self.url = f"http://{address}:{port}"
        self._flags = (*flags, "--host", address, "--port", port)
        self.has_dp_attention = "--attn-dp-size" in flags
        self._stack = stack
        self.start()

    def start(self):
        with self.host.entered() if self.host else contextlib.nullcontext():
            self.server = self._stack.enter_context(start(self.role, *self._flags))

    @property
    def processes(self):
        return [psutil.Process(self.server.pid), *self.server.descendants()]

    @property
    def second_rank(self):
        (process,) = psutil.Process(self.server.engine_pid).children()
        return process

    def kv_bytes_in_flight(self, decode):
        """Returns the unacknowledged bytes on this worker's KV connections to the decode worker."""
        total = 0
        for line in Path(f"/proc/{self.server.pid}/net/tcp").read_text().splitlines()[1:]:
            _, ours, theirs, state, queues, *_ = line.split()
            peer = str(ipaddress.ip_address(bytes.fromhex(theirs[:8])[::-1]))
            is_kv = any(int(end[9:], 16) in _KV_PORTS for end in (ours, theirs))
            if is_kv and peer == decode.host.host and state == "01":
                total += int(queues[:8], 16)
        return total


class ChaosCluster(contextlib.ExitStack):
    """The four workers, their router, and the undisturbed worker `single`.

    With `own_hosts`, each worker has a network namespace on a virtual switch, and the calling thread stays in
    the router's namespace until the cluster is closed.
    """

    def __init__(self, model, backend, *device_flags, own_hosts=True, router=SPLIT, dp_attention=False):
        super().__init__()
        # The pools are small, so that a page which was freed too early is soon another request's.
        engine = ("--model", model, *device_flags, "--max-total-tokens", 8192, "--chunked-prefill-size", 256)
        # With this ITL target, a busy machine does not turn local prefill off.
        flags = (*engine, "--disaggregation-transfer-backend", backend, "--gap-target-ms", 1000)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.switch, hosts = None, [None] * len(WORKERS)
            if own_hosts:
                self.switch = self.enter_context(namespaces.switched(len(WORKERS)))
                self.enter_context(self.switch.centre.entered())
                hosts, ports = self.switch.hosts, f"{_KV_PORTS[0]}-{_KV_PORTS[-1]}"
                flags += ("--allow-unauthenticated", "--disaggregation-transfer-port", ports)
            self.workers = {
                name: Worker(name, flags + _DP_FLAGS * (dp_attention and name in DP_WORKERS), host, self)
                for name, host in zip(WORKERS, hosts, strict=True)
            }
            self.single = self.enter_context(start("serve", *engine))
            self._routing = self.enter_context(contextlib.ExitStack())
            self.route(*router)
            self.single.wait_ready()
            on_failure.pop_all()

    def route(self, *flags):
        """Starts a router with these flags, and stops the previous one."""
        self._routing.close()
        urls = [part for worker in self.workers.values() for part in (f"--{worker.role}", worker.url)]
        self.router = self._routing.enter_context(start("router", *urls, *flags))
        wait_until(lambda: len(self.loads()) == len(WORKERS), START_TIMEOUT_S, "the workers")

    def loads(self):
        """Returns the number of open requests on each healthy worker, summed over its attention ranks."""
        listed, loads = get_json(f"{self.router.url}/workers")["workers"], {}
        for worker in self.workers.values():
            ranks = [rank for rank in listed if rank["url"] == worker.url]
            if all(rank["is_healthy"] for rank in ranks):
                loads[worker] = sum(rank["load"] for rank in ranks)
        return loads

    def assert_none_crashed(self):
        for worker in self.workers.values():
            assert worker.server.process.poll() is None, f"{worker.name} has ended:\n{worker.server.log}"
