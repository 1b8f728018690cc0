"""DeepSeek V3.2 and GLM-5: what their indexers add to the checks that every family goes through."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, build_model, last_logits, logits_on_ranks, rank_of
from support.models.tiny_models import is_greedy_answer, random_prompts, reference_model
from twostroke.common.errors import SetupError
from twostroke.engine.models.source import read_model


def expected_logits(folder):
    with torch.no_grad():
        return reference_model(str(folder))(torch.tensor(PROMPTS)).logits[:, -1]


def with_changes(folder, copy, **changes):
    path = shutil.copytree(folder, copy) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


def test_the_selection_changes_the_logits_as_it_does_in_transformers(tiny_model, tmp_path):
    folder = with_changes(tiny_model("deepseek_v32"), tmp_path / "top 3", index_topk=3)
    expected = expected_logits(folder)
    assert not torch.allclose(expected, expected_logits(tiny_model("deepseek_v32")), atol=1e-2)
    torch.testing.assert_close(logits_on_ranks(folder, 4, ep_size=2), expected, atol=1e-4, rtol=1e-4)


def test_drafted_tokens_select_from_the_drafts_before_them(tiny_model):
    folder, (prompt,) = tiny_model("glm_moe_dsa"), random_prompts(10)
    engine = LocalEngine(folder, speculative_algorithm="STANDALONE", speculative_draft_model_path=folder)
    assert is_greedy_answer(folder, prompt, engine.generate([prompt], 16)[0])
    assert engine.stats.spec_accepted_tokens_total > 0


def test_an_fp8_key_projection_loads_beside_unquantised_head_weights(tiny_model, tmp_path):
    """Published FP8 checkpoints quantise `wk` but not `weights_proj`, and the indexer fuses the two."""
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    fp8 = with_changes(tiny_model("glm_moe_dsa"), tmp_path / "fp8", quantization_config=quantization)
    plain = with_changes(tiny_model("glm_moe_dsa"), tmp_path / "plain")
    for path in Path(tiny_model("glm_moe_dsa")).glob("*.safetensors"):
        stored, dequantised = load_file(path), load_file(path)
        for name in [name for name in stored if name.endswith("wk.weight")]:
            each = (scales := torch.tensor([[0.01, 0.03]])).repeat_interleave(32, 1)
            stored[name], stored[f"{name}_scale_inv"] = (stored[name] / each).to(torch.float8_e4m3fn), scales
            dequantised[name] = stored[name].float() * each
        save_file(stored, fp8 / path.name, {"format": "pt"})
        save_file(dequantised, plain / path.name, {"format": "pt"})
    torch.testing.assert_close(logits_on_ranks(fp8, 1), expected_logits(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "fields", "num_indexers"),
    [
        ("deepseek_v32", {}, 61),
        ("glm_moe_dsa", {}, 78),
        ("glm_moe_dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 3}, 21),
    ],
    ids=["V3.2", "GLM-5", "GLM-5.2"],
)
def test_the_published_shapes_cache_704_values_a_token_and_layer(tmp_path, model_type, fields, num_indexers):
    AutoConfig.for_model(model_type, **fields).save_pretrained(tmp_path)  # the defaults are those shapes
    config = read_model(tmp_path).config
    assert len(config.arch.mla.indexer.layers) == num_indexers
    assert config.kv_layout(16, "bfloat16").per_rank(8).page_bytes == config.layers * 16 * 704 * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_types": ["shared", "full", "full", "full"]},
        {"indexer_types": ["full"]},
        {"layer_types": ["full_attention"] * 4},
        {"indexer_rope_interleave": False},
        {"rope_interleave": False},
        {"index_topk": 0},
        {"index_head_dim": 8},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(tiny_model, tmp_path, changes):
    with pytest.raises(SetupError, match=next(iter(changes))):
        read_model(with_changes(tiny_model("glm_moe_dsa"), tmp_path / "model", **changes))


def test_a_stage_cannot_start_with_a_layer_that_reuses_a_selection(tiny_model):
    source, sharding, _ = rank_of(folder := tiny_model("glm_moe_dsa"), 0, 1, stage=1, stages=4)
    with pytest.raises(SetupError, match="--pp-size a stage starts at layer 1"):
        build_model(folder, source, sharding)


@pytest.mark.gpu
def test_bf16_logits_in_cuda_graphs_are_within_twice_the_error_of_transformers(tiny_model):
    """Compares the median prompt, because rounding sometimes makes either side select another token."""
    folder = tiny_model("glm_moe_dsa")
    engine = LocalEngine(folder, device="cuda", dtype="bfloat16", max_running_requests=len(PROMPTS))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        theirs = model(torch.tensor(PROMPTS).cuda()).logits[:, -1].float().cpu()
    both = last_logits(engine.loaded.runner), theirs
    error, allowed = ((each - expected_logits(folder)).norm(dim=1).median() for each in both)
    assert error <= 2 * allowed
