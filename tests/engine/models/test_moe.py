"""Compares MoE models with transformers: under TP and EP, from FP8 checkpoints, and in bf16 on a GPU."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, last_logits, logits_on_ranks, planned_bytes
from support.models.fp8_models import compressed
from support.models.tiny_models import reference_model, write_model
from twostroke.engine.loader import checkpoint as weights
from twostroke.engine.models.source import read_model

MOE_FAMILIES = [
    "qwen3_moe",
    "mixtral",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "longcat_flash",
]


def expected_logits(folder):
    with torch.no_grad():
        return reference_model(str(folder))(torch.tensor(PROMPTS)).logits[:, -1]


@pytest.mark.parametrize(("ranks", "ep_size"), [(2, 1), (4, 2), (4, 4)])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_any_tp_and_ep_size_gives_transformers_logits(tiny_model, family, ranks, ep_size):
    logits = logits_on_ranks(tiny_model(family), ranks, ep_size=ep_size)
    torch.testing.assert_close(logits, expected_logits(tiny_model(family)), atol=1e-4, rtol=1e-4)


# These are DeepSeek's own field names. The two mscales differ, so that confusing them fails the test.
OLD_YARN = {
    "type": "yarn",
    "factor": 40,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
PUBLISHED = {
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekConfig"},
    "rope_parameters": None,
    "rope_scaling": OLD_YARN | {"original_max_position_embeddings": 64},
    "rope_theta": 10000,
    "moe_layer_freq": 1,
    "rms_norm_eps": 0.01,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v2", PUBLISHED | {"topk_method": "greedy", "scoring_func": "softmax"}),
        ("deepseek_v3", PUBLISHED | {"rope_interleave": False, "norm_topk_prob": False}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_other_settings_of_a_family_give_transformers_logits(tiny_model, tmp_path, family, changes):
    path = shutil.copytree(tiny_model(family), tmp_path / "model") / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: v for name, v in config.items() if v or name != "rope_parameters"}))
    expected = expected_logits(path.parent)
    assert not torch.allclose(expected, expected_logits(tiny_model(family)), atol=1e-2)
    torch.testing.assert_close(logits_on_ranks(path.parent, 1), expected, atol=1e-4, rtol=1e-4)


def test_qwen_may_have_experts_in_only_some_layers(tiny_model, tmp_path):
    config = json.loads(Path(tiny_model("qwen3_moe"), "config.json").read_text())
    config |= {"num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_model(tmp_path).config.arch.moe.layers == (1, 5)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_experts_may_be_saved_stacked_as_transformers_holds_them(tiny_model, tmp_path, family):
    folder = tiny_model(family)
    tensors = reference_model(folder).state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(f"{folder}/config.json", tmp_path)
    logits = logits_on_ranks(tmp_path, 4, ep_size=2)
    torch.testing.assert_close(logits, expected_logits(folder), atol=1e-4, rtol=1e-4)


def test_a_file_is_opened_once_for_many_small_tensors_and_closed_after_enough(tiny_model, monkeypatch):
    folder, opened, real = Path(tiny_model("mixtral")), [], weights.safe_open
    checkpoint, norm = weights.Checkpoint(folder, folder), torch.empty(64)
    monkeypatch.setattr(weights, "safe_open", lambda *args: opened.append(args) or real(*args))
    monkeypatch.setattr(weights, "_BYTES_BEFORE_CLOSING", 9 * norm.nbytes)
    for _ in range(30):
        checkpoint.fill("model.norm.weight", norm, [weights.ShardRange.whole(64)])
    assert len(opened) == 3


def test_the_planned_size_equals_that_of_the_checkpoint(tiny_model):
    folder = tiny_model("deepseek_v3")
    tensors = reference_model(folder).state_dict()
    stored = sum(t.nbytes for name, t in tensors.items() if t.dim() > 1)
    assert planned_bytes(folder) == stored


def test_fp8_experts_and_kv_b_proj_without_fp8_activations_match_their_dequantised_weights(
    tiny_model, tmp_path
):
    fp8, plain = (shutil.copytree(tiny_model("deepseek_v3"), tmp_path / name) for name in ("fp8", "plain"))
    for path in plain.glob("*.safetensors"):
        dequantised, stored = load_file(path), load_file(fp8 / path.name)
        for name in [name for name in stored if ".experts." in name or "kv_b_proj" in name]:
            scales = torch.rand([size // 8 for size in stored[name].shape]) / 100 + 0.01
            each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
            stored[name], stored[f"{name}_scale_inv"] = (stored[name] / each).to(torch.float8_e4m3fn), scales
            dequantised[name] = stored[name].float() * each
        for folder, tensors in ((fp8, stored), (plain, dequantised)):
            save_file({n: t.clone() for n, t in tensors.items()}, folder / "new", {"format": "pt"})
            (folder / "new").replace(folder / path.name)
    config = json.loads((fp8 / "config.json").read_text())
    config["quantization_config"] = compressed({"strategy": "block", "block_structure": [8, 8]}, None)
    (fp8 / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits_on_ranks(fp8, 2), expected_logits(plain), atol=1e-4, rtol=1e-4)


def with_heads(count, **sizes):
    return {
        "spread": 0.05,
        "hidden_size": 512,
        "num_attention_heads": count,
        "num_key_value_heads": count,
    } | sizes


# Each family's published attention heads, in a narrow model.
MLA_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
PUBLISHED_HEADS = {
    "glm4_moe": with_heads(24, num_key_value_heads=2, head_dim=128),
    "glm4_moe_lite": with_heads(
        20, **MLA_SIZES | {"qk_nope_head_dim": 192, "v_head_dim": 256}, q_lora_rank=768
    ),
    "longcat_flash": with_heads(8, **MLA_SIZES, head_dim=64),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", PUBLISHED_HEADS)
def test_bf16_logits_with_published_heads(tmp_path, family):
    assert_within_twice_the_error_of_transformers(write_model(tmp_path, family, **PUBLISHED_HEADS[family]))


@pytest.mark.gpu
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_bf16_logits_are_within_twice_the_error_of_transformers(tiny_model, family):
    assert_within_twice_the_error_of_transformers(tiny_model(family))


def assert_within_twice_the_error_of_transformers(folder):
    """Compares the median prompt, because rounding sometimes makes either side pick another expert."""
    ours = last_logits(LocalEngine(folder, device="cuda", dtype="bfloat16").loaded.runner)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        theirs = model(torch.tensor(PROMPTS).cuda()).logits[:, -1].float().cpu()
    error, allowed = ((each - expected_logits(folder)).norm(dim=1).median() for each in (ours, theirs))
    assert error <= 2 * allowed
