"""The rows of the engine table: what each runs, and its floor. Any engine can be put through them."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from .shapes import VOCAB_SIZE, ModelShape

# Takes prompts and each one's number of output tokens, and returns when all are generated, greedily.
Generate = Callable[[list[list[int]], list[int]], object]


@dataclass(frozen=True)
class Rates:
    copy_bytes_per_s: float
    flops_per_s: float


@dataclass(frozen=True)
class Row:
    name: str
    measure_s: Callable[[Generate], float]
    floor_s: Callable[[Rates], float] | None = None
    tokens: int | None = None  # if set, the row is shown as tokens a second


_fresh = random.Random(0)  # no prompt repeats, so no prefix cache helps


def _time_s(generate: Generate, prompt_lengths: list[int], output_lengths: list[int], runs: int) -> float:
    times = []
    for _ in range(runs):
        prompts = [_fresh.choices(range(VOCAB_SIZE), k=length) for length in prompt_lengths]
        start = time.perf_counter()
        generate(prompts, output_lengths)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _decode(shape: ModelShape, batch: int) -> Row:
    def measure_s(generate: Generate) -> float:
        _time_s(generate, [1024] * min(batch, 8), [4] * min(batch, 8), 1)
        one, many = (_time_s(generate, [1024] * batch, [tokens] * batch, 1) for tokens in (1, 257))
        return (many - one) / 256

    size_bytes = shape.step_bytes + batch * (1024 + 128) * shape.token_kv_bytes
    return Row(
        f"{shape.name} decode step, batch {batch}", measure_s, lambda r: size_bytes / r.copy_bytes_per_s
    )


def _first_token(shape: ModelShape, tokens: int) -> Row:
    return Row(
        f"{shape.name} first token, {tokens:,}-token prompt",
        lambda generate: _time_s(generate, [tokens], [1], 7),
        lambda r: max(shape.step_bytes / r.copy_bytes_per_s, shape.prompt_flops(tokens) / r.flops_per_s),
    )


def _prefill(shape: ModelShape) -> Row:
    return Row(
        f"{shape.name} prefill, 64 prompts of 2,048",
        lambda generate: _time_s(generate, [2048] * 64, [1] * 64, 1),
        lambda r: 64 * shape.prompt_flops(2048) / r.flops_per_s,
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


def rows_of(shape: ModelShape) -> list[Row]:
    rows = [_decode(shape, batch) for batch in (1, 32, 128)]
    if shape.name == "8B":
        rows += [*(_first_token(shape, tokens) for tokens in (128, 2048, 8192)), _prefill(shape)]
    return [*rows, _mixed(shape)]
