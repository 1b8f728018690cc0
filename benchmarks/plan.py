"""Measures how well `twostroke plan` predicts TTFT and ITL, with the prefill and decode processes on one GPU.

It calibrates a profile on a real cluster with random weights, runs three other loads on that cluster, and
compares them with the simulator's predictions. It takes about 4 minutes with the 8B shape. Each load's
timings are saved in --out as soon as it ends.
"""

import argparse
import gc
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import uvloop
from numpy.typing import NDArray

from twostroke.deploy.bench.client import send_requests
from twostroke.deploy.bench.results import Trace
from twostroke.deploy.bench.settings import BenchSettings, Lengths
from twostroke.deploy.bench.workload import Arrival, draw_arrivals, plan_requests
from twostroke.deploy.plan.fit import Timings, fit
from twostroke.deploy.plan.prediction import Layout, predict
from twostroke.deploy.plan.probe import measure_timings
from twostroke.deploy.plan.profile import profile_text

from .servers import STRICT, TWOSTROKE, serving
from .shapes import ANY_SHAPE

Times = NDArray[np.float64]

TARGET = 0.15
# Each load is a rate in requests per second, and the ranges of its prompt lengths and answer lengths.
LOADS = ((2.0, (1024, 3072), (256, 256)), (5.0, (1024, 3072), (128, 384)), (12.0, (300, 1200), (64, 192)))
# Each statistic takes the TTFTs and the ITLs of some requests, in milliseconds.
STATISTICS: dict[str, Callable[[Times, Times], float]] = {
    "TTFT, median": lambda ttfts, _: float(np.median(ttfts)),
    "TTFT, p90": lambda ttfts, _: float(np.percentile(ttfts, 90)),
    "ITL, median": lambda _, itls: float(np.median(itls)),
    "ITL, mean": lambda _, itls: float(np.mean(itls)),
    "ITL, p99": lambda _, itls: float(np.percentile(itls, 99)),
}
_RESAMPLES = 400


class Run(NamedTuple):
    name: str
    arrivals: list[Arrival]
    traces: list[Trace]


def measure(options: argparse.Namespace, up_flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or str(ANY_SHAPE[options.shape].write(Path(folder)))
        with serving(
            *TWOSTROKE, "up", "--model", model, "--load-format", "dummy", *STRICT, *up_flags
        ) as server:
            gc.disable()  # a garbage collection in this client would count as ITL
            timings = uvloop.run(
                measure_timings(server.url, lambda what: print("Calibrating:", what, flush=True))
            )
            (options.out / "timings.json").write_bytes(msgspec.json.encode(timings))
            runs = []
            for seed, (rate, *ranges) in enumerate(LOADS, options.seed * len(LOADS)):
                prompts, answers = (
                    Lengths(*(max(2, round(end * options.scale)) for end in each)) for each in ranges
                )
                name = f"{rate:g}/s, {prompts} in, {answers} out"
                print("Measuring:", name, flush=True)
                count = max(options.requests, round(rate * options.seconds))
                load = BenchSettings(
                    url=server.url,
                    vocab_size=timings.info.vocab_size,
                    num_requests=count,
                    warmup_requests=0,
                    rate=rate,
                    input_len=prompts,
                    output_len=answers,
                    seed=seed,
                )
                traces = uvloop.run(send_requests(load, *plan_requests(load, timings.info.served_model_name)))
                runs.append(Run(name, draw_arrivals(rate, prompts, answers, count, seed), traces))
                (options.out / "runs.json").write_bytes(msgspec.json.encode(runs))
            gc.enable()


def compute_statistics(traces: Sequence[Trace], samples: NDArray[np.int64]) -> Times:
    """Returns a row of `STATISTICS` for each row of `samples`, which holds indices into the traces."""
    ttfts = np.array([1000 * (trace.token_times_s[0] - trace.started_s) for trace in traces])
    itls = [np.array(trace.itls_ms) for trace in traces]
    picked = ((ttfts[sample], np.concatenate([itls[index] for index in sample])) for sample in samples)
    return np.array([[figure(*times) for figure in STATISTICS.values()] for times in picked])


def compare(out: Path) -> bool:
    """Prints measured against predicted latencies, and returns whether all are within the target.

    The prediction gets the same arrival times and lengths as the real run. A few requests decide a high
    percentile, so the table also gives each error's range when the requests are resampled with replacement.
    """
    profile = fit(msgspec.json.decode((out / "timings.json").read_bytes(), type=Timings))
    (out / "profile.json").write_text(profile_text(profile))
    print(profile_text(profile))
    print("| Load | Statistic | Measured, ms | Predicted, ms | Error | In 90% of resamples |")
    print("|---" * 6 + "|")
    within = failed = 0
    for name, arrivals, traces in msgspec.json.decode((out / "runs.json").read_bytes(), type=list[Run]):
        predictions = predict(profile, Layout(1, 1, is_shared=profile.sharing is not None), arrivals)
        pairs = [
            pair for pair in zip(traces, predictions, strict=True) if not any(each.error for each in pair)
        ]
        failed += len(traces) - len(pairs)
        resamples = np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))
        samples = np.vstack([np.arange(len(pairs)), resamples])
        measured, predicted = (compute_statistics(side, samples) for side in zip(*pairs, strict=True))
        errors = predicted / measured - 1
        within += sum(abs(errors[0]) <= TARGET)
        for figure, real, modelled, error, low, high in zip(
            STATISTICS,
            measured[0],
            predicted[0],
            errors[0],
            *np.percentile(errors[1:], [5, 95], axis=0),
            strict=True,
        ):
            spread = f"{low:+.0%} to {high:+.0%}"
            print(f"| {name} | {figure} | {real:.1f} | {modelled:.1f} | {error:+.0%} | {spread} |")
    wanted = len(LOADS) * len(STATISTICS)  # a load that was not run counts as missed
    print(f"\n{within} of {wanted} predictions are within {TARGET:.0%}; {failed} requests failed")
    return within == wanted and not failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `up`.", allow_abbrev=False
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="a folder for the profile and the raw timings"
    )
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--model", help="a model's folder, in place of a shape")
    parser.add_argument("--seconds", type=float, default=20, help="how long requests arrive at each load")
    parser.add_argument("--requests", type=int, default=120, help="the minimum number of requests per load")
    parser.add_argument("--scale", type=float, default=1, help="a factor for all lengths")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--again", action="store_true", help="start no server; refit the timings in --out")
    options, up_flags = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.again:
        measure(options, up_flags)
    raise SystemExit(not compare(options.out))


if __name__ == "__main__":
    main()
