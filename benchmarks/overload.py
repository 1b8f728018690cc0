"""Throughput and memory when ten times more requests arrive than a cluster can serve.

Engines on the CPU have the last core, and everything else the others, so that refusing is paid for by the
router's machine as it would be in a deployment. Peak and overload take turns, and tokens are also counted
against the workers' CPU time, so that other work on this machine weighs on neither.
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
    offered_per_s: float
    answers_per_s: float
    tokens_per_s: float
    tokens_per_cpu_s: float


class Crowd:
    """Any reply but an answer, or a 429 with `Retry-After`, is an error."""

    def __init__(self, servers: Cluster, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self.offered = self.answered = self.refused = 0
        self.open: set[asyncio.Task[None]] = set()
        self._servers = servers
        self._session = session
        self._tasks = tasks

    def begin(self, work: Coroutine[None, None, None]) -> None:
        self.open.add(task := self._tasks.create_task(work))
        task.add_done_callback(self.open.discard)

    async def ask(self) -> None:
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

    async def ask_again_and_again(self) -> None:
        while True:
            await self.ask()

    async def arrive(self, per_s: float) -> None:
        """At random times, however late the answers are. Nobody heeds `Retry-After`."""
        due = time.monotonic()
        while True:
            due += _random.expovariate(per_s)
            if (wait_s := due - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            self.begin(self.ask())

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
async def crowd_on(servers: Cluster) -> AsyncIterator[Crowd]:
    """Whoever still waits at the end hangs up."""
    connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        aiohttp.ClientSession(connector=connector, timeout=forever) as session,
        asyncio.TaskGroup() as tasks,
    ):
        yield (crowd := Crowd(servers, session, tasks))
        await asyncio.sleep(0)
        for task in crowd.open:
            task.cancel()
    await asyncio.to_thread(servers.wait_until_empty)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(600):
        while not condition():
            await asyncio.sleep(0.1)


async def at_peak(servers: Cluster, clients: int, length_s: float) -> Window:
    async with crowd_on(servers) as crowd:
        for _ in range(clients):
            crowd.begin(crowd.ask_again_and_again())
        await until(lambda: crowd.answered >= 2 * RUNNING)
        window = await crowd.measure(length_s)
    show(f"{clients} clients", window, servers.resident_mib())
    return window


async def overloaded(servers: Cluster, per_s: float, length_s: float) -> tuple[Window, float]:
    """Measures once the queues are full. Also returns the most that any process grew by meanwhile."""
    async with crowd_on(servers) as crowd:
        crowd.begin(crowd.arrive(per_s))
        await until(lambda: crowd.refused)
        before, window, after = servers.resident_mib(), await crowd.measure(length_s), servers.resident_mib()
    show(f"Overload, {crowd.refused:,} refused", window, after)
    return window, max(now / was - 1 for now, was in zip(after, before, strict=True))


def show(name: str, window: Window, resident_mib: list[float]) -> None:
    rates = window.offered_per_s, window.answers_per_s, window.tokens_per_s, window.tokens_per_cpu_s
    print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in (*rates, *resident_mib))} |", flush=True)


async def compare(servers: Cluster, rounds: int, length_s: float) -> None:
    names = "Load", "Offered/s", "Answers/s", "Tokens/s", "Tokens a CPU second", *servers.processes
    print(f"Memory is in MiB.\n\n| {' | '.join(names)} |\n{'|---' * len(names)}|")
    tries = {
        count: await at_peak(servers, count, length_s / 2) for count in (RUNNING, 2 * RUNNING, 4 * RUNNING)
    }
    clients = max(tries, key=lambda count: tries[count].tokens_per_cpu_s)
    peak, results = await at_peak(servers, clients, length_s), []
    for _ in range(rounds):
        window, growth = await overloaded(servers, OVERLOAD * peak.answers_per_s, length_s)
        around = peak, (peak := await at_peak(servers, clients, length_s))
        by_clock = window.tokens_per_s / statistics.mean(each.tokens_per_s for each in around)
        by_cpu = window.tokens_per_cpu_s / statistics.mean(each.tokens_per_cpu_s for each in around)
        results.append((by_clock, by_cpu, growth))
    titles = (
        "Of the peak, by the clock (target 90%)",
        "Of the peak, by CPU time",
        "Most growth under overload",
    )
    for title, figures in zip(titles, zip(*results, strict=True), strict=True):
        print(f"\n{title}: {statistics.median(figures):.0%} ({', '.join(f'{each:.0%}' for each in figures)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-queued-requests", help="on each worker (default: the workers' own)")
    parser.add_argument("--gpu-shape", choices=SHAPES, help="run this on the GPU, not a small one on the CPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement")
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
