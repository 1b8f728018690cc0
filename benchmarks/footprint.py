"""Starts a router, a prefill worker and a decode worker, and reads the memory of their processes."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from .links import counter
from .servers import SPLIT, TWOSTROKE, Server, serving
from .shapes import ModelShape

MIB = 2**20
_ON_CPU = "--device", "cpu", "--cpu-threads", "1"
_ON_GPU = "--device", "cuda", "--disaggregation-transfer-backend", "cuda-ipc"


@dataclass(frozen=True)
class Cluster:
    """The three servers, and their five processes by name."""

    router: Server
    prefill: Server
    decode: Server
    processes: dict[str, psutil.Process]

    @property
    def engines(self) -> list[psutil.Process]:
        return [process for name, process in self.processes.items() if name.endswith("engine")]

    def resident_mib(self) -> list[float]:
        return [process.memory_info().rss / MIB for process in self.processes.values()]

    def wait_until_empty(self) -> None:
        """Waits until no request is open and no KV page is held."""
        gauges = [(self.router.url, "twostroke_requests_in_flight")] + [
            (worker.url, f"twostroke_{name}")
            for worker in (self.prefill, self.decode)
            for name in ("kv_pages_held", "num_running_reqs", "num_queue_reqs")
        ]
        deadline = time.monotonic() + 120
        while left := [gauge for gauge in gauges if counter(*gauge)]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"these are not 0 on an idle cluster: {left}")
            time.sleep(0.1)


@contextmanager
def cluster(shape: ModelShape, *worker_flags: str, on_gpu: bool = False) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", str(shape.write(Path(folder))), "--load-format", "dummy"]
        flags += [*(_ON_GPU if on_gpu else _ON_CPU), *worker_flags]
        with (
            serving(*TWOSTROKE, "prefill", *flags) as prefill,
            serving(*TWOSTROKE, "decode", *flags) as decode,
            serving(*TWOSTROKE, "router", "--prefill", prefill.url, "--decode", decode.url, *SPLIT) as router,
        ):
            processes = {"Router": router.process}
            for role, worker in (("Prefill", prefill), ("Decode", decode)):
                processes |= {f"{role} API": worker.process, f"{role} engine": worker.process.children()[0]}
            yield Cluster(router, prefill, decode, processes)
