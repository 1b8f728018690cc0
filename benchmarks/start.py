"""How long `serve` takes from its launch to its first answer, once earlier starts have filled the caches.

About 3 minutes with the 8B shape on a machine that has not compiled the kernels. Each start is printed as it
ends. The weights are random, so no time goes into reading them.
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

TARGET_S = 30


def start_s(*command: str) -> tuple[float, float]:
    """Until it is ready, and until it has answered, which shows any work that it has put off."""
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
    parser.add_argument("--runs", type=int, default=2, help="after the first")
    options, flags = parser.parse_known_args()
    print("| Start | Ready | First answer |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = "--model", str(ANY_SHAPE[options.shape].write(Path(folder))), "--load-format", "dummy"
        answers_s = []
        for name in ("First", *["Warm"] * options.runs):
            ready_s, answer_s = start_s(options.command, *model, *flags)
            print(f"| {name} | {ready_s:.1f} s | {answer_s:.1f} s |", flush=True)
            answers_s.append(answer_s)
    print(f"\nA warm start takes {statistics.median(answers_s[1:]):.1f} s, and should take under {TARGET_S}.")


if __name__ == "__main__":
    main()
