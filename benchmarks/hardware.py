"""Measures the GPU's bandwidth and GEMM throughput, from which the benchmarks' floors follow.

A server sizes its KV pool by the GPU's free memory, so a benchmark that starts one does its own GPU work in a
subprocess.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Rates:
    """A GPU's measured copy bandwidth and GEMM throughput."""

    copy_bytes_per_s: float
    flops_per_s: float
    fp8_flops_per_s: float


@dataclass(frozen=True)
class Hardware:
    """The device that a benchmark ran on, and its measured rates."""

    name: str
    rates: Rates | None  # None without a GPU

    def __str__(self) -> str:
        if self.rates is None:
            return self.name
        copy, gemm, fp8 = (rate / 1e12 for rate in astuple(self.rates))
        return f"{self.name}: copy {copy:.2f} TB/s, bf16 {gemm:.0f} and FP8 {fp8:.0f} TFLOP/s sustained"


def measure_rates() -> Rates:
    """Measures the GPU's copy bandwidth, counting reads and writes, and its GEMM throughput over 3 s."""
    import torch  # a benchmark that only starts servers never loads it

    def calls_per_s(call: Callable[[], object], duration_s: float) -> float:
        call()
        torch.cuda.synchronize()
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < duration_s:
            for _ in range(20):
                call()
            torch.cuda.synchronize()
            calls += 20
        return calls / (time.perf_counter() - start)

    source, target = torch.randn(2, 2**29, device="cuda")
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    copy_rate = 2 * source.nbytes * calls_per_s(lambda: target.copy_(source), 0.3)
    bf16_rate = 2 * 8192**3 * calls_per_s(lambda: left @ right.T, 3.0)
    if torch.cuda.get_device_capability() < (8, 9):  # an older GPU runs FP8 weights in 16-bit GEMMs
        return Rates(copy_rate, bf16_rate, bf16_rate)
    fp8, one = torch.float8_e4m3fn, source.new_ones(())
    inputs = left.to(fp8), right.to(fp8).T, one, one
    fp8_gemm = partial(torch._scaled_mm, *inputs, out_dtype=torch.bfloat16, use_fast_accum=True)
    return Rates(copy_rate, bf16_rate, 2 * 8192**3 * calls_per_s(fp8_gemm, 3.0))


def measure_hardware() -> Hardware:
    import torch

    return (
        Hardware(torch.cuda.get_device_name(), measure_rates())
        if torch.cuda.is_available()
        else Hardware("CPU", None)
    )


def run_in_subprocess(work: Callable[[], T]) -> T:
    """Returns `work()` from a new process, because only a process's exit frees all of its GPU memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()
