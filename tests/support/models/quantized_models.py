"""Writes a tiny model in each 4-bit and INT8 format, with its dequantised weights as the reference.

compressed-tensors packs its own formats, and transformers unpacks gpt-oss's. The AWQ, GPTQ and ModelOpt
writers are ours, because those libraries need a GPU or pin other versions of torch and transformers.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from twostroke.benchmarks.perplexity import min_max_parameters


class Scheme(NamedTuple):
    config: dict
    # Maps a module's name and weights to its stored tensors and dequantised weights, or to None to skip it.
    quantize: Callable
    file: str = "config.json"


class Checkpoints(NamedTuple):
    quantized: str
    dequantized: str


def _seeded(text):
    return torch.Generator().manual_seed(zlib.crc32(text.encode()))


def round_to_integers(weight, bits, g_idx, symmetric):
    """Returns the codes, the float16 scales and the zero points, the last two as [outputs, groups]."""
    groups, top = [weight[:, g_idx == group] for group in range(g_idx.max() + 1)], 2**bits - 1
    low, high = (torch.stack([end(group, 1) for group in groups], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        low = -(high := torch.maximum(high, -low))
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    return (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top), scales, zeros


def pack_words(codes, bits, order=None):
    """Packs the last dimension into int32 words. Field `i` of a word holds its value `order[i]`."""
    per_word = 32 // bits
    fields = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word)).unflatten(
        -1, (-1, per_word)
    )
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def gptq_tensors(weight, bits, group_size, sym, desc_act=False, checkpoint_format="gptq", order_seed=""):
    inputs = weight.shape[1]
    order = torch.randperm(inputs, generator=_seeded(order_seed)) if desc_act else torch.arange(inputs)
    g_idx = order // (inputs if group_size == -1 else group_size)
    codes, scales, zeros = round_to_integers(weight, bits, g_idx, sym)
    qzeros = pack_words(zeros.T, bits)
    if checkpoint_format == "gptq":
        qzeros -= pack_words(torch.ones(32 // bits), bits)
    tensors = {
        "qweight": pack_words(codes, bits).T,
        "qzeros": qzeros,
        "scales": scales.T,
        "g_idx": g_idx.int(),
    }
    return tensors, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def gptq(lm_head=False, dynamic=None, **fields):
    """Modules that read the same input get the same activation order, apart from layer 1's `v_proj`."""

    def quantize(module, weight):
        own = next((each for each in dynamic or () if re.match(each[2:], module)), None)
        if (module == "lm_head" and not lm_head) or (own or "").startswith("-:"):
            return None
        seed = module if module.endswith("1.self_attn.v_proj") else module.rpartition(".")[0]
        return gptq_tensors(weight, **fields | (dynamic[own] if own else {}), order_seed=seed)

    return Scheme({"quant_method": "gptq", "lm_head": lm_head, "dynamic": dynamic} | fields, quantize)


def awq_tensors(weight, group_size):
    g_idx, order = torch.arange(weight.shape[1]) // group_size, [0, 2, 4, 6, 1, 3, 5, 7]
    codes, scales, zeros = round_to_integers(weight, 4, g_idx, symmetric=False)
    tensors = {"qweight": pack_words(codes.T, 4, order), "qzeros": pack_words(zeros.T, 4, order)}
    return tensors | {"scales": scales.T}, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def awq(group_size):
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "gemm",
        "zero_point": True,
    }
    return Scheme(
        config, lambda module, weight: None if module == "lm_head" else awq_tensors(weight, group_size)
    )


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 8}
_FP4 = {"num_bits": 4, "type": "float"}
# The compression format and the weights' arguments of each config group.
GROUPS = {
    "int4": ("pack-quantized", _INT4),
    "asymmetric int4": ("pack-quantized", _INT4 | {"symmetric": False}),
    "int4 with activation order": ("pack-quantized", _INT4 | {"actorder": "group"}),
    "unpacked int4": ("int-quantized", _INT4),
    "int8": ("pack-quantized", {"strategy": "channel"}),
    "asymmetric int8": ("pack-quantized", _INT4 | {"num_bits": 8, "symmetric": False}),
    "unpacked int8": ("naive-quantized", {"strategy": "tensor", "symmetric": False}),
    "fp8": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
}


