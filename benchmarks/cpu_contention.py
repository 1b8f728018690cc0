"""Measures the time per output token (TPOT) of `serve` on the CPU, on idle cores and beside busy programs.

It compares the default, adaptive thread count with `--cpu-threads 1`. The servers start on idle cores, and
the busy programs start later. Run it on an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .servers import TWOSTROKE, Server, serving

MAX_RATIO_TO_ONE_THREAD = 1.25


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def ms_per_token(server: Server, tokens: int) -> float:
    """Times one whole request with a short prompt, so a slow reaction to new load counts too."""
    body = {"prompt": "The three longest rivers are", "max_tokens": tokens, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        generated: int = json.load(response)["usage"]["completion_tokens"]
    return (time.perf_counter() - start) * 1000 / generated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="output tokens of each request")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline", help="the `twostroke` command of another install, to measure as well")
    arguments = parser.parse_args()
    flags = "serve", "--model", arguments.model, "--device", "cpu", "--max-total-tokens", "2048"
    commands = {"Default": (*TWOSTROKE, *flags), "One thread": (*TWOSTROKE, *flags, "--cpu-threads", "1")}
    if arguments.baseline:
        commands["Baseline"] = (arguments.baseline, *flags)
    cores = len(os.sched_getaffinity(0))

    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(*command)) for name, command in commands.items()}
        for server in servers.values():
            ms_per_token(server, 4)
        print(f"| Busy programs on {cores} cores | {' | '.join(servers)} | Default / one thread |")
        print("|---" * (len(servers) + 2) + "|")
        # The last row shows that the threads come back once the load has gone.
        for programs in (0, *sorted({max(1, cores // 2), cores, 2 * cores}), 0):
            times: dict[str, list[float]] = {name: [] for name in servers}
            for _ in range(arguments.runs):
                for name, server in servers.items():
                    time.sleep(1)  # or this server would count the previous one's work as load
                    with busy_programs(programs):
                        times[name].append(ms_per_token(server, arguments.tokens))
            medians = {name: statistics.median(values) for name, values in times.items()}
            cells = " | ".join(f"{value:.1f} ms" for value in medians.values())
            print(f"| {programs} | {cells} | {medians['Default'] / medians['One thread']:.2f} |", flush=True)
    print(f"\nThe target is a ratio of at most {MAX_RATIO_TO_ONE_THREAD} in every row.")


if __name__ == "__main__":
    main()
