"""Measures throughput and memory when ten times more requests arrive than a cluster can serve.

The cluster is a router, a prefill worker and a decode worker, on the CPU or on one GPU. Periods at peak
throughput alternate with periods of overload. Throughput is also given per second of the workers' CPU time,
which other load on the machine does not affect. On the CPU, the engines are pinned to the last core and
everything else to the others, so that refusing requests takes no time from the engines, as in a deployment.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass

import aiohttp
import uvloop

from twostroke.deploy.process.signals import allow_many_connections

from .footprint import Cluster, cluster
from .links import counter
from .shapes import SHAPES, ModelShape

OVERLOAD = 10
RUNNING = 32
_SHAPE = ModelShape("small", layers=4, hidden=256, mlp=1024, heads=8, tied=True, vocab=1024)
_random = random.Random(0)


@dataclass(frozen=True)
class Window:
    """The rates over one period of measurement."""

    offered_per_s: float
    answers_per_s: float
    tokens_per_s: float
    tokens_per_cpu_s: float


class LoadGenerator:
    """Sends requests and counts the replies. Anything but a 200, or a 429 with `Retry-After`, is an error."""

    def __init__(self, servers: Cluster, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self.offered = self.answered = self.refused = 0
        self.open: set[asyncio.Task[None]] = set()
        self._servers = servers
        self._session = session
        self._tasks = tasks

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        self.open.add(task := self._tasks.create_task(work))
        task.add_done_callback(self.open.discard)

    async def send_request(self) -> None:
        prompt, tokens = _random.choices(range(_SHAPE.vocab), k=32), _random.randint(8, 56)
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        self.offered += 1
        async with self._session.post(f"{self._servers.router.url}/v1/completions", json=body) as response:
            reply = await response.json()
        if response.status == 200:
            self.answered += 1
        elif response.status == 429 and "Retry-After" in response.headers:
            self.refused += 1
        else:
            raise RuntimeError(f"status {response.status}: {reply}")

    async def run_closed_loop(self) -> None:
        while True:
            await self.send_request()

    async def run_open_loop(self, per_s: float) -> None:
        """Sends requests as a Poisson process, however late the replies are. It ignores `Retry-After`."""
        due = time.monotonic()
        while True:
            due += _random.expovariate(per_s)
            if (wait_s := due - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            self.spawn(self.send_request())

    async def measure(self, length_s: float) -> Window:
        def counts() -> list[float]:
            workers = [*self._servers.engines, self._servers.prefill.process, self._servers.decode.process]
            tokens = counter(self._servers.decode.url, "twostroke_generation_tokens_total")
            cpu_s = sum(sum(process.cpu_times()[:2]) for process in workers)
            return [time.monotonic(), cpu_s, self.offered, self.answered, tokens]

        before = await asyncio.to_thread(counts)
        await asyncio.sleep(length_s)
        after = await asyncio.to_thread(counts)
        wall_s, cpu_s, offered, answered, tokens = (a - b for a, b in zip(after, before, strict=True))
        return Window(offered / wall_s, answered / wall_s, tokens / wall_s, tokens / cpu_s)


@contextlib.asynccontextmanager
async def generating_load(servers: Cluster) -> AsyncIterator[LoadGenerator]:
    """Yields a load generator. At the end it aborts the open requests, and waits for the
    cluster to go idle.
    """
    connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        aiohttp.ClientSession(connector=connector, timeout=forever) as session,
        asyncio.TaskGroup() as tasks,
    ):
        yield (load := LoadGenerator(servers, session, tasks))
        await asyncio.sleep(0)
        for task in load.open:
            task.cancel()
    await asyncio.to_thread(servers.wait_until_empty)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(600):
        while not condition():
            await asyncio.sleep(0.1)


async def at_peak(servers: Cluster, clients: int, length_s: float) -> Window:
    async with generating_load(servers) as load:
        for _ in range(clients):
            load.spawn(load.run_closed_loop())
        await until(lambda: load.answered >= 2 * RUNNING)
        window = await load.measure(length_s)
    show(f"{clients} clients", window, servers.resident_mib())
    return window


async def overloaded(servers: Cluster, per_s: float, length_s: float) -> tuple[Window, float]:
    """Measures once the queues are full. Also returns the largest relative growth of a process's memory."""
    async with generating_load(servers) as load:
        load.spawn(load.run_open_loop(per_s))
        await until(lambda: load.refused)
        before, window, after = servers.resident_mib(), await load.measure(length_s), servers.resident_mib()
    show(f"Overload, {load.refused:,} refused", window, after)
    return window, max(now / was - 1 for now, was in zip(after, before, strict=True))


def show(name: str, window: Window, resident_mib: list[float]) -> None:
    rates = window.offered_per_s, window.answers_per_s, window.tokens_per_s, window.tokens_per_cpu_s
    print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in (*rates, *resident_mib))} |", flush=True)


async def compare(servers: Cluster, rounds: int, length_s: float) -> None:
    names = "Load", "Offered/s", "Answers/s", "Tokens/s", "Tokens per CPU second", *servers.processes
    print(f"Memory is in MiB.\n\n| {' | '.join(names)} |\n{'|---' * len(names)}|")
    windows = {
        count: await at_peak(servers, count, length_s / 2) for count in (RUNNING, 2 * RUNNING, 4 * RUNNING)
    }
    clients = max(windows, key=lambda count: windows[count].tokens_per_cpu_s)
    peak, results = await at_peak(servers, clients, length_s), []
    for _ in range(rounds):
        window, growth = await overloaded(servers, OVERLOAD * peak.answers_per_s, length_s)
        around = peak, (peak := await at_peak(servers, clients, length_s))
        by_clock = window.tokens_per_s / statistics.mean(each.tokens_per_s for each in around)
        by_cpu = window.tokens_per_cpu_s / statistics.mean(each.tokens_per_cpu_s for each in around)
        results.append((by_clock, by_cpu, growth))
    titles = (
        "Share of peak throughput, by wall-clock time (target 90%)",
        "Share of peak throughput, by CPU time",
        "Largest memory growth under overload",
    )
    for title, figures in zip(titles, zip(*results, strict=True), strict=True):
        print(f"\n{title}: {statistics.median(figures):.0%} ({', '.join(f'{each:.0%}' for each in figures)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-queued-requests", help="each worker's queue limit (default: its own)")
    parser.add_argument(
        "--gpu-shape",
        choices=SHAPES,
        help="run this model shape on the GPU (default: a small model on the CPU)",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="the length of each measurement")
    arguments = parser.parse_args()
    allow_many_connections()
    flags = ["--max-total-tokens", "4096", "--max-running-requests", str(RUNNING)]
    if arguments.max_queued_requests:
        flags += ["--max-queued-requests", arguments.max_queued_requests]
    if arguments.gpu_shape:
        with cluster(SHAPES[arguments.gpu_shape], *flags, on_gpu=True) as servers:
            uvloop.run(compare(servers, arguments.rounds, arguments.seconds))
        return
    *others, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [last])
    with cluster(_SHAPE, *flags) as servers:
        for thread in (thread for engine in servers.engines for thread in engine.threads()):
            os.sched_setaffinity(thread.id, [last])
        uvloop.run(compare(servers, arguments.rounds, arguments.seconds))


if __name__ == "__main__":
    main()
