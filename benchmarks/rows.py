"""The workloads of `engine.py`, each with its floor. They need only a `Generate`, so any
engine can run them.
"""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from .shapes import VOCAB_SIZE, ModelShape

# Takes prompts and their output lengths, samples greedily, and returns when all have finished.
Generate = Callable[[list[list[int]], list[int]], object]


@dataclass(frozen=True)
class Rates:
    """A GPU's measured copy bandwidth and GEMM throughput."""

    copy_bytes_per_s: float
    flops_per_s: float
    fp8_flops_per_s: float = 0.0  # 0 if it was not measured


@dataclass(frozen=True)
class Row:
    """One workload: how to time it on an engine, and how to compute its floor."""

    name: str
    measure_s: Callable[[Generate], float]
    floor_s: Callable[[Rates], float] | None = None
    tokens: int | None = None  # if set, the row is shown as tokens per second


_random = random.Random(0)  # no prompt repeats, so no prefix cache helps


def _time_s(generate: Generate, prompt_lengths: list[int], output_lengths: list[int], runs: int) -> float:
    times = []
    for _ in range(runs):
        prompts = [_random.choices(range(VOCAB_SIZE), k=length) for length in prompt_lengths]
        start = time.perf_counter()
        generate(prompts, output_lengths)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _memory_floor_s(size_bytes: int, rates: Rates, fp8: bool) -> float:
    """Returns the time to read tensors that have `size_bytes` in bf16, and half of that in FP8."""
    return size_bytes / (2 if fp8 else 1) / rates.copy_bytes_per_s


def _compute_floor_s(shape: ModelShape, tokens: int, rates: Rates, fp8: bool) -> float:
    """Returns the time for a prompt's FLOPs. With FP8, the GEMMs run in FP8 and attention stays in bf16."""
    fp8_flops = 2 * shape.layer_parameters * tokens if fp8 else 0
    return (shape.prompt_flops(tokens) - fp8_flops) / rates.flops_per_s + (
        fp8_flops and fp8_flops / rates.fp8_flops_per_s
    )


def _decode(shape: ModelShape, batch: int, fp8: bool) -> Row:
    def measure_s(generate: Generate) -> float:
        _time_s(generate, [1024] * min(batch, 8), [4] * min(batch, 8), 1)
        one, many = (_time_s(generate, [1024] * batch, [tokens] * batch, 1) for tokens in (1, 257))
        return (many - one) / 256

    size_bytes = shape.step_bytes + batch * (1024 + 128) * shape.token_kv_bytes
    return Row(
        f"{shape.name} decode step, batch {batch}", measure_s, lambda r: _memory_floor_s(size_bytes, r, fp8)
    )


def _ttft(shape: ModelShape, tokens: int, fp8: bool) -> Row:
    return Row(
        f"{shape.name} TTFT, {tokens:,}-token prompt",
        lambda generate: _time_s(generate, [tokens], [1], 7),
        lambda r: max(_memory_floor_s(shape.step_bytes, r, fp8), _compute_floor_s(shape, tokens, r, fp8)),
    )


def _prefill(shape: ModelShape, fp8: bool) -> Row:
    return Row(
        f"{shape.name} prefill, 64 prompts of 2,048",
        lambda generate: _time_s(generate, [2048] * 64, [1] * 64, 1),
        lambda r: 64 * _compute_floor_s(shape, 2048, r, fp8),
        tokens=64 * 2048,
    )


def _mixed(shape: ModelShape) -> Row:
    lengths = random.Random(1)
    prompts, outputs = ([lengths.randint(100, 1024) for _ in range(256)] for _ in range(2))
    return Row(
        f"{shape.name}, 256 requests, output",
        lambda generate: _time_s(generate, prompts, outputs, 1),
        tokens=sum(outputs),
    )


def rows_of(shape: ModelShape, fp8: bool = False) -> list[Row]:
    rows = [_decode(shape, batch, fp8) for batch in (1, 32, 128)]
    if shape.name == "8B":
        rows += [*(_ttft(shape, tokens, fp8) for tokens in (128, 2048, 8192)), _prefill(shape, fp8)]
    return [*rows, _mixed(shape)]
