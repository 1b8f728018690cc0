"""Measures the decode step at batch 32 and the TTFT of linear-attention hybrids, against their floors.

A decode step's floor counts the weights that it uses, the KV that it reads, and each request's recurrent
state, read and written once. The floor of TTFT counts the FLOPs of the GEMMs and of full attention. The
weights are random. Qwen3.5-27B needs about 70 GiB, and Qwen3.5-35B-A3B about 73 GiB.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.layers.linear import Linear
from twostroke.engine.loader import load
from twostroke.engine.models.config import FULL
from twostroke.engine.request import Request

from .engine import measure_rates
from .moe import BATCH, PROMPT_TOKENS, STEPS, decode_s, step_bytes, touched_share
from .rows import Rates

TTFT_TOKENS, TTFT_RUNS = 8192, 3
# The fields that are left out have transformers' defaults, which are those of the published models.
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text"},
}


def start(config: dict[str, Any], device: str) -> load.LoadedRank:
    """Loads a model whose pool has room for each request's KV, its state and a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        context = {"max_position_embeddings": TTFT_TOKENS + 16}
        (Path(folder) / "config.json").write_text(json.dumps(config | context))
        settings = EngineSettings(
            model_path=folder,
            load_format="dummy",
            device=device,  # type: ignore[arg-type]
            max_total_tokens=BATCH * 7680,
            max_running_requests=BATCH,
            chunked_prefill_size=TTFT_TOKENS,
        )
        return load.load_rank(settings, Ranks(), Path(folder), lambda _: None)


def ttft_s(loaded: load.LoadedRank) -> float:
    engine, times = load.start_engine(loaded, Ranks(), lambda: None), []
    for seed in range(TTFT_RUNS):
        prompt = random.Random(seed).choices(range(loaded.source.config.vocab_size), k=TTFT_TOKENS)
        start_s = time.perf_counter()
        engine.scheduler.add(request := Request("", prompt, Sampling(1)))
        while not engine.scheduler.idle:
            engine.advance()
        times.append(time.perf_counter() - start_s)
        assert len(request.tokens) == TTFT_TOKENS + 1, "the request failed"
    return statistics.median(times)


def prompt_flops(loaded: load.LoadedRank) -> int:
    """Returns the FLOPs of the layers' GEMMs and of full attention for a prompt of `TTFT_TOKENS`."""
    config, layers = loaded.source.config, loaded.runner._model.walk()
    weights = sum(each.matrix.numel for each in layers if isinstance(each, Linear) and not each.is_lm_head)
    if moe := config.arch.moe:
        weights += len(moe.layers) * moe.routing.top_k * 3 * moe.intermediate_size * config.hidden_size
    attention_layers = sum(config.layer_type_at(layer) == FULL for layer in range(config.layers))
    return 2 * TTFT_TOKENS * (weights + attention_layers * config.heads * config.head_size * TTFT_TOKENS)


def report(name: str, loaded: load.LoadedRank, rates: Rates) -> None:
    def show(work: str, time_s: float, floor_s: float) -> None:
        cells = f"{time_s * 1e3:.2f} ms | {floor_s * 1e3:.2f} ms | {floor_s / time_s:.0%}"
        print(f"| {name} {work} | {cells} |", flush=True)

    config = loaded.source.config
    show(f"TTFT, {TTFT_TOKENS:,} tokens", ttft_s(loaded), prompt_flops(loaded) / rates.flops_per_s)
    prompts = [random.Random(n).choices(range(config.vocab_size), k=PROMPT_TOKENS) for n in range(BATCH)]
    step_s = decode_s(loaded, prompts, STEPS) / STEPS
    size_bytes = step_bytes(loaded, touched_share(loaded, prompts) if config.arch.moe else 1.0)
    show(f"decode step, batch {BATCH}", step_s, size_bytes / rates.copy_bytes_per_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=CONFIGS, action="append", help="default: all")
    names, rates = parser.parse_args().shape or CONFIGS, measure_rates()
    print("| Work | Twostroke | Floor | Of the limit |\n|---|---|---|---|")
    for name in names:
        gc.collect()
        report(name, start(CONFIGS[name], "cuda"), rates)


if __name__ == "__main__":
    main()
