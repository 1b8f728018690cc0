"""Measures each KV transport's bandwidth between two processes, against its library called directly.

It transfers the KV of 2,048 tokens of an 8B model, as 128 scattered pages of 2 MiB, and again in small
ranges. The two pools are in host memory and connected over loopback, or with `--device cuda` both on one GPU.
"""

import argparse
import os
import queue
import random
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from twostroke.common.config.server import Backend
from twostroke.transfer.protocol import Endpoint
from twostroke.transfer.transports.interface import (
    ByteRange,
    Channel,
    Transport,
    TransportOptions,
    WriteResult,
)
from twostroke.transfer.transports.registry import start_transport

from .raw_links import HOST, RAW_LINKS

PAGE_BYTES, PAGES, POOL_PAGES = 2 * 2**20, 128, 256
TARGET = 0.8
_TICKET = 1


def fragmented(range_bytes: int) -> list[ByteRange]:
    """Returns the byte ranges of a transfer in which no two pages are adjacent on either side."""
    rng = random.Random(0)
    sources, targets = (rng.sample(range(0, POOL_PAGES, 2), PAGES) for _ in range(2))
    return [
        ByteRange(source * PAGE_BYTES + offset, target * PAGE_BYTES + offset, range_bytes)
        for source, target in zip(sources, targets, strict=True)
        for offset in range(0, PAGE_BYTES, range_bytes)
    ]


def start(backend: str, device: str, receives: bool) -> tuple[Tensor, Transport]:
    pool = torch.empty(POOL_PAGES * PAGE_BYTES, dtype=torch.uint8, device=device)
    pool.view(torch.int64).random_(generator=torch.Generator(device).manual_seed(int(receives)))
    pool[0].item()  # waits for the GPU
    options = TransportOptions(receives=receives, name="benchmark", host=HOST, advertised_host=HOST)
    return pool, start_transport(cast(Backend, backend), pool, options)


def digest(pool: Tensor, side: int) -> int:
    """Returns a checksum of the transferred pages. `side` is 0 for the sources and 1 for the targets."""
    host = pool.cpu().numpy().data
    return sum(
        number * zlib.crc32(host[each[side] : each[side] + each.size])
        for number, each in enumerate(fragmented(PAGE_BYTES), 1)
    )


def receive(backend: str, device: str) -> None:
    """Runs the receiving process. It prints its addresses, and then a digest for each line on stdin."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries log to stdout
    pool, transport = start(backend, device, receives=True)
    transport.allow(_TICKET, [(0, pool.nbytes)])
    raw = RAW_LINKS[backend](pool, transport.path, fragmented(PAGE_BYTES))
    print(msgspec.json.encode((transport.endpoint, raw.contact)).decode(), file=answers)
    for _ in sys.stdin:
        print(digest(pool, 1), file=answers)


def writing(channel: Channel, ranges: list[ByteRange]) -> Callable[[], None]:
    def move() -> None:
        outcomes = queue.SimpleQueue[WriteResult]()
        channel.write(_TICKET, ranges, outcomes.put)
        assert (outcome := outcomes.get()) == WriteResult(), outcome

    return move


def measure(backend: str, device: str, runs: int, small_bytes: int) -> tuple[str, list[list[float]]]:
    """Returns the transport's path, and each run's GB/s for the library, the transport, and small ranges."""
    command = [sys.executable, "-m", __spec__.name, "--backend", backend, "--device", device, "--receive"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as receiver:
        assert receiver.stdin and receiver.stdout
        pool, transport = start(backend, device, receives=False)
        raw = RAW_LINKS[backend](pool, transport.path, fragmented(PAGE_BYTES))
        endpoint, contact = msgspec.json.decode(receiver.stdout.readline(), type=tuple[Endpoint, list[Any]])
        channel = transport.open(endpoint)
        moves = [
            raw.connect(contact),
            *(writing(channel, fragmented(size)) for size in (PAGE_BYTES, small_bytes)),
        ]
        moves[1]()
        receiver.stdin.write(b"\n")
        assert int(receiver.stdout.readline()) == digest(pool, 0), "the received bytes differ from those sent"
        rates: list[list[float]] = [[] for _ in moves]
        for _ in range(1 + runs):  # the three alternate, so that other load slows them alike
            for move, column in zip(moves, rates, strict=True):
                begin = time.perf_counter()
                move()
                column.append(PAGES * PAGE_BYTES / (time.perf_counter() - begin) / 1e9)
        channel.close()
    return transport.path, [column[1:] for column in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=RAW_LINKS, action="append", help="may repeat (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--small-kib", type=int, choices=[2**n for n in range(4, 11)], default=64)
    parser.add_argument("--receive", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.receive:
        receive(arguments.backend[0], arguments.device)
        return
    rows = []
    for backend in arguments.backend or RAW_LINKS:
        path, rates = measure(backend, arguments.device, arguments.runs, arguments.small_kib * 1024)
        raw, ours, small = map(statistics.median, rates)
        verdict = "met" if ours / raw >= TARGET else "missed"
        rows.append(
            f"| `{backend}` | {path} | {raw:.2f} GB/s | {ours:.2f} GB/s | {ours / raw:.2f} ({verdict}) "
            f"| {small:.2f} GB/s |"
        )
    print(
        f"| Backend | Path | Library alone | Twostroke | Ratio (target {TARGET}) "
        f"| Twostroke, in ranges of {arguments.small_kib} KiB |"
    )
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
