"""Measures TTFT and the decode step time at long contexts on one GPU, and compares each with its floor.

It drives one engine with random weights, without HTTP. The decode steps are the last 128 before the context
is full. It takes about 2 minutes with the 8B shape, and 1 with 0.6B.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from .hardware import Rates, measure_hardware, run_in_subprocess
from .in_process import Generate, start_engine
from .shapes import ANY_SHAPE, ModelShape

STEPS = 128
_random = Random(0)


def rows(
    shape: ModelShape, generate: Generate, context: int, batch: int
) -> Iterator[tuple[str, float, int, int]]:
    """Yields each row's name, its measured seconds, and the bytes and FLOPs that its work needs."""
    length = context - STEPS - 1
    prompts = [_random.choices(range(shape.vocab), k=length) for _ in range(batch)]

    def time_s(tokens: int) -> float:
        began_s = time.perf_counter()
        generate(prompts, [tokens] * batch)
        return time.perf_counter() - began_s

    ttft_s = time_s(1)
    if batch == 1:
        yield f"TTFT, {length:,}-token prompt", ttft_s, shape.step_bytes, shape.prompt_flops(length)
    # The prompts are now in the prefix cache, so all requests decode together and prefill adds no noise.
    time_s(4)
    step_s = (time_s(STEPS + 1) - time_s(1)) / STEPS
    size_bytes = shape.step_bytes + batch * (length + STEPS // 2) * shape.token_kv_bytes
    yield f"decode step, batch {batch}, context {context:,}", step_s, size_bytes, batch * shape.step_bytes


def floor_cells(rates: Rates, time_s: float, size_bytes: int, flops: int) -> str:
    floor_s = max(size_bytes / rates.copy_bytes_per_s, flops / rates.flops_per_s)
    return f"{floor_s * 1e3:.2f} ms | {floor_s / time_s:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 4096, 8192, 16_384, 32_768])
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 8], help="batch sizes, which must fit in the KV pool"
    )
    options = parser.parse_args()
    shape, hardware = ANY_SHAPE[options.shape], run_in_subprocess(measure_hardware)
    print(f"{hardware}\n\n| Work | Twostroke | Floor | Of the limit |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        generate = start_engine(shape.engine_settings(Path(folder)))
        generate([_random.choices(range(shape.vocab), k=max(options.contexts) - STEPS)], [4])
        for context in options.contexts:
            for batch in options.batches:
                for name, time_s, *needs in rows(shape, generate, context, batch):
                    floor = floor_cells(hardware.rates, time_s, *needs) if hardware.rates else " | "
                    print(f"| {shape.name} {name} | {time_s * 1e3:.2f} ms | {floor} |", flush=True)


if __name__ == "__main__":
    main()
