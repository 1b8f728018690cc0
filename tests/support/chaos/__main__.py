"""Kills, freezes, restarts and partitions workers at random, and checks every answer. It needs root.

The servers' logs go to stderr.
"""

import argparse
import contextlib
import math
import tempfile
import time
from collections import defaultdict

from ..servers.clusters import CPU, SPLIT
from ..servers.processes import read_samples
from .cluster import ChaosCluster, write_wide_model
from .faults import DURATIONS_S, RANK_DURATIONS_S, plan
from .runner import ChaosRun


def longest_pauses(chaos):
    """Returns the longest TTFT and ITL for each kind of fault.

    A pause counts for the fault that overlaps it most, or else for the fault before it.
    """
    longest = defaultdict(float)
    for began, ended, is_first in chaos.clients.pauses:
        if earlier := [record for record in chaos.records if record.began < ended]:
            record = max(earlier, key=lambda record: min(ended, record.ended) - max(began, record.began))
            key = record.fault.kind, is_first
            longest[key] = max(longest[key], ended - began)
    return longest


def show_faults(chaos):
    pauses = longest_pauses(chaos)
    print("| Fault | Times | In a transfer | Noticed within | Longest TTFT | Longest ITL |")
    print("|---" * 6 + "|")
    for kind in DURATIONS_S | RANK_DURATIONS_S:
        if records := [record for record in chaos.records if record.fault.kind == kind]:
            noticed = f"{max(record.noticed_s for record in records):.2f} s" if records[0].noticed_s else ""
            caught = sum(record.kv_bytes > 0 for record in records)
            waits = f"{pauses[kind, True]:.1f} s | {pauses[kind, False]:.1f} s"
            print(f"| {kind} | {len(records)} | {caught} | {noticed} | {waits} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["tcp", "mooncake", "nixl"], default="tcp")
    parser.add_argument("--requests", type=int, default=2000, help="the minimum number of requests")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the requests and faults, but not their timing"
    )
    parser.add_argument("--split", action="store_true", help="hand short prompts off too")
    parser.add_argument("--dp-attention", action="store_true", help="give two workers attention ranks")
    arguments = parser.parse_args()
    router = SPLIT if arguments.split else ()
    options = {"router": router, "dp_attention": arguments.dp_attention}
    family = "qwen3_moe" if arguments.dp_attention else "mistral"
    share = math.ceil(arguments.requests / arguments.faults)
    with (
        tempfile.TemporaryDirectory() as folder,
        ChaosCluster(write_wide_model(folder, family), arguments.transport, *CPU, **options) as cluster,
        contextlib.closing(ChaosRun(cluster, arguments.seed, share)) as chaos,
    ):
        for fault in plan(arguments.seed, arguments.faults, arguments.dp_attention):
            chaos.inject(fault)
            record = chaos.records[-1]
            print(
                time.strftime("%X", time.localtime(time.time() - time.monotonic() + record.began)),
                f"{fault.kind}: {', '.join(fault.victims)}, for {record.ended - record.began:.1f} s"
                + (f", with {record.kv_bytes:,} KV bytes in flight" if record.kv_bytes else ""),
                flush=True,
            )
        chaos.clients.send(arguments.requests - chaos.clients.sent)
        chaos.wait_for_workers()
        try:
            ties = chaos.finish()
        finally:
            show_faults(chaos)
            print("Retries:", read_samples(cluster.router.url, "twostroke_retries_total"))
            print(f"Local prefills: {cluster.router.metric('twostroke_local_prefills_total'):.0f}")
            print(f"Served colocated: {cluster.router.metric('twostroke_unsplit_requests_total'):.0f}")
        print(
            f"All {chaos.clients.sent:,} answers are right, {ties} of them by a tie, and the pools are empty."
        )


main()
