"""What a router and its workers hold after many requests. It needs root, for a network of its own.

Some clients stream, some hang up, some send a bad request, and some keep no connection.
Python's count of its live blocks of memory stands for every table, since each entry takes at least one.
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


async def ask(session: aiohttp.ClientSession, url: str, number: int) -> None:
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
    hangs_up, is_bad = rng.random() < 0.04, rng.random() < 0.02
    if is_bad:
        body["prompt"] = [_SHAPE.vocab]
    headers = {"Connection": "close"} if rng.random() < 0.1 else {}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(rng.uniform(0, 0.2) if hangs_up else None),
            session.post(f"{url}/v1/completions", json=body, headers=headers) as response,
        ):
            reply = await response.read()
            if response.status != (400 if is_bad else 200) or (b'"error"' in reply) != is_bad:
                raise RuntimeError(f"{json.dumps(body)} got status {response.status}: {reply!r}")


async def send(url: str, numbers: range) -> None:
    waiting = iter(numbers)

    async def client() -> None:
        for number in waiting:
            await ask(session, url, number)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def live_blocks(process: psutil.Process, folder: Path) -> int:
    report = folder / str(process.pid)
    report.write_text("")
    process.send_signal(signal.SIGUSR2)
    while not (count := report.read_text()):
        process.status()  # raises if it has ended
        time.sleep(0.05)
    return int(count)


def sockets(servers: Cluster) -> dict[str, float]:
    """Those of this script's own connections, which are to HTTP ports, are counted apart."""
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


def reading(servers: Cluster, folder: Path) -> dict[str, float]:
    servers.wait_until_empty()
    figures = sockets(servers)
    for (name, process), resident_mib in zip(servers.processes.items(), servers.resident_mib(), strict=True):
        figures[f"{name}, MiB"] = resident_mib
        figures[f"{name}, live blocks"] = live_blocks(process, folder)
        figures[f"{name}, descriptors"] = process.num_fds()
        figures[f"{name}, threads"] = process.num_threads()
    return figures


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
                readings.append(reading(servers, Path(folder)))
                print(f"{end:,} requests", file=sys.stderr, flush=True)
            unsplit = counter(servers.router.url, "twostroke_unsplit_requests_total")
    print(f"| After | {' | '.join(f'{mark:,}' for mark in marks[1:])} | Last to halfway |")
    print("|---" * (READINGS + 2) + "|")
    for name in readings[0]:
        row = [each[name] for each in readings]
        ratio = f"{row[-1] / halfway:.3f}" if (halfway := row[READINGS // 2 - 1]) else ""
        print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in row)} | {ratio} |")
    print(f"\n{unsplit:.0f} requests were served without a hand-off.")


if __name__ == "__main__":
    main()
