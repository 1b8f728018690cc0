"""`python -m twostroke.deploy.ray.simulation_process REPORT_FD` runs `plan`'s search for one load.

`sizing.py` starts it for the autoscaler. It is a separate process so that it never blocks the event loop of
`up`, and can be killed at any time.
"""

import os
import sys
from dataclasses import replace
from random import Random

import msgspec

from ...common.errors import SetupError
from ..bench.settings import Lengths
from ..bench.workload import Arrival
from ..plan.profile import Profile
from ..plan.search import Search, Simulator
from ..plan.sizing import Load, Slo
from ..plan.workload import BLOCK_TOKENS, synthetic_workload
from ..process.parent import Fatal, Parent, Simulated

_LOWEST_PRIORITY = 19


def simulate(profile: Profile, load: Load, slo: Slo) -> Simulated:
    """Returns the smallest disaggregated layout that meets the SLO under this load.

    Only the load's means are known. Prompt lengths are assumed to vary by 50% either way, and all cache hits
    to come from one shared prefix.
    """
    prompt, output = max(1, round(load.prompt_tokens)), max(1, round(load.output_tokens))
    lengths = Lengths(prompt - prompt // 2, prompt + prompt // 2), Lengths(output, output)
    workload, random = synthetic_workload(profile, slo, load.requests_per_s, *lengths), Random(0)

    def with_prefix(arrival: Arrival) -> Arrival:
        blocks = arrival.input_length * load.cached_tokens / prompt / BLOCK_TOKENS
        return msgspec.structs.replace(arrival, hash_ids=tuple(range(int(blocks + random.random()))))

    workload = replace(
        workload,
        load=replace(workload.load, cached_tokens=load.cached_tokens),
        arrivals=[*map(with_prefix, workload.arrivals)],
    )
    found = Search(Simulator(profile, slo), workload).find_disaggregated()
    if not found.meets_slo:
        raise SetupError("none of the simulated layouts meets the TTFT and ITL limits")
    return Simulated(found.layout.prefill, found.layout.decode)


def main() -> None:
    os.nice(_LOWEST_PRIORITY)
    parent = Parent(int(sys.argv[1]))
    try:
        parent.report(simulate(*msgspec.json.decode(parent.settings_json, type=tuple[Profile, Load, Slo])))
    except SetupError as error:
        parent.report(Fatal(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    main()
