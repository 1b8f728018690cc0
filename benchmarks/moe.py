"""Measures the decode step time of MoE models at batch 32 on one GPU, and compares it with the floor.

A step reads only the experts that its tokens are routed to, so a second run counts those, and the floor
includes only their bytes. The weights are random. Each shape takes about a minute, and Qwen3-30B-A3B needs 70
GiB.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.interface import MoeSpec
from twostroke.engine.kernels.moe.interface import ExpertLists
from twostroke.engine.kernels.moe.routing import RoutingWeights, route
from twostroke.engine.layers.moe import FusedMoe
from twostroke.engine.loader import load
from twostroke.engine.models.decoder import Decoder
from twostroke.engine.request import Request

from .engine import measure_rates

BATCH, PROMPT_TOKENS, STEPS, TARGET = 32, 1024, 64, 0.8
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "vocab_size": 151_936,
    },
    "DeepSeek-V2-Lite": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "vocab_size": 102_400,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "vocab_size": 201_088,
    },
    "Gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262_144,
    },
}


def decode_s(loaded: load.LoadedRank, prompts: list[list[int]], steps: int) -> float:
    """Returns the seconds that `steps` decode steps take, once every prompt has its first token.

    Each request samples with its own seed, so that the requests are not routed to the same experts.
    """
    engine = load.start_engine(loaded, Ranks(), lambda: None)
    samplings = [Sampling(steps + 16, temperature=1.0, seed=seed) for seed in range(len(prompts))]
    requests = [
        Request("", prompt.copy(), sampling) for prompt, sampling in zip(prompts, samplings, strict=True)
    ]
    for request in requests:
        engine.scheduler.add(request)
    times = []
    for wanted in (2, steps + 2):
        while len(requests[-1].tokens) - requests[-1].prompt_length < wanted:
            engine.advance()
        times.append(time.perf_counter())
    assert not requests[0].finished, "a request finished before the timed steps ended"
    while not engine.scheduler.idle:
        engine.advance()
    return times[1] - times[0]


def touched_share(loaded: load.LoadedRank, prompts: list[list[int]]) -> float:
    """Returns the mean share of a layer's experts that a decode step uses.

    It runs the same requests again without CUDA graphs, so that it can see every call of the MoE kernel.
    """
    shares = []

    def counting_route(logits: Tensor, spec: MoeSpec, local: range) -> tuple[ExpertLists, RoutingWeights]:
        lists, weights = route(logits, spec, local)
        if lists.tokens == len(prompts):
            shares.append(int(lists.counts.count_nonzero()) / len(local))
        return lists, weights

    with mock.patch("twostroke.engine.kernels.moe.layer.route", counting_route):
        decode_s(replace(loaded, runner=loaded.runner.for_another_executor()), prompts, STEPS)
    return sum(shares) / len(shares)


def step_bytes(loaded: load.LoadedRank, touched: float) -> float:
    """Returns the bytes of weights, KV and state that a step moves, if it uses this share of the experts."""
    config, layout = loaded.source.config, loaded.fingerprint.layout
    model, moe = loaded.runner._model, config.arch.moe
    assert isinstance(model, Decoder) and model.lm_head
    experts_bytes = sum(layer.method.size_bytes() for layer in model.walk() if isinstance(layer, FusedMoe))
    routers_bytes = 4 * len(moe.layers) * moe.routing.num_experts * config.hidden_size if moe else 0
    layers_bytes = sum(layer.total_bytes() for layer in model.layers.values()) - routers_bytes
    read_bytes = layers_bytes - (1 - touched) * experts_bytes + model.lm_head.method.size_bytes()
    context = PROMPT_TOKENS + STEPS / 2
    for layer in range(config.layers):
        if (state := config.arch.state) and layer in state.layers:  # float32, read and written
            read_bytes += BATCH * state.heads * state.head_values * 4 * 2
            continue
        shape = layout.shape_of(config.group_at(layer))
        tokens = min(context, config.window_at(layer) or context)
        read_bytes += BATCH * tokens * shape.heads * shape.head_bytes / layout.page_size
    return read_bytes


def measure(config: dict[str, Any], device: str) -> tuple[float, float, float]:
    """Returns a decode step's seconds, the share of the experts that it uses, and the bytes that it reads."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
        sizes = {
            "max_total_tokens": BATCH * 2048,
            "max_running_requests": BATCH,
            "chunked_prefill_size": 8192,
        }
        settings = EngineSettings(model_path=folder, load_format="dummy", device=device, **sizes)  # type: ignore[arg-type]
        loaded = load.load_rank(settings, Ranks(), Path(folder), lambda _: None)
    prompts = [random.Random(n).choices(range(config["vocab_size"]), k=PROMPT_TOKENS) for n in range(BATCH)]
    step_s, touched = decode_s(loaded, prompts, STEPS) / STEPS, touched_share(loaded, prompts)
    return step_s, touched, step_bytes(loaded, touched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=CONFIGS, action="append", help="default: all")
    names, rate = parser.parse_args().shape or CONFIGS, measure_rates().copy_bytes_per_s
    print(f"| Batch {BATCH} | Decode step | Experts touched | Floor | Of the limit (target {TARGET:.0%}) |")
    for name in names:
        gc.collect()
        step_s, touched, size_bytes = measure(CONFIGS[name], "cuda")
        floor_s = size_bytes / rate
        cells = f"{step_s * 1e3:.2f} ms | {touched:.0%} | {floor_s * 1e3:.2f} ms | {floor_s / step_s:.0%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
