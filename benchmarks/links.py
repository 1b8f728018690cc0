"""Measures the KV transfer on a slow link and from a fragmented KV pool. It runs on the CPU, and needs root.

`overlap` throttles loopback in a private network namespace until a prompt's transfer takes as long as its
prefill, and reports how much of the transfer is hidden behind the prefill. `churn` times one transfer from
fresh pools, and again after 1,000 requests have fragmented them. The model has the KV pages of the 8B shape
but narrow weights, so that a CPU can prefill its prompts.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from .servers import STRICT, TWOSTROKE, rerun_in_private_network, serving
from .shapes import SHAPES, VOCAB_SIZE

PROMPT_TOKENS = 2048
_SHAPE = replace(SHAPES["8B"], name="narrow", hidden=256, mlp=512, heads=8, tied=True)
_PROMPT_BYTES = PROMPT_TOKENS * _SHAPE.token_kv_bytes * 2  # in float32
_POOL_PROMPTS = 3
_random = random.Random(0)


@dataclass(frozen=True)
class Cluster:
    prefill: str
    router: str


@contextmanager
def cluster(model: Path, backend: str, chunk_tokens: int) -> Iterator[Cluster]:
    flags = ["--model", str(model), "--load-format", "dummy", "--device", "cpu", "--cpu-threads", "1"]
    flags += [
        "--max-total-tokens",
        str(_POOL_PROMPTS * PROMPT_TOKENS),
        "--chunked-prefill-size",
        str(chunk_tokens),
    ]
    flags += ["--disaggregation-transfer-backend", backend]
    with (
        serving(*TWOSTROKE, "prefill", *flags) as prefill,
        serving(*TWOSTROKE, "decode", *flags) as decode,
        serving(*TWOSTROKE, "router", "--prefill", prefill.url, "--decode", decode.url, *STRICT) as router,
    ):
        for _ in range(_POOL_PROMPTS):  # memory is slow when it is first touched
            ttft_s(router.url, new_prompt())
        yield Cluster(prefill.url, router.url)


def new_prompt(tokens: int = PROMPT_TOKENS) -> list[int]:
    return _random.choices(range(VOCAB_SIZE), k=tokens)


def ttft_s(url: str, prompt: list[int]) -> float:
    body = json.dumps({"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}).encode()
    start = time.perf_counter()
    urllib.request.urlopen(
        urllib.request.Request(f"{url}/generate", body, {"Content-Type": "application/json"})
    ).close()
    return time.perf_counter() - start


def counter(url: str, name: str) -> float:
    """Returns the first sample of a metric from a server's `/metrics`."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return next(sample.value for family in families for sample in family.samples if sample.name == name)


@contextmanager
def throttled_loopback(bytes_per_s: float) -> Iterator[None]:
    limit = "rate", f"{int(8 * bytes_per_s)}bit", "burst", str(2**20), "limit", str(2**24)
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "tbf", *limit], check=True)
    yield
    subprocess.run(["tc", "qdisc", "delete", "dev", "lo", "root"], check=True)


def overlap_row(servers: Cluster, runs: int) -> str:
    """Times the prefill alone, the transfer alone, and both together.

    A prompt that is already in the prefill worker's prefix cache costs only its transfer.
    """
    samples = []
    with throttled_loopback(_PROMPT_BYTES / ttft_s(servers.prefill, new_prompt())):
        for _ in range(runs):
            prompt = new_prompt()
            compute, transfer = ttft_s(servers.prefill, prompt), ttft_s(servers.router, prompt)
            samples.append((compute, transfer, ttft_s(servers.router, new_prompt())))
    compute, transfer, both = map(statistics.median, zip(*samples, strict=True))
    return f"{compute:.2f} s | {transfer:.2f} s | {both:.2f} s | {(compute + transfer - both) / transfer:.0%}"


def transfer_cost(servers: Cluster) -> tuple[float, float]:
    """Returns the seconds and the number of byte ranges of one prompt's transfer, with no prefill running."""
    names = "twostroke_kv_transfer_seconds_total", "twostroke_kv_transfer_ranges_total"
    ttft_s(servers.prefill, prompt := new_prompt())
    before = [counter(servers.prefill, name) for name in names]
    ttft_s(servers.router, prompt)
    seconds, ranges = (counter(servers.prefill, name) - was for name, was in zip(names, before, strict=True))
    return seconds, ranges


def churn_row(servers: Cluster, runs: int) -> str:
    fresh = min(transfer_cost(servers) for _ in range(runs))
    with ThreadPoolExecutor(16) as threads:
        prompts = [new_prompt(_random.randint(1, 96)) for _ in range(1000)]
        list(threads.map(ttft_s, [servers.router] * len(prompts), prompts))
    churned = min(transfer_cost(servers) for _ in range(runs))
    cells = (f"{seconds * 1e3:.0f} ms, {ranges:.0f} ranges" for seconds, ranges in (fresh, churned))
    return f"{' | '.join(cells)} | {churned[0] / fresh[0]:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["overlap", "churn"])
    parser.add_argument("--backend", choices=["tcp", "mooncake", "nixl"], default="tcp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:  # so that only a private loopback interface is throttled
        rerun_in_private_network()
    with tempfile.TemporaryDirectory() as folder:
        model = _SHAPE.write(Path(folder))
        if arguments.table == "churn":
            print("| Fresh pool | After 1,000 requests | Ratio | Target |\n|---|---|---|---|")
            with cluster(model, arguments.backend, PROMPT_TOKENS) as servers:
                print(f"| {churn_row(servers, arguments.runs)} | at most 2 |")
            return
        print(
            "| Chunks | Prefill alone | Transfer alone | Both | Hidden | Target |\n|---|---|---|---|---|---|"
        )
        for chunks, target in ((4, 0.7), (1, 0.5)):
            with cluster(model, arguments.backend, PROMPT_TOKENS // chunks) as servers:
                print(f"| {chunks} | {overlap_row(servers, arguments.runs)} | {target:.0%} |", flush=True)


if __name__ == "__main__":
    main()
