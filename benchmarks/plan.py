"""How well `plan` predicts a real pair on one GPU, at three loads that it was not calibrated on."""

import argparse
import asyncio
import gc
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import uvloop

from twostroke.deploy.bench.arrivals import Arrival, draw
from twostroke.deploy.bench.results import summarise
from twostroke.deploy.bench.settings import BenchSettings, Lengths
from twostroke.deploy.bench.stream import Trace, stream_request
from twostroke.deploy.plan.fit import Timings, fit
from twostroke.deploy.plan.prediction import Layout, predict
from twostroke.deploy.plan.probe import take_timings
from twostroke.deploy.plan.profile import profile_text

from .servers import STRICT, TWOSTROKE, serving
from .shapes import SHAPES

TARGET = 0.15
# Requests a second, and the range of their prompts and answers.
LOADS = ((2.0, (1024, 3072), (256, 256)), (5.0, (1024, 3072), (128, 384)), (12.0, (300, 1200), (64, 192)))
FIGURES = {
    "First token, median": ("first_token_ms", "p50"),
    "First token, 90th": ("first_token_ms", "p90"),
    "Gap, median": ("gap_ms", "p50"),
    "Gap, mean": ("gap_ms", "mean"),
    "Gap, 99th": ("gap_ms", "p99"),
}


class Run(NamedTuple):
    name: str
    arrivals: list[Arrival]
    traces: list[Trace]


async def replay(url: str, vocab_size: int, arrivals: Sequence[Arrival]) -> list[Trace]:
    asked = {"temperature": 0, "ignore_eos": True, "stream": True}
    bodies = [
        msgspec.json.encode(
            asked
            | {
                "prompt": random.choices(range(vocab_size), k=each.input_length),
                "max_tokens": each.output_length,
            }
        )
        for each in arrivals
    ]
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        began_s = time.perf_counter() + 0.1

        async def send(arrival: Arrival, body: bytes) -> Trace:
            await asyncio.sleep(began_s + arrival.timestamp / 1000 - time.perf_counter())
            return await stream_request(session, f"{url}/v1/completions", body, time.perf_counter())

        return await asyncio.gather(*map(send, arrivals, bodies))


def measure(options: argparse.Namespace, up_flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or str(SHAPES[options.shape].write(Path(folder)))
        with serving(
            *TWOSTROKE, "up", "--model", model, "--load-format", "dummy", *STRICT, *up_flags
        ) as server:
            gc.disable()  # or a collection here would be measured as a gap
            timings = uvloop.run(
                take_timings(server.url, lambda what: print("Calibrating:", what, flush=True))
            )
            (options.out / "timings.json").write_bytes(msgspec.json.encode(timings))
            runs = []
            for seed, (rate, *ranges) in enumerate(LOADS, options.seed * len(LOADS)):
                prompts, answers = (
                    Lengths(*(max(2, round(end * options.scale)) for end in each)) for each in ranges
                )
                name = f"{rate:g}/s, {prompts} in, {answers} out"
                print("Measuring:", name, flush=True)
                arrivals = draw(rate, prompts, answers, round(rate * options.seconds), seed)
                runs.append(
                    Run(name, arrivals, uvloop.run(replay(server.url, timings.info.vocab_size, arrivals)))
                )
                (options.out / "runs.json").write_bytes(msgspec.json.encode(runs))
            gc.enable()


def compare(out: Path) -> bool:
    """The prediction gets the same arrival times and lengths, so that chance is not counted as its error."""
    profile = fit(msgspec.json.decode((out / "timings.json").read_bytes(), type=Timings))
    (out / "profile.json").write_text(profile_text(profile))
    print(profile_text(profile))
    print("| Load | ms | Measured | Predicted | Error |\n|---|---|---|---|---|")
    errors, failed = [], 0
    for name, arrivals, traces in msgspec.json.decode((out / "runs.json").read_bytes(), type=list[Run]):
        foreseen = predict(profile, Layout(1, 1, is_shared=profile.sharing is not None), arrivals)
        results = [summarise(BenchSettings(), "", each) for each in (traces, foreseen)]
        failed += results[0].failed
        for figure, (spread, point) in FIGURES.items():
            measured, predicted = (getattr(getattr(result, spread), point) for result in results)
            errors.append(predicted / measured - 1)
            print(f"| {name} | {figure} | {measured:.1f} | {predicted:.1f} | {errors[-1]:+.0%} |")
    within = sum(abs(error) <= TARGET for error in errors)
    print(f"\n{within} of {len(errors)} figures are within {TARGET:.0%}; {failed} requests failed")
    return within == len(errors) and not failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `up`.", allow_abbrev=False
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="a folder for the profile and every time taken"
    )
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--model", help="a model's folder, in place of a shape")
    parser.add_argument("--seconds", type=float, default=20, help="of arrivals, at each load")
    parser.add_argument("--scale", type=float, default=1, help="a factor for all lengths")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--again", action="store_true", help="start nothing; fit and predict from --out anew")
    options, up_flags = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.again:
        measure(options, up_flags)
    raise SystemExit(not compare(options.out))


if __name__ == "__main__":
    main()
