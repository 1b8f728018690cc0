"""Measures what HTTP costs in throughput, on one GPU with random weights.

It runs the same 256 concurrent requests on a bare engine and through `serve`, and compares their output
tokens per second. It takes about 2.5 minutes with the 8B shape, and 1.5 with 0.6B, whose faster tokens load
the API server most.
"""

import argparse
import gc
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import msgspec
import uvloop

from twostroke.deploy.bench.client import resolve_model, send_requests
from twostroke.deploy.bench.results import summarise
from twostroke.deploy.bench.settings import BenchSettings, Lengths
from twostroke.deploy.bench.workload import PlannedRequest, plan_requests
from twostroke.deploy.process.signals import allow_many_connections

from .hardware import measure_hardware, run_in_subprocess
from .servers import TWOSTROKE, serving
from .shapes import ANY_SHAPE, ModelShape

TARGET = 0.95


def rounds(load: BenchSettings, model: str, runs: int) -> list[list[PlannedRequest]]:
    """Returns the requests of a warm-up with short answers, and then of each run. Only their token ids
    differ.
    """
    loads = replace(load, output_len=Lengths(8, 8)), *[load] * runs
    return [plan_requests(each, model, Random(number))[1] for number, each in enumerate(loads)]


def engine_tokens_per_s(shape: ModelShape, folder: Path, load: BenchSettings, runs: int) -> float:
    from .in_process import start_engine

    generate, speeds = start_engine(shape.engine_settings(folder)), []
    for number, requests in enumerate(rounds(load, "", runs)):
        bodies = [msgspec.json.decode(request.body) for request in requests]
        lengths, began_s = [body["max_tokens"] for body in bodies], time.perf_counter()
        generate([body["prompt"] for body in bodies], lengths)
        if number:
            speeds.append(sum(lengths) / (time.perf_counter() - began_s))
            print(f"Engine: {speeds[-1]:,.0f} tok/s", flush=True)
    return statistics.median(speeds)


async def http_tokens_per_s(load: BenchSettings, runs: int) -> float:
    model, speeds = await resolve_model(load), []
    for number, requests in enumerate(rounds(load, model, runs)):
        before_s = time.process_time()
        result = summarise(load, model, await send_requests(load, [], requests))
        busy = (time.process_time() - before_s) / result.duration_s
        assert not result.failed and not result.cached_prompt_tokens, result.errors
        if number:
            speeds.append(result.output_tokens_per_s)
            print(f"HTTP: {speeds[-1]:,.0f} tok/s; the client used {busy:.0%} of a core", flush=True)
    return statistics.median(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--streams", type=int, default=256, help="concurrent requests")
    parser.add_argument(
        "--lengths",
        type=Lengths.parse,
        default=Lengths(100, 1024),
        help="the lengths of prompts and of answers",
    )
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    shape = ANY_SHAPE[options.shape]
    load = BenchSettings(
        vocab_size=shape.vocab,
        num_requests=options.streams,
        concurrency=options.streams,
        warmup_requests=0,
        input_len=options.lengths,
        output_len=options.lengths,
    )
    print(run_in_subprocess(measure_hardware), flush=True)
    allow_many_connections()
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        alone = run_in_subprocess(partial(engine_tokens_per_s, shape, Path(folder), load, options.runs))
        model = "--model", str(shape.write(Path(folder))), "--load-format", "dummy"
        with serving(*TWOSTROKE, "serve", *model) as server:
            served = uvloop.run(http_tokens_per_s(replace(load, url=server.url), options.runs))
    print("\n| Work | Engine | Over HTTP | Share | Target |\n|---|---|---|---|---|")
    print(
        f"| {shape.name}, {options.streams} requests | {alone:,.0f} tok/s | {served:,.0f} tok/s | "
        f"{served / alone:.1%} | {TARGET:.0%} |"
    )


if __name__ == "__main__":
    main()
