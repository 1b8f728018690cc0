"""Measures the GPU's bandwidth and GEMM throughput for benchmarks that also start servers.

A server sizes its KV pool by the GPU's free memory, so those benchmarks do their own GPU work in a
subprocess.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from .rows import Rates

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    """The device that a benchmark ran on, and its measured rates."""

    name: str
    rates: Rates | None  # None without a GPU

    def __str__(self) -> str:
        if self.rates is None:
            return self.name
        copy, gemm = self.rates.copy_bytes_per_s / 1e12, self.rates.flops_per_s / 1e12
        return f"{self.name}: copy {copy:.2f} TB/s, bf16 {gemm:.0f} TFLOP/s sustained"


def measure_hardware() -> Hardware:
    import torch

    from .engine import measure_rates

    return (
        Hardware(torch.cuda.get_device_name(), measure_rates())
        if torch.cuda.is_available()
        else Hardware("CPU", None)
    )


def run_in_subprocess(work: Callable[[], T]) -> T:
    """Returns `work()` from a new process, because only a process's exit frees all of its GPU memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()
