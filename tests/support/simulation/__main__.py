"""`python -m tests.support.simulation` runs a range of seeds, and reports their failures and coverage."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from .connectors import TRANSITIONS
from .run import simulate
from .world import RunStats

COMMAND = "python -m tests.support.simulation"
_SEEDS_PER_TASK = 100
_MAX_FAILURES_SHOWN = 20


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(COMMAND, description="Simulates one cluster under faults for each seed.")
    parser.add_argument("--runs", type=int, default=1000, help="the number of seeds to run")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes to run them in")
    parser.add_argument("--state", action="store_true", help="give the model recurrent layers")
    parser.add_argument("--images", action="store_true", help="give the prompts images")
    parser.add_argument("--draft-head", action="store_true", help="give every worker a draft head")
    parser.add_argument("--dp-attention", action="store_true", help="give some workers attention ranks")
    parser.add_argument("--trace", action="store_true", help="print every event of one run")
    options = parser.parse_args(arguments)
    if min(options.runs, options.jobs) < 1 or options.first_seed < 0:
        parser.error("--runs and --jobs must be at least 1, and --first-seed at least 0")
    if options.trace and (options.runs, options.jobs) != (1, 1):
        parser.error("--trace shows one run in one process, so give --runs 1 and no --jobs")
    features = options.state, options.images, options.draft_head, options.dp_attention
    if options.trace:
        try:
            simulate(options.first_seed, print, *features)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            return 1
        return 0
    total, failed, started = RunStats(), 0, time.monotonic()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    for stats, failures in _run_in_processes(seeds, options.jobs, features):
        total.add(stats)
        for seed, failure in failures:
            if (failed := failed + 1) <= _MAX_FAILURES_SHOWN:
                replay = f"{COMMAND} --runs 1 --first-seed {seed} --trace" + " --state" * options.state
                replay += " --images" * options.images + " --draft-head" * options.draft_head
                replay += " --dp-attention" * options.dp_attention
                print(f"seed {seed} failed: {failure}\n  {replay}", flush=True)
    _print_coverage(total)
    print(f"{failed} of {options.runs} runs failed, in {time.monotonic() - started:.1f} s")
    return int(failed > 0)


def _run_in_processes(
    seeds: range, jobs: int, features: tuple[bool, ...]
) -> Iterator[tuple[RunStats, list[tuple[int, str]]]]:
    parts = [seeds[start : start + _SEEDS_PER_TASK] for start in range(0, len(seeds), _SEEDS_PER_TASK)]
    run_seeds = partial(_run_seeds, features=features)
    if jobs == 1:
        yield from map(run_seeds, parts)
    else:
        with ProcessPoolExecutor(jobs) as pool:
            yield from pool.map(run_seeds, parts)


def _run_seeds(seeds: range, features: tuple[bool, ...]) -> tuple[RunStats, list[tuple[int, str]]]:
    """Returns the statistics of the runs that passed, and the seed and the error of each that failed."""
    total, failures = RunStats(), []
    for seed in seeds:
        gc.disable()  # A run makes little garbage until it ends, so one collection afterwards is faster.
        try:
            total.add(simulate(seed, None, *features))
        except Exception as error:
            failures.append((seed, f"{type(error).__name__}: {error}"))
        finally:
            gc.collect(0)
            gc.enable()
    return total, failures


def _print_coverage(stats: RunStats) -> None:
    def show(title: str, counts: Counter[str]) -> None:
        print(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in counts.most_common()))

    show(f"{stats.runs.total():,} runs passed", stats.runs)
    show(f"{stats.requests.total():,} requests", stats.requests)
    show(f"{stats.faults.total():,} faults", stats.faults)
    show("effects", stats.effects)
    print(f"{len(stats.transitions)} of {len(TRANSITIONS)} transitions reached")
    for state, event in TRANSITIONS:
        if (state, event) not in stats.transitions:
            print(f"  not reached: {event.name} in {state.name}, of {type(state).__module__}")


if __name__ == "__main__":
    sys.exit(main())
