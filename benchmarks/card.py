"""Work on the GPU for benchmarks that also start servers, which size their pools by its free memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from .rows import Rates

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    name: str
    rates: Rates | None  # None without a GPU

    def __str__(self) -> str:
        if self.rates is None:
            return self.name
        copy, product = self.rates.copy_bytes_per_s / 1e12, self.rates.flops_per_s / 1e12
        return f"{self.name}: copy {copy:.2f} TB/s, bf16 {product:.0f} TFLOP/s sustained"


def measure_card() -> Card:
    import torch

    from .engine import measure_rates

    return (
        Card(torch.cuda.get_device_name(), measure_rates())
        if torch.cuda.is_available()
        else Card("CPU", None)
    )


def in_own_process(work: Callable[[], T]) -> T:
    """Only the end of a process gives all its memory on the GPU back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()
