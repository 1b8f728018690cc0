"""Measures what FP8 costs in accuracy: a real model's perplexity with FP8 weights, an FP8 KV cache, and both.

It scores evenly spaced windows of a text with the engine's prompt logprobs, and compares each case with the
unquantised model. It runs on the CPU or on one GPU.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling, Scoring, unpack_logprobs
from twostroke.engine.loader import load
from twostroke.engine.request import Request

WINDOW_TOKENS = 1024
CASES: dict[str, dict[str, Any]] = {
    "Without FP8": {},
    "FP8 weights and activations": {"quantization": "fp8"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8_e4m3"},
    "Both": {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
}


def losses_of(settings: EngineSettings, windows: list[list[int]]) -> list[float]:
    """Returns the negative logprob of every token but the first of each window."""
    with tempfile.TemporaryDirectory() as cache:
        loaded = load.load_rank(settings, Ranks(), Path(cache), lambda _: None)
    engine, losses = load.start_engine(loaded, Ranks(), lambda: None), []
    for window in windows:
        engine.scheduler.add(Request("", list(window), Sampling(1, scoring=Scoring(prompt_from=1))))
        while not engine.scheduler.idle:
            if not engine.advance():
                time.sleep(0.01)
        _, event = engine.scheduler.outbox.pop()
        assert event.prompt_logprobs and len(event.prompt_logprobs) == len(window) - 1
        losses += [-unpack_logprobs(each).logprob for each in event.prompt_logprobs]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--windows", type=int, default=6, help=f"how many windows of {WINDOW_TOKENS} tokens")
    parser.add_argument("--dtype", choices=("auto", "bfloat16"), default="auto", help="as for a worker")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if not 1 <= arguments.windows <= len(tokens) // WINDOW_TOKENS:
        parser.error(f"--windows must be from 1 to {len(tokens) // WINDOW_TOKENS} for this text")
    starts = (index * len(tokens) // arguments.windows for index in range(arguments.windows))
    windows = [tokens[start : start + WINDOW_TOKENS] for start in starts]

    print("| Case | Perplexity | Change | Standard error |\n|---|---|---|---|")
    baseline: list[float] = []
    for name, flags in CASES.items():
        settings = EngineSettings(
            model_path=arguments.model, dtype=arguments.dtype, max_total_tokens=2 * WINDOW_TOKENS, **flags
        )
        losses = losses_of(settings, windows)
        baseline = baseline or losses
        added = [ours - theirs for ours, theirs in zip(losses, baseline, strict=True)]
        change, error = math.expm1(statistics.fmean(added)), statistics.stdev(added) / math.sqrt(len(added))
        print(
            f"| {name} | {math.exp(statistics.fmean(losses)):.3f} | {change:+.2%} | {error:.2%} |", flush=True
        )


if __name__ == "__main__":
    main()
