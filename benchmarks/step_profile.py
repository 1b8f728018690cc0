"""Breaks a decode step or a prefill down by kernel, with torch's profiler on one GPU and random weights.

Consecutive kernels can overlap, so each is charged from the end of the previous one, or from its own start if
that is later. Time in which no kernel runs is reported as idle.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from twostroke.common.config.engine import EngineSettings
from twostroke.engine.kernels.sampling import _best_of_row

from .in_process import Generate, start_engine
from .speed.models import Model
from .speed.rows import PROMPT_VOCAB_SIZE

_STEPS = 40
_NAME_LENGTH = 32
_LAST_KERNEL_OF_STEP = _best_of_row.__name__  # sampling's final kernel


def profile_step(generate: Generate, batch: int, prompt: int, tokens: int) -> dict[str, float]:
    """Returns each kernel's µs in one step, longest first.

    That is the mean of the last half of the batch's decode steps, or if `tokens` is 1, its prefill.
    """
    prompts = [random.choices(range(PROMPT_VOCAB_SIZE), k=prompt) for _ in range(batch)]
    if tokens > 1:
        generate(prompts, [1] * batch)  # caches the prompts, so that all requests decode together
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        generate(prompts, [tokens] * batch)
    kernels = sorted(
        (event.time_range.end, event.time_range.start, event.name[:_NAME_LENGTH])
        for event in recorded.events() or ()
        if event.device_type.name == "CUDA"
    )
    step_ends = [index for index, (_, _, name) in enumerate(kernels) if name == _LAST_KERNEL_OF_STEP]
    steps = tokens // 2 or 1
    if tokens > 1:
        kernels = kernels[step_ends[-steps - 1] : step_ends[-1] + 1]
    spent_us, now = Counter[str](), kernels[0][0]
    for end, start, name in kernels[1:]:
        spent_us["idle"] += max(0, start - now)
        spent_us[name] += end - max(start, now)
        now = end
    return {name: time_us / steps for name, time_us in spent_us.most_common()}


def show_profile(generate: Generate, batch: int, prompt: int, tokens: int) -> None:
    spent_us = profile_step(generate, batch, prompt, tokens)
    parts = ", ".join(f"{name} {time_us:.0f}" for name, time_us in list(spent_us.items())[:12])
    work = f"Decode step, batch {batch}" if tokens > 1 else f"Prefill of {prompt:,} tokens"
    print(f"{work}: {sum(spent_us.values()):.0f} µs. {parts}", flush=True)


def start_dummy_engine(model: Model, **settings: Any) -> Generate:
    """Starts an engine with random weights that samples at temperature 1."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(model.write(Path(folder)))
        return start_engine(EngineSettings(model_path=path, **model.engine_settings, **settings), 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Model.add_arguments(parser)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 32, 128], help="decode batch sizes")
    parser.add_argument("--context", type=int, default=1120, help="the prompt length of each decode request")
    parser.add_argument(
        "--prompts", type=int, nargs="*", default=[128, 2048], help="prompt lengths for prefill"
    )
    options = parser.parse_args()
    generate = start_dummy_engine(Model.from_arguments(options))
    for batch in options.batches:
        show_profile(generate, batch, options.context, _STEPS)
    for length in options.prompts:
        show_profile(generate, 1, length, 1)


if __name__ == "__main__":
    main()