def library_tensors(weight, group):
    """Has compressed-tensors quantise a matrix. Its current release no longer writes activation order."""
    layout, stated = GROUPS[group]
    args = QuantizationArgs(**stated | {"actorder": None})
    order = torch.arange(weight.shape[1])
    if "actorder" in stated:
        order = torch.randperm(len(order), generator=_seeded(""))
    weight = weight[:, order.argsort()]
    found = min_max_parameters(weight, args)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    tensors = BaseCompressor.get_value_from_registry(layout).compress(found | {"weight": weight}, scheme)
    if "actorder" in stated:
        codes = unpack_from_int32(tensors["weight_packed"], args.num_bits, weight.shape)[:, order]
        tensors["weight_packed"] = pack_to_int32(codes, args.num_bits)
        tensors["weight_g_idx"] = (order // args.group_size).int()
    scale, zero_point = found["weight_scale"], found["weight_zero_point"]
    rounded = fake_quantize(weight, scale, zero_point, args, global_scale=found.get("weight_global_scale"))
    return tensors, rounded[:, order]


def compressed(*groups):
    """Spreads these groups over the modules. A stack of experts gets one, and other fused modules several."""
    config_groups = {}

    def quantize(module, weight):
        usable = [group for group in groups if weight.shape[1] % GROUPS[group][1].get("group_size", 1) == 0]
        if not usable:
            return None
        target = module
        if expert := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)", module):
            names = "down_proj|w2" if expert[2] in ("down_proj", "w2") else "gate_proj|up_proj|w1|w3"
            target = rf"re:{re.escape(expert[1])}\.\d+\.({names})$"
        group = usable[zlib.crc32(target.encode()) % len(usable)]
        layout, weights = GROUPS[group]
        config_groups.setdefault(group, {"format": layout, "weights": weights, "targets": []})
        config_groups[group]["targets"].append(target)
        return library_tensors(weight, group)

    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": config_groups,
    }
    return Scheme(config, quantize)


def modelopt_tensors(weight):
    tensors, rounded = library_tensors(weight, "nvfp4")
    renamed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
    return renamed | {"weight_scale_2": 1 / tensors["weight_global_scale"][0]}, rounded


def modelopt_nvfp4():
    stated = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.mlp.gate"]}

    def quantize(module, weight):
        return None if module.endswith(("lm_head", ".mlp.gate")) else modelopt_tensors(weight)

    return Scheme({"quantization": stated}, quantize, "hf_quant_config.json")


def modelopt_mixed():
    """Attention is FP8, and the MLPs, the experts and the LM head are NVFP4, as in NVIDIA's Qwen3.6."""
    layers = {}

    def quantize(module, weight):
        is_fp8 = ".self_attn." in module
        layers[re.sub(r"(?<=experts)\..*", "", module)] = {
            "quant_algo": "W8A16_FP8" if is_fp8 else "W4A16_NVFP4"
        }
        return library_tensors(weight, "fp8") if is_fp8 else modelopt_tensors(weight)

    return Scheme(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, quantize
    )


def tensors_of(folder):
    return {
        name: t for path in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(path).items()
    }


def write_checkpoint(source, folder, tensors, stated=None, file="config.json"):
    """Copies the model in `source` with other tensors, and with the quantisation `stated` in `file`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    if stated and file == "config.json":
        stated = json.loads((folder / file).read_text()) | {"quantization_config": stated}
    if stated:
        (folder / file).write_text(json.dumps(stated))
    return str(folder)


def _with_separate_experts(tensors):
    """Returns views of the tensors, in which stacked experts are modules, as quantisers save them."""
    views = {}
    for name, tensor in tensors.items():
        if not (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)):
            views[name] = tensor
            continue
        prefix, is_gpt_oss = stacked[1], f"{stacked[1]}.down_proj_bias" in tensors
        for index, expert in enumerate(tensor):
            expert = expert.t() if is_gpt_oss else expert
            halves = (expert[::2], expert[1::2]) if is_gpt_oss else expert.chunk(2)
            parts = (
                {"down": expert} if stacked[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
            )
            kind = "bias" if stacked[3] else "weight"
            views |= {
                f"{prefix}.{index}.{projection}_proj.{kind}": part for projection, part in parts.items()
            }
    return views


def write_quantized(source, folder, scheme):
    """Quantises every matrix that the scheme accepts, routers included, apart from the embedding."""
    plain, stored = {name: tensor.clone() for name, tensor in tensors_of(source).items()}, {}
    for name, tensor in _with_separate_experts(plain).items():
        module = name.removesuffix(".weight")
        is_matrix = tensor.dim() == 2 and module != name and "embed" not in name
        if result := is_matrix and scheme.quantize(
            module, tensor.clone(memory_format=torch.contiguous_format)
        ):
            stored |= {f"{module}.{suffix}": each for suffix, each in result[0].items()}
            tensor.copy_(result[1])
        else:
            stored[name] = tensor
    quantized = write_checkpoint(source, folder / "quantized", stored, scheme.config, scheme.file)
    return Checkpoints(quantized, write_checkpoint(source, folder / "dequantized", plain))


def write_published_gpt_oss(source, folder):
    """Stores gpt-oss's experts in MXFP4 as OpenAI does. transformers dequantises them for the reference."""
    plain = tensors_of(source)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts = [library_tensors(expert.T.contiguous(), "mxfp4")[0] for expert in stored.pop(name)]
        blocks = torch.stack([each["weight_packed"] for each in experts]).unflatten(-1, (-1, 16))
        scales = torch.stack([each["weight_scale"] for each in experts])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    quantized = write_checkpoint(source, folder / "quantized", stored, stated)
    return Checkpoints(quantized, write_checkpoint(source, folder / "dequantized", plain))
