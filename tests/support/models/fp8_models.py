"""Writes a tiny model in each published FP8 format, and runs transformers with the same quantisation."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from twostroke.engine.quantization.online import least_error_scales

from .tiny_models import reference_model

FP8 = torch.float8_e4m3fn
ALL = 10**6  # a block height or width that covers the whole matrix


class Layout(NamedTuple):
    config: dict
    block: tuple[int, int]
    inputs: str | None  # "dynamic", or the name of the static scale
    shape: tuple[int, ...] | None = None  # of a stored weight scale, if that is not the grid of blocks
    scale_name: str = "weight_scale"
    ignored: tuple[str, ...] = ("lm_head",)
    kv_names: tuple[str, ...] = ()
    kv_count: int = 1
    file: str = "config.json"
    unrounded: tuple[str, ...] = ()  # FP8 modules that share their input with an ignored one


def compressed(weights, inputs, **more):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "block_structure": None}
    group = {
        "targets": ["Linear"],
        "weights": numbers | weights,
        "input_activations": inputs and numbers | inputs,
    }
    stated = {"format": "float-quantized", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "sparsity_config": {}} | stated | more


def modelopt(algorithm):
    stated = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt", "version": "0.31.0"}, "quantization": stated}


_FP8_KV = {"num_bits": 8, "type": "float", "dynamic": False}
_SOME = ("lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.k_proj")
_BESIDE = {"file": "hf_quant_config.json", "kv_names": ("k_proj.k_scale", "v_proj.v_scale")}
LAYOUTS = {
    "fp8 static": Layout(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        *((ALL, ALL), "input_scale", ()),
        kv_names=("kv_scale",),
    ),
    "fp8 dynamic with modules left out": Layout(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _SOME},
        *((ALL, ALL), "dynamic", ()),
        ignored=_SOME,
        unrounded=("model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.v_proj"),
    ),
    "fp8 blocks": Layout(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [40, 32]},
        *((40, 32), "dynamic"),
        scale_name="weight_scale_inv",
    ),
    "compressed-tensors static": Layout(
        compressed(
            {"strategy": "tensor"}, {"strategy": "tensor"}, format="naive-quantized", kv_cache_scheme=_FP8_KV
        ),
        *((ALL, ALL), "input_scale", (1,)),
        kv_names=("k_scale", "v_scale"),
    ),
    "compressed-tensors channels with the head": Layout(
        compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}, ignore=[]),
        *((1, ALL), "dynamic"),
        ignored=(),
        kv_names=("k_scale", "v_scale"),
        kv_count=2,
    ),
    "compressed-tensors blocks": Layout(
        compressed(
            {"strategy": "block", "block_structure": [32, 64]}, {"strategy": "group", "dynamic": True}
        ),
        *((32, 64), "dynamic"),
    ),
    "compressed-tensors weights alone": Layout(compressed({"strategy": "channel"}, None), (1, ALL), None),
    "modelopt": Layout(modelopt("FP8"), (ALL, ALL), "input_scale", (), **_BESIDE),
    "modelopt channels in config.json": Layout(
        {
            "quant_method": "modelopt",
            "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN",
            "ignore": ["lm_head"],
            "kv_cache_scheme": _FP8_KV,
        },
        *((1, ALL), "dynamic", (-1,)),
    ),
    "modelopt blocks": Layout(modelopt("fp8_pb_wo"), (128, 128), None, (-1, 1, 1, 1), **_BESIDE),
}


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def _round_input(scale, normed=False):
    def hook(_, inputs):
        largest = inputs[0].abs().amax(-1, keepdim=True)
        return rounded(inputs[0], scale or (largest / 448 if normed else 2 ** (largest.log2().floor() - 7)))

    return hook


def _attend_rounded(module, queries, keys, values, *rest, **more):
    keys, values = map(rounded, (keys, values), module.kv_scales)
    return sdpa_attention_forward(module, queries, keys, values, *rest, **more)


AttentionInterface.register("fp8_kv", _attend_rounded)


class Reference:
    """Quantises the model in `source`. `tensors` is the result as a checkpoint holds it."""

    def __init__(self, source, layout):
        self._source, self._layout = Path(source), layout
        self._model = copy.deepcopy(reference_model(source)).requires_grad_(False)
        self.tensors = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        for name, module in self._model.named_modules():
            if isinstance(module, torch.nn.Linear) and name not in layout.ignored:
                self._quantise(name, module)
        if not layout.config:  # as `--quantization fp8` does
            head = self._model.lm_head
            scales = head.weight.abs().amax(1, keepdim=True) / 127
            head.weight = torch.nn.Parameter((head.weight / scales).round() * scales, requires_grad=False)
        if self._model.config.tie_word_embeddings:
            del self.tensors["lm_head.weight"]
        self._kv_scales = torch.ones(2, 2, layout.kv_count, 1, 1)  # layer, key or value, head
        if layout.kv_names:  # some of them small enough to saturate
            self._kv_scales *= torch.linspace(0.007, 0.03, 4 * layout.kv_count).view_as(self._kv_scales)
            self._kv_scales[:, 1] = self._kv_scales[:, len(layout.kv_names) - 1]
        for index, scales in enumerate(self._kv_scales):
            for name, scale in zip(layout.kv_names, scales, strict=False):
                self.tensors[f"model.layers.{index}.self_attn.{name}"] = scale.squeeze().clone()

    def _quantise(self, name, module):
        layout, weight, (height, width) = self._layout, module.weight, self._layout.block
        values, scales = torch.empty_like(weight, dtype=FP8), []
        for row in range(0, len(weight), height):
            scales.append([])
            for column in range(0, weight.shape[1], width):
                block = slice(row, row + height), slice(column, column + width)
                part = weight[block]
                scale = part.abs().max() / 448 if layout.config else least_error_scales(part)[0, 0]
                scales[-1].append(scale)
                values[block] = (part / scale).to(FP8)
                weight[block] = values[block].float() * scale
        scales = torch.tensor(scales)
        self.tensors[f"{name}.weight"] = values
        self.tensors[f"{name}.{layout.scale_name}"] = (
            scales if layout.shape is None else scales.view(layout.shape)
        )
        if layout.inputs == "dynamic":
            if name not in layout.unrounded:
                module.register_forward_pre_hook(
                    _round_input(None, not name.endswith(("o_proj", "down_proj", "head")))
                )
        elif layout.inputs:  # fused modules share their input, and use the largest of their scales
            module.register_forward_pre_hook(_round_input(scale := 0.017 if "down" in name else 0.011))
            is_smaller = name.endswith(("q_proj", "v_proj", "gate_proj"))
            self.tensors[f"{name}.{layout.inputs}"] = torch.tensor(scale * (0.7 if is_smaller else 1))

    def write(self, folder):
        config, stated = json.loads((self._source / "config.json").read_text()), self._layout.config
        (folder / self._layout.file).write_text(json.dumps(stated))
        inline = {"quantization_config": stated} if self._layout.file == "config.json" else {}
        (folder / "config.json").write_text(json.dumps(config | inline))
        save_file(self.tensors, folder / "model.safetensors")
        return folder

    def last_logits(self, prompts, fp8_kv):
        """Returns the logits after each prompt. All prompts must have the same length."""
        for layer, scales in zip(self._model.model.layers, self._kv_scales, strict=True):
            layer.self_attn.kv_scales = scales
        self._model.set_attn_implementation("fp8_kv" if fp8_kv else "sdpa")
        return self._model(torch.tensor(prompts)).logits[:, -1]
