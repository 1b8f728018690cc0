"""Checks that no step is slower at a smaller batch, on one GPU with random weights.

It times the kernels of a decode step at each batch size, and those of a prefill at each prompt length. A step
that takes longer than a larger one means that a dispatch rule or a tiling rule chooses badly, and the command
then fails. The GPU's idle time is left out, so a config.json with only a few layers gives the same findings.
"""

import argparse
import sys
from collections.abc import Mapping

from .speed.models import Model
from .step_profile import profile_step, start_dummy_engine

# These are the sizes of the CUDA graphs, to which any other size is padded.
_BATCHES = [1, 2, 4, *range(8, 129, 8), *range(144, 513, 16)]
_PROMPTS = [16, *range(32, 257, 32), *range(320, 1025, 64), *range(1152, 2049, 128)]
_DECODE_STEPS = 16


def inversions(times_us: Mapping[int, float], tolerance: float) -> list[tuple[int, int]]:
    """Returns each size that is over `tolerance` slower than a larger size, with the fastest of those."""
    found = []
    for size, time_us in times_us.items():
        fastest = min((other for other in times_us if other >= size), key=times_us.__getitem__)
        if time_us > times_us[fastest] * (1 + tolerance):
            found.append((size, fastest))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Model.add_arguments(parser)
    parser.add_argument("--batches", type=int, nargs="*", default=_BATCHES, help="decode batch sizes")
    parser.add_argument("--prompts", type=int, nargs="*", default=_PROMPTS, help="prompt lengths")
    parser.add_argument(
        "--context",
        type=int,
        default=64,
        help="the prompt length of each decode request; a long one lets attention hide the GEMMs' faults",
    )
    parser.add_argument("--tolerance", type=float, default=0.02, help="the share that counts as noise")
    parser.add_argument("--max-total-tokens", type=int, default=65_536, help="the size of the KV pool")
    options = parser.parse_args()
    generate = start_dummy_engine(
        Model.from_arguments(options),
        max_running_requests=max(options.batches, default=1),
        max_total_tokens=options.max_total_tokens,
    )
    sweeps = {
        "Decode batch": {batch: (batch, options.context, _DECODE_STEPS) for batch in options.batches},
        "Prefill tokens": {length: (1, length, 1) for length in options.prompts},
    }
    faults = []
    for name, steps in sweeps.items():
        times_us = {}
        for size, step in steps.items():
            spent_us = profile_step(generate, *step)
            times_us[size] = sum(spent_us.values()) - spent_us["idle"]
            print(f"{name} {size}: {times_us[size]:.0f} µs", flush=True)
        faults += [
            f"{name} {size} takes {times_us[size] / times_us[larger] - 1:.0%} longer than {larger}."
            for size, larger in inversions(times_us, options.tolerance)
        ]
    if faults:
        sys.exit("\n".join(faults))
    print("No step is slower at a smaller batch.")


if __name__ == "__main__":
    main()
