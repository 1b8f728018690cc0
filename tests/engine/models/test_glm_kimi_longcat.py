"""Tests GLM-4.5, Kimi K2 and LongCat-Flash in the forms in which they are published.

`test_moe.py` tests them under TP and EP, and on a GPU.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.harness.thread_ranks import PROMPTS, logits_on_ranks, rank_of
from support.models.fp8_models import FP8, LAYOUTS
from support.models.tiny_models import reference_model, write_model
from twostroke.common.errors import SetupError
from twostroke.engine.kernels.interface import ScaledMatrix
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.layers.base import LayerContext
from twostroke.engine.loader.checkpoint import DummyWeights
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.base import UNQUANTIZED

REMOTE_CODE = {"auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
KIMI_K2 = REMOTE_CODE | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "vocab_size": 163_840,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
GLM_4_5_AIR = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}
GLM_4_5 = GLM_4_5_AIR | {
    "hidden_size": 5120,
    "intermediate_size": 12_288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 92,
    "first_k_dense_replace": 3,
    "n_routed_experts": 160,
}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def tensors_of(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_logits_of(reference, logits):
    with torch.no_grad():
        expected = reference_model(str(reference))(torch.tensor(PROMPTS)).logits[:, -1]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (KIMI_K2, 1026),
        (GLM_4_5, 353),  # its model card's 355 counts the MTP layer, but not the embedding and the LM head
        (GLM_4_5_AIR, 107),
        ({"model_type": "glm4_moe_lite"}, 30),
        (REMOTE_CODE | {"architectures": ["LongcatFlashForCausalLM"]}, 561),  # it has no model_type
        ({"model_type": "longcat_flash", "num_layers": 28, "num_hidden_layers": 28}, 561),
    ],
)
def test_a_published_shape_is_sized_as_its_parameter_count(tmp_path, config, billions):
    """The fields that are left out have transformers' defaults, which are those of the published model."""
    (source, sharding, _), cpu = rank_of(write(tmp_path, config), 0, 1), torch.device("cpu")
    ctx = LayerContext(DummyWeights(cpu), UNQUANTIZED, torch.float32, cpu, TorchKernels(), sharding)
    assert round(source.family(ctx).total_bytes() / 4e9) == billions


def test_kimi_k2_and_the_text_model_of_k2_5_run_as_deepseek_v3(tmp_path):
    deepseek = write_model(tmp_path / "deepseek", "deepseek_v3", n_group=1, topk_group=1)
    text, tensors = config_of(deepseek) | REMOTE_CODE | {"model_type": "kimi_k2"}, tensors_of(deepseek)
    assert_logits_of(deepseek, logits_on_ranks(write(tmp_path / "k2", text, tensors), 2, ep_size=2))

    whole = REMOTE_CODE | {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    whole |= {"tie_word_embeddings": False, "text_config": text}
    for layers in ("layers", "blocks"):  # as Moonshot and as transformers save them
        nested = {f"language_model.{name.replace('layers', layers)}": t for name, t in tensors.items()}
        assert_logits_of(deepseek, logits_on_ranks(write(tmp_path / "k2.5", whole, nested), 1))

    int3 = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 3}}}}
    text["quantization_config"] = int3  # which K2.5 states only in its text model's configuration
    with pytest.raises(SetupError, match="int3 weights"):
        read_model(write(tmp_path / "k2.5", whole))


def test_glm_without_its_qk_norm_and_biases_gives_transformers_logits(tmp_path):
    folder = write_model(tmp_path, "glm4_moe", use_qk_norm=False, attention_bias=False)
    assert_logits_of(folder, logits_on_ranks(folder, 1))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "compressed-tensors channels with the head"),
        ("glm4_moe_lite", "compressed-tensors blocks"),
        ("longcat_flash", "fp8 blocks"),
    ],
)
def test_an_fp8_checkpoint_with_an_mtp_layer_loads(tiny_model, tmp_path, monkeypatch, family, layout):
    """Activations stay unrounded here, so that transformers can be the reference with dequantised weights."""
    monkeypatch.setattr("twostroke.engine.quantization.formats.scaled.ScaledMatrix", unrounded_matrix)
    layout, plain, stored = LAYOUTS[layout], tensors_of(tiny_model(family)), {}
    for name in [name for name in plain if "proj" in name and name.endswith(".weight")]:
        rows, columns = (
            torch.arange(n) // size for n, size in zip(plain[name].shape, layout.block, strict=True)
        )
        scales = torch.linspace(0.01, 0.02, (rows[-1] + 1) * (columns[-1] + 1)).view(rows[-1] + 1, -1)
        stored[name] = (plain[name] / scales[rows][:, columns]).to(FP8)
        stored[name.removesuffix("weight") + layout.scale_name] = scales
        plain[name] = stored[name].float() * scales[rows][:, columns]
    stored["model.layers.2.eh_proj.weight"] = stored["model.mtp.layers.0.eh_proj.weight"] = torch.empty(0)
    config = config_of(tiny_model(family))
    fp8 = write(tmp_path / "fp8", config | {"quantization_config": layout.config}, plain | stored)
    assert_logits_of(write(tmp_path / "plain", config, plain), logits_on_ranks(fp8, 2))


def unrounded_matrix(values, scales, group_size, *_):
    return ScaledMatrix(values, scales, group_size, False, None)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("longcat_flash", "mla_scale_kv_lora", False),
        ("longcat_flash", "zero_expert_type", "zero"),
        ("longcat_flash", "router_bias", True),
        ("longcat_flash", "ngram_vocab_size_ratio", 78),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("glm4_moe_lite", "attention_bias", True),
    ],
)
def test_a_variant_that_we_cannot_compute_is_refused_by_name(tiny_model, tmp_path, family, field, value):
    with pytest.raises(SetupError, match=field):
        read_model(write(tmp_path, config_of(tiny_model(family)) | {field: value}))


def test_longcat_refuses_to_split_a_layer_or_to_give_a_rank_only_zero_experts(tiny_model, tmp_path):
    with pytest.raises(SetupError, match="--pp-size must divide this model's 2 layers"):
        logits_on_ranks(tiny_model("longcat_flash"), 1, stages=4)
    with pytest.raises(SetupError, match="--ep-size 4 cannot divide this model's 2 experts"):
        rank_of(write(tmp_path, config_of(tiny_model("longcat_flash")) | {"n_routed_experts": 2}), 0, 4, 4)
