"""`python -m twostroke.deploy.ray.simulation_process REPORT_FD`: runs `plan`'s search for one load.

It is a process so that `up`'s loop never waits for it, and so that it can be ended at any moment.
"""

import math
import os
import sys
from dataclasses import replace
from random import Random

import msgspec

from ...common.errors import SetupError
from ..bench.arrivals import Arrival
from ..bench.settings import Lengths
from ..plan.profile import Profile
from ..plan.search import Search, drawn_workload
from ..plan.sizing import Load, Targets
from ..plan.workload import BLOCK_TOKENS
from ..process.parent import Fatal, Parent, Simulated

_LOWEST_PRIORITY = 19


def simulate(profile: Profile, load: Load, targets: Targets) -> Simulated:
    """Only the means are known. Prompts are taken to spread by half of theirs, and to share one prefix."""
    prompt, output = max(1, round(load.prompt_tokens)), max(1, round(load.output_tokens))
    lengths = Lengths(prompt - prompt // 2, prompt + prompt // 2), Lengths(output, output)
    workload, random = drawn_workload(profile, targets, load.requests_per_s, *lengths), Random(0)

    def with_prefix(arrival: Arrival) -> Arrival:
        blocks = arrival.input_length * load.cached_tokens / prompt / BLOCK_TOKENS
        return msgspec.structs.replace(arrival, hash_ids=tuple(range(int(blocks + random.random()))))

    workload = replace(
        workload,
        load=replace(workload.load, cached_tokens=load.cached_tokens),
        arrivals=[*map(with_prefix, workload.arrivals)],
    )
    split = Search(profile, workload, targets, math.inf, lambda _: None).find_split()
    if not split.is_good:
        raise SetupError("no split that was tried meets the limits")
    return Simulated(split.layout.prefill, split.layout.decode)


def main() -> None:
    os.nice(_LOWEST_PRIORITY)
    parent = Parent(int(sys.argv[1]))
    try:
        parent.report(
            simulate(*msgspec.json.decode(parent.settings_json, type=tuple[Profile, Load, Targets]))
        )
    except SetupError as error:
        parent.report(Fatal(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    main()
