"""Looks for leaks: it reports the memory, sockets, descriptors and threads of a cluster over 50,000 requests.

A router, a prefill worker and a decode worker serve a tiny model on the CPU. Some clients stream, some
disconnect early, some send an invalid request, and some do not keep their connection alive. Python's count of
allocated blocks reveals any table that grows, since each entry takes at least one block. It needs root,
because it counts sockets in a private network namespace.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop

from .footprint import Cluster, cluster
from .links import counter
from .servers import rerun_in_private_network
from .shapes import ModelShape

CLIENTS = 96
READINGS = 10
_SHAPE = ModelShape("tiny", layers=1, hidden=32, mlp=32, heads=8, tied=True, vocab=512)
_BLOCK_COUNTER = """
import gc, os, pathlib, signal, sys

def count(*_):
    gc.collect()
    pathlib.Path(__file__).with_name(str(os.getpid())).write_text(str(sys.getallocatedblocks()))

signal.signal(signal.SIGUSR2, count)
"""


async def send_request(session: aiohttp.ClientSession, url: str, number: int) -> None:
    rng = random.Random(number)
    prompt = rng.choices(range(_SHAPE.vocab), k=rng.choice([3, 10, 20]))
    body = {
        "prompt": prompt,
        "max_tokens": rng.randint(1, 4),
        "ignore_eos": True,
        "stream": rng.random() < 0.5,
    }
    for feature in ({"n": 2}, {"logprobs": 1}, {"presence_penalty": 1}, {"stop": [f"w{number}"]}):
        if rng.random() < 0.1:
            body |= feature
    disconnects, is_bad = rng.random() < 0.04, rng.random() < 0.02
    if is_bad:
        body["prompt"] = [_SHAPE.vocab]
    headers = {"Connection": "close"} if rng.random() < 0.1 else {}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(rng.uniform(0, 0.2) if disconnects else None),
            session.post(f"{url}/v1/completions", json=body, headers=headers) as response,
        ):
            reply = await response.read()
            if response.status != (400 if is_bad else 200) or (b'"error"' in reply) != is_bad:
                raise RuntimeError(f"{json.dumps(body)} got status {response.status}: {reply!r}")


async def send(url: str, numbers: range) -> None:
    waiting = iter(numbers)

    async def client() -> None:
        for number in waiting:
            await send_request(session, url, number)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def live_blocks(process: psutil.Process, folder: Path) -> int:
    """Returns a process's `sys.getallocatedblocks()`, which `_BLOCK_COUNTER` writes to a file on SIGUSR2."""
    report = folder / str(process.pid)
    report.write_text("")
    process.send_signal(signal.SIGUSR2)
    while not (count := report.read_text()):
        process.status()  # raises if it has ended
        time.sleep(0.05)
    return int(count)


def sockets(servers: Cluster) -> dict[str, float]:
    """Counts TCP sockets. TIME_WAIT on HTTP ports is counted separately, because this script causes it."""
    ports = {urlsplit(server.url).port for server in (servers.router, servers.prefill, servers.decode)}
    counts = Counter(
        (
            each.status == psutil.CONN_TIME_WAIT,
            any(end and end.port in ports for end in (each.laddr, each.raddr)),
        )
        for each in psutil.net_connections("tcp")
    )
    return {
        "Sockets, open": counts[False, False] + counts[False, True],
        "TIME_WAIT, within the cluster": counts[True, False],
        "TIME_WAIT, on HTTP ports": counts[True, True],
    }


def take_reading(servers: Cluster, folder: Path) -> dict[str, float]:
    servers.wait_until_empty()
    values = sockets(servers)
    for (name, process), resident_mib in zip(servers.processes.items(), servers.resident_mib(), strict=True):
        values[f"{name}, MiB"] = resident_mib
        values[f"{name}, live blocks"] = live_blocks(process, folder)
        values[f"{name}, descriptors"] = process.num_fds()
        values[f"{name}, threads"] = process.num_threads()
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--backend", choices=["tcp", "mooncake", "nixl"], default="tcp")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        rerun_in_private_network()
    marks = [arguments.requests * number // READINGS for number in range(READINGS + 1)]
    flags = "--max-total-tokens", "4096", "--disaggregation-transfer-backend", arguments.backend
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_BLOCK_COUNTER)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        with cluster(_SHAPE, *flags) as servers:
            readings = []
            for first, end in itertools.pairwise(marks):
                uvloop.run(send(servers.router.url, range(first, end)))
                readings.append(take_reading(servers, Path(folder)))
                print(f"{end:,} requests", file=sys.stderr, flush=True)
            unsplit = counter(servers.router.url, "twostroke_unsplit_requests_total")
    print(f"| After | {' | '.join(f'{mark:,}' for mark in marks[1:])} | Last / halfway |")
    print("|---" * (READINGS + 2) + "|")
    for name in readings[0]:
        row = [each[name] for each in readings]
        ratio = f"{row[-1] / halfway:.3f}" if (halfway := row[READINGS // 2 - 1]) else ""
        print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in row)} | {ratio} |")
    print(f"\n{unsplit:.0f} requests were served without a hand-off.")


if __name__ == "__main__":
    main()
