"""`python -m twostroke.deploy.simulator`: plays a range of seeds, and says what they reached."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from .run import simulate
from .sides import TRANSITIONS
from .world import Tally

_COMMAND = "python -m twostroke.deploy.simulator"
_SEEDS_AT_ONCE = 100
_FAILURES_SHOWN = 20


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(_COMMAND, description="Simulates clusters under faults, one a seed.")
    parser.add_argument("--runs", type=int, default=1000, help="how many seeds to play")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes to play them in")
    parser.add_argument("--trace", action="store_true", help="print all that happens in one run")
    options = parser.parse_args(arguments)
    if min(options.runs, options.jobs) < 1 or options.first_seed < 0:
        parser.error("--runs and --jobs must be at least 1, and --first-seed at least 0")
    if options.trace and (options.runs, options.jobs) != (1, 1):
        parser.error("--trace shows one run in one process, so give --runs 1 and no --jobs")
    if options.trace:
        try:
            simulate(options.first_seed, print)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            return 1
        return 0
    total, failed, started = Tally(), 0, time.monotonic()
    for tally, failures in _play_all(
        range(options.first_seed, options.first_seed + options.runs), options.jobs
    ):
        total.add(tally)
        for seed, failure in failures:
            if (failed := failed + 1) <= _FAILURES_SHOWN:
                print(
                    f"seed {seed} failed: {failure}\n  {_COMMAND} --runs 1 --first-seed {seed} --trace",
                    flush=True,
                )
    _report(total)
    print(f"{failed} of {options.runs} runs failed, in {time.monotonic() - started:.1f} s")
    return int(failed > 0)


def _play_all(seeds: range, jobs: int) -> Iterator[tuple[Tally, list[tuple[int, str]]]]:
    parts = [seeds[start : start + _SEEDS_AT_ONCE] for start in range(0, len(seeds), _SEEDS_AT_ONCE)]
    if jobs == 1:
        yield from map(_play, parts)
    else:
        with ProcessPoolExecutor(jobs) as pool:
            yield from pool.map(_play, parts)


def _play(seeds: range) -> tuple[Tally, list[tuple[int, str]]]:
    total, failures = Tally(), []
    for seed in seeds:
        gc.disable()  # all that a run makes is garbage at its end, and little before
        try:
            total.add(simulate(seed))
        except Exception as error:
            failures.append((seed, f"{type(error).__name__}: {error}"))
        finally:
            gc.collect(0)
            gc.enable()
    return total, failures


def _report(tally: Tally) -> None:
    def show(title: str, counts: Counter[str]) -> None:
        print(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in counts.most_common()))

    show(f"{tally.runs.total():,} runs passed", tally.runs)
    show(f"{tally.requests.total():,} requests", tally.requests)
    show(f"{tally.faults.total():,} faults", tally.faults)
    show("effects", tally.effects)
    print(f"{len(tally.transitions)} of {len(TRANSITIONS)} transitions reached")
    for state, event in TRANSITIONS:
        if (state, event) not in tally.transitions:
            print(f"  not reached: {event.name} in {state.name}, of {type(state).__module__}")


if __name__ == "__main__":
    sys.exit(main())
