"""Measures the latency that the hand-off adds, with the prefill and decode processes on one GPU.

It sends a 2,048-token prompt to an idle colocated `serve` and to an idle `up`, and compares the median times
to the first token (TTFT) and to the second. The weights are random.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

from .servers import STRICT, TWOSTROKE, serving
from .shapes import SHAPES, VOCAB_SIZE

PROMPT_TOKENS = 2048
_WARM_UP_RUNS = 3
_IDLE_S = 0.1


def token_times_ms(url: str, prompt: list[int]) -> list[float]:
    sampling = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
    body = json.dumps({"input_ids": prompt, "sampling_params": sampling, "stream": True}).encode()
    request = urllib.request.Request(f"{url}/generate", body, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        times = [(time.perf_counter() - start) * 1e3 for line in response if b'"output_ids"' in line]
    assert len(times) == 2
    return times


def median_times_ms(runs: int, *command: str) -> list[float]:
    rng, samples = random.Random(0), []
    with serving(*TWOSTROKE, *command) as server:
        for _ in range(_WARM_UP_RUNS + runs):
            time.sleep(_IDLE_S)
            samples.append(token_times_ms(server.url, rng.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)))
    return [statistics.median(column) for column in zip(*samples[_WARM_UP_RUNS:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--runs", type=int, default=25)
    parser.add_argument("--backend", choices=["cuda-ipc", "tcp"], default="cuda-ipc")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = "--model", str(SHAPES[arguments.shape].write(Path(folder))), "--load-format", "dummy"
        colocated = median_times_ms(arguments.runs, "serve", *model)
        disaggregated = median_times_ms(
            arguments.runs, "up", *model, *STRICT, "--disaggregation-transfer-backend", arguments.backend
        )
    print(f"| {PROMPT_TOKENS:,}-token prompt | `serve` | Cluster | Added |\n|---|---|---|---|")
    for name, without, with_handoff in zip(
        ("First token (TTFT)", "Second token"), colocated, disaggregated, strict=True
    ):
        print(f"| {name} | {without:.1f} ms | {with_handoff:.1f} ms | {with_handoff - without:.1f} ms |")


if __name__ == "__main__":
    main()
