"""Measures a real model's perplexity with quantisation, on evenly spaced windows of a text.

By default it shows what FP8 weights, an FP8 KV cache and both cost against the unquantised model. With
`--compressed-tensors`, that library quantises the model, and the engine is compared with the library's own
inference on the same checkpoint. The engine scores with its prompt logprobs, on the CPU or on one GPU.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def min_max_parameters(weight: Tensor, args: Any) -> dict[str, Tensor]:
    """Returns compressed-tensors' round-to-nearest scales for a matrix. `args` is its `QuantizationArgs`."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = weight.reshape(1, 1, -1) if args.strategy == "tensor" else weight[:, None]
    if args.strategy in ("group", "tensor_group"):
        groups = torch.unflatten(weight, 1, (-1, args.group_size))
    global_scale = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)
    parameters = {"weight_scale": scale, "weight_zero_point": zero_point, "weight_global_scale": global_scale}
    return {name: value for name, value in parameters.items() if value is not None}


def write_compressed(model_name: str, preset: str, group_size: int | None, folder: Path) -> None:
    """Has compressed-tensors quantise every linear layer but the LM head, with a preset such as "W4A16"."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import is_module_quantized

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if group_size and scheme.weights.strategy == "group" and scheme.weights.type == "int":
        scheme.weights.group_size = group_size
    model = AutoModelForCausalLM.from_pretrained(model_name).requires_grad_(False)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config, show_progress=False)
    for module in filter(is_module_quantized, model.modules()):
        for name, value in min_max_parameters(module.weight, scheme.weights).items():
            getattr(module, name).data.copy_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def library_losses_of(folder: Path, windows: list[list[int]]) -> list[float]:
    """Like `losses_of`, with transformers and compressed-tensors in float32."""
    model, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    with torch.no_grad():
        for tokens in map(torch.tensor, windows):
            logits = model(tokens[None]).logits[0, :-1]
            losses += functional.cross_entropy(logits, tokens[1:], reduction="none").tolist()
    return losses


def measure(arguments: argparse.Namespace, windows: list[list[int]]) -> Iterator[tuple[str, list[float]]]:
    """Yields the name and the losses of each case. The others are compared with the first."""
    common = {"dtype": arguments.dtype, "max_total_tokens": 2 * WINDOW_TOKENS}
    if not (preset := arguments.compressed_tensors):
        for name, flags in CASES.items():
            yield name, losses_of(EngineSettings(model_path=arguments.model, **common, **flags), windows)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_compressed(arguments.model, preset, arguments.group_size, Path(folder))
        yield f"{preset} in compressed-tensors", library_losses_of(Path(folder), windows)
        yield f"{preset} in Twostroke", losses_of(EngineSettings(model_path=folder, **common), windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--windows", type=int, default=6, help=f"how many windows of {WINDOW_TOKENS} tokens")
    parser.add_argument("--dtype", choices=("auto", "bfloat16"), default="auto", help="as for a worker")
    parser.add_argument(
        "--compressed-tensors",
        choices=("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16", "MXFP4A16"),
        help="compare with that library on a checkpoint that it writes with this preset",
    )
    parser.add_argument("--group-size", type=int, default=64, help="of the presets with integer groups")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if not 1 <= arguments.windows <= len(tokens) // WINDOW_TOKENS:
        parser.error(f"--windows must be from 1 to {len(tokens) // WINDOW_TOKENS} for this text")
    starts = (index * len(tokens) // arguments.windows for index in range(arguments.windows))
    windows = [tokens[start : start + WINDOW_TOKENS] for start in starts]

    print("| Case | Perplexity | Change | Standard error |\n|---|---|---|---|")
    baseline: list[float] = []
    for name, losses in measure(arguments, windows):
        baseline = baseline or losses
        added = [ours - theirs for ours, theirs in zip(losses, baseline, strict=True)]
        change, error = math.expm1(statistics.fmean(added)), statistics.stdev(added) / math.sqrt(len(added))
        print(
            f"| {name} | {math.exp(statistics.fmean(losses)):.4f} | {change:+.3%} | {error:.3%} |", flush=True
        )


if __name__ == "__main__":
    main()
