"""Kills, freezes, restarts and cuts off workers at random, and checks every answer. It needs root.

The servers' logs go to stderr.
"""

import argparse
import contextlib
import math
import tempfile
import time
from collections import defaultdict

from ..clusters import CPU, SPLIT
from ..processes import read_samples
from .faults import LENGTHS_S, plan
from .fleet import Fleet, write_wide_model
from .trial import Trial


def longest_pauses(trial):
    """A pause is put down to the fault that shares most of its time, or else to the one before."""
    longest = defaultdict(float)
    for began, ended, is_first in trial.clients.pauses:
        if earlier := [blow for blow in trial.blows if blow.began < ended]:
            blow = max(earlier, key=lambda blow: min(ended, blow.ended) - max(began, blow.began))
            key = blow.fault.kind, is_first
            longest[key] = max(longest[key], ended - began)
    return longest


def show_faults(trial):
    pauses = longest_pauses(trial)
    print("| Fault | Times | In a transfer | Noticed within | Longest wait to begin | Longest pause |")
    print("|---" * 6 + "|")
    for kind in LENGTHS_S:
        if blows := [blow for blow in trial.blows if blow.fault.kind == kind]:
            noticed = f"{max(blow.noticed_s for blow in blows):.2f} s" if blows[0].noticed_s else ""
            caught = sum(blow.kv_bytes > 0 for blow in blows)
            waits = f"{pauses[kind, True]:.1f} s | {pauses[kind, False]:.1f} s"
            print(f"| {kind} | {len(blows)} | {caught} | {noticed} | {waits} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["tcp", "mooncake", "nixl"], default="tcp")
    parser.add_argument("--requests", type=int, default=2000, help="the least that are sent")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the requests and faults, but not their timing"
    )
    parser.add_argument("--split", action="store_true", help="hand short prompts off too")
    arguments = parser.parse_args()
    router = SPLIT if arguments.split else ()
    share = math.ceil(arguments.requests / arguments.faults)
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(write_wide_model(folder), arguments.transport, *CPU, router=router) as fleet,
        contextlib.closing(Trial(fleet, arguments.seed, share)) as trial,
    ):
        for fault in plan(arguments.seed, arguments.faults):
            trial.inflict(fault)
            blow = trial.blows[-1]
            print(
                time.strftime("%X", time.localtime(time.time() - time.monotonic() + blow.began)),
                f"{fault.kind}: {', '.join(fault.victims)}, for {blow.ended - blow.began:.1f} s"
                + (f", with {blow.kv_bytes:,} KV bytes on the way" if blow.kv_bytes else ""),
                flush=True,
            )
        trial.clients.send(arguments.requests - trial.clients.sent)
        trial.wait_for_workers()
        try:
            ties = trial.finish()
        finally:
            show_faults(trial)
            print("Moves:", read_samples(fleet.router.url, "twostroke_retries_total"))
            print(f"Local prefills: {fleet.router.metric('twostroke_local_prefills_total'):.0f}")
            print(f"Served unsplit: {fleet.router.metric('twostroke_unsplit_requests_total'):.0f}")
        print(
            f"All {trial.clients.sent:,} answers are right, {ties} of them by a tie, and the pools are empty."
        )


main()
