"""Measures the start-up time of `serve` or `up` on one GPU, from the launch to readiness and to a first
answer.

The first start fills Triton's cache, and the later ones are warm. The weights are random, so reading a
checkpoint is not included. For a cold first start, set `TRITON_CACHE_DIR` to an empty folder.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from twostroke.deploy.bench.client import run_bench
from twostroke.deploy.bench.settings import BenchSettings, Lengths

from .servers import TWOSTROKE, serving
from .shapes import ANY_SHAPE

COLD_TARGET_S, WARM_TARGET_S = 45, 30


def start_s(*command: str) -> tuple[float, float]:
    """Returns the seconds until the server is ready, and until its first answer, which shows
    deferred work.
    """
    began_s = time.perf_counter()
    with serving(*TWOSTROKE, *command) as server:
        ready_s = time.perf_counter() - began_s
        load = BenchSettings(url=server.url, num_requests=1, warmup_requests=0, output_len=Lengths(8, 8))
        result = uvloop.run(run_bench(load))
        assert not result.failed, result.errors
        return ready_s, time.perf_counter() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the command.", allow_abbrev=False
    )
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--command", choices=["serve", "up"], default="serve")
    parser.add_argument("--runs", type=int, default=2, help="warm starts after the first start")
    options, flags = parser.parse_known_args()
    print("| Start | Ready | First answer |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = "--model", str(ANY_SHAPE[options.shape].write(Path(folder))), "--load-format", "dummy"
        answers_s = []
        for name in ("First", *["Warm"] * options.runs):
            ready_s, answer_s = start_s(options.command, *model, *flags)
            print(f"| {name} | {ready_s:.1f} s | {answer_s:.1f} s |", flush=True)
            answers_s.append(answer_s)
    print(f"\nThe first start took {answers_s[0]:.1f} s, and a cold one should take under {COLD_TARGET_S}.")
    print(
        f"A warm start takes {statistics.median(answers_s[1:]):.1f} s, and should take under {WARM_TARGET_S}."
    )


if __name__ == "__main__":
    main()
