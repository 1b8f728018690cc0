"""Compares the throughput of `twostroke serve` and `transformers serve --continuous-batching` on the CPU.

Both serve a small real model in float32 over HTTP, to 1 and to 8 concurrent requests. It also reports the
peak memory of Twostroke's worker. The other server needs `pip install "transformers[serving]"`.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path

import psutil
from safetensors import safe_open

from twostroke.deploy.bench.client import run_bench
from twostroke.deploy.bench.settings import BenchSettings, Lengths
from twostroke.engine.loader.hub import model_folder

from .servers import TWOSTROKE, Server, serving

CONCURRENCIES = (1, 8)
POOL_TOKENS = 4096
MIB = 2**20


def tokens_per_s(server: Server, model: str, concurrency: int, runs: int) -> float:
    """Returns the median output throughput. It does not send `ignore_eos`, which transformers refuses."""
    settings = BenchSettings(
        url=server.url,
        model=model,
        prompt_format="text",
        disable_ignore_eos=True,
        concurrency=concurrency,
        num_requests=max(3, 2 * concurrency),
        input_len=Lengths(32, 32),
        output_len=Lengths(64, 64),
    )
    results = [asyncio.run(run_bench(replace(settings, seed=100 * concurrency + run))) for run in range(runs)]
    assert not any(result.failed for result in results), [result.errors for result in results]
    return statistics.median(result.output_tokens_per_s for result in results)


def peak_bytes(process: psutil.Process) -> int:
    """Returns the sum of the peak RSS of a process and its children. Shared libraries count for each."""
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(True)))
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 for status in statuses)


def float32_weight_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            total += sum(4 * file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    return total


def show_memory(server: Server, folder: Path) -> None:
    """Prints the worker's peak memory. It fills the KV pool first, because untouched pages take no memory."""
    filling = BenchSettings(url=server.url, concurrency=4, num_requests=4, input_len=Lengths(1000, 3000))
    assert not asyncio.run(run_bench(replace(filling, output_len=Lengths(8, 8), warmup_requests=0))).failed
    with urllib.request.urlopen(f"{server.url}/server_info") as response:
        info = json.load(response)
    pool = info["max_total_num_tokens"] // info["page_size"] * info["kv_page_bytes"]
    peak, weights = peak_bytes(server.process), float32_weight_bytes(folder)
    print(
        f"Peak memory of the worker's two processes: {peak // MIB} MiB, which is the weights "
        f"({weights // MIB}), the KV pool ({pool // MIB}) and {(peak - weights - pool) // MIB} MiB more\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    folder = model_folder(arguments.model, with_weights=True)
    model, common = arguments.model, ("--device", "cpu", "--dtype", "float32")

    with serving(
        *TWOSTROKE, "serve", "--model", model, *common, "--max-total-tokens", str(POOL_TOKENS)
    ) as ours:
        speeds = [tokens_per_s(ours, model, concurrency, arguments.runs) for concurrency in CONCURRENCIES]
        show_memory(ours, folder)
    command = (
        *(
            str(Path(sys.executable).with_name("transformers")),
            "serve",
            model,
            "--continuous-batching",
            *common,
        ),
        *("--host", "127.0.0.1", "--cb-block-size", "32", "--cb-num-blocks", str(POOL_TOKENS // 32)),
        *("--cb-max-batch-tokens", "256", "--max-model-len", "2048"),
    )
    with serving(*command, ready_path="/health") as theirs:
        others = [tokens_per_s(theirs, model, concurrency, arguments.runs) for concurrency in CONCURRENCIES]
    print("| Concurrency | Twostroke | `transformers serve` | Ratio |\n|---|---|---|---|")
    for concurrency, speed, other in zip(CONCURRENCIES, speeds, others, strict=True):
        print(f"| {concurrency} | {speed:.1f} tok/s | {other:.1f} tok/s | {speed / other:.2f} |")


if __name__ == "__main__":
    main()
