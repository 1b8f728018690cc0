"""Measures one engine's decode steps, TTFT and throughput on one GPU, and compares each with its floor.

It drives the engine without HTTP, with random weights and greedy sampling. `rows.py` defines the workloads.
The floors come from the copy bandwidth and GEMM throughput that the same run measures.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.loader import load
from twostroke.engine.request import Request

from .rows import Generate, Rates, Row, rows_of
from .shapes import SHAPES, ModelShape


def measure_rates(fp8: bool = False) -> Rates:
    """Measures the GPU's copy bandwidth, counting reads and writes, and its GEMM throughput over 3 s."""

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
    rates = Rates(
        2 * source.nbytes * calls_per_s(lambda: target.copy_(source), 0.3),
        2 * 8192**3 * calls_per_s(lambda: left @ right.T, 3.0),
    )
    if not fp8:
        return rates
    if torch.cuda.get_device_capability() < (8, 9):  # an older GPU runs FP8 weights in 16-bit GEMMs
        return replace(rates, fp8_flops_per_s=rates.flops_per_s)
    inputs = left.to(FP8), right.to(FP8).T, source.new_ones(()), source.new_ones(())
    fp8_gemm = partial(torch._scaled_mm, *inputs, out_dtype=torch.bfloat16, use_fast_accum=True)
    return replace(rates, fp8_flops_per_s=2 * 8192**3 * calls_per_s(fp8_gemm, 3.0))


def start_engine(shape: ModelShape, folder: Path, fp8: bool = False, model_impl: Any = "auto") -> Generate:
    """Starts an engine with random weights in this process, and returns a function that runs
    requests on it.
    """
    settings = EngineSettings(model_path=str(shape.write(folder)), load_format="dummy", device="auto")
    settings = replace(settings, model_impl=model_impl)
    if fp8:
        settings = replace(settings, quantization="fp8", kv_cache_dtype="fp8_e4m3")
    engine = load.start_engine(
        load.load_rank(settings, Ranks(), folder, lambda _: None), Ranks(), lambda: None
    )

    gc.freeze()  # as a worker does

    def generate(prompts: list[list[int]], output_lengths: list[int]) -> None:
        for prompt, length in zip(prompts, output_lengths, strict=True):
            engine.scheduler.add(Request("", prompt, Sampling(length)))
        tokens, made_progress = 0, True
        while not engine.scheduler.idle:
            made_progress = engine.advance(may_schedule=made_progress)
            tokens += len(engine.scheduler.outbox)
            engine.scheduler.outbox.clear()
        assert tokens == sum(output_lengths)

    return generate


def show(row: Row, time_s: float, rates: Rates, other_s: float | None) -> None:
    def format_result(seconds: float) -> str:
        return f"{row.tokens / seconds:,.0f} tok/s" if row.tokens else f"{seconds * 1e3:.2f} ms"

    cells = [row.name, format_result(time_s)]
    cells += (
        [format_result(row.floor_s(rates)), f"{row.floor_s(rates) / time_s:.0%}"] if row.floor_s else ["", ""]
    )
    cells += [format_result(other_s), f"{other_s / time_s:.2f}"] if other_s else ["", ""]
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--only", default="", help="run only the rows whose names contain this")
    parser.add_argument("--compare", type=Path, help="another engine's results, as JSON: {row name: seconds}")
    parser.add_argument("--fp8", action="store_true", help="use FP8 weights and KV cache, and FP8's floors")
    parser.add_argument("--model-impl", choices=("auto", "native", "transformers"), default="auto")
    arguments = parser.parse_args()
    others = json.loads(arguments.compare.read_text()) if arguments.compare else {}
    rates = measure_rates(arguments.fp8)
    fp8_rate = f"FP8 {rates.fp8_flops_per_s / 1e12:.0f} and " if arguments.fp8 else ""
    print(
        f"{torch.cuda.get_device_name()}: copy {rates.copy_bytes_per_s / 1e12:.2f} TB/s, "
        f"{fp8_rate}bf16 {rates.flops_per_s / 1e12:.0f} TFLOP/s sustained\n\n"
        "| Work | Twostroke | Floor | Of the limit | Other engine | Speed ratio |\n"
        "|---|---|---|---|---|---|"
    )
    for name in arguments.shape or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()
            generate = start_engine(SHAPES[name], Path(folder), arguments.fp8, arguments.model_impl)
            for row in rows_of(SHAPES[name], arguments.fp8):
                if arguments.only in row.name:
                    show(row, row.measure_s(generate), rates, others.get(row.name))
            del generate


if __name__ == "__main__":
    main()
