"""Compares the two ways in which HiCache's file back end does I/O: plain system calls, and NIXL's POSIX one.

It writes KV pages of the 8B shape from host memory to a temporary folder. It then reads them back twice,
first from the kernel's page cache and then from the disk. It needs Linux and the `nixl-cpu` extra, and no
GPU. Set TMPDIR to choose the disk.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from twostroke.common.kv_layout import Fingerprint, KvLayout
from twostroke.engine.hicache.storage.base import ByteRows, StorageIo, pages_in_a_batch
from twostroke.engine.hicache.storage.file import FileBackend, OpenFileIo, PlainIo
from twostroke.engine.hicache.storage.nixl import NixlIo
from twostroke.transfer.transports.rdma import imports

LAYOUT = KvLayout(36, 8, 16, 128, "bfloat16")
_QUOTA_BYTES = 2**40  # so large that no page is evicted


def evict_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*.page"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(host: ByteRows, open_io: OpenFileIo, folder: Path) -> Iterator[tuple[str, float, float]]:
    """Yields the name, wall-clock seconds and CPU seconds of each operation on all the pages of `host`."""
    backend = partial(FileBackend, folder, _QUOTA_BYTES, open_io)
    storage = StorageIo(host, Fingerprint("config", "weights", LAYOUT), 0, 1, backend)
    hashes, batch_size = [os.urandom(32) for _ in host], pages_in_a_batch(LAYOUT)
    for name, operation in ("Write", storage.write), ("Warm read", storage.read), ("Cold read", storage.read):
        if name == "Cold read":
            evict_from_page_cache(folder)
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        for start in range(0, len(hashes), batch_size):
            batch = hashes[start : start + batch_size]
            result = operation(batch, range(start, start + len(batch)))
            assert result.num_pages == len(batch), result
        yield name, time.perf_counter() - wall_s, time.process_time() - cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=96, help="KV pages to write, of 2.25 MiB each")
    parser.add_argument("--runs", type=int, default=5, help="runs of which the median is printed")
    arguments = parser.parse_args()
    host = np.random.default_rng(0).integers(0, 256, (arguments.pages, LAYOUT.page_bytes), np.uint8)
    ios: dict[str, OpenFileIo] = {"Plain": PlainIo, "NIXL": partial(NixlIo, imports.load("nixl", None))}
    results: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for _ in range(arguments.runs):  # the two alternate, so that other load on the machine slows both alike
        for io_name, open_io in ios.items():
            with tempfile.TemporaryDirectory() as folder:
                for operation, wall_s, cpu_s in measure(host, open_io, Path(folder)):
                    results[operation, io_name].append((wall_s, cpu_s))
    gigabytes = host.nbytes / 1e9
    print("| Operation | I/O | GB/s, median | Range | CPU seconds per GB |\n|---|---|---|---|---|")
    for (operation, io_name), runs in sorted(results.items()):
        rates = [gigabytes / wall_s for wall_s, _ in runs]
        speed = f"{statistics.median(rates):.2f} | {min(rates):.2f} to {max(rates):.2f}"
        cpu_s_per_gb = statistics.median(cpu_s for _, cpu_s in runs) / gigabytes
        print(f"| {operation} | {io_name} | {speed} | {cpu_s_per_gb:.2f} |")


if __name__ == "__main__":
    main()
