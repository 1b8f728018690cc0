"""The linear-attention hybrids: their published checkpoints and sizes, and what they refuse."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, logits_on_ranks, planned_bytes, rank_of
from support.models.tiny_adapters import ATTENTION, peft_logits, write_adapter
from support.models.tiny_models import (
    is_greedy_answer,
    random_prompts,
    reference_model,
    write_model,
)
from twostroke.benchmarks.speed.models import CONFIGS
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.online import ONLINE_FP8
from twostroke.engine.runner.page_copies import copy_pages
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def tensors_of(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same_logits(logits, model):
    with torch.no_grad():
        torch.testing.assert_close(logits, model(torch.tensor(PROMPTS)).logits[:, -1], atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_chunked_and_cached_prompts_give_transformers_tokens(tiny_model, family):
    path, prompts = tiny_model(family), random_prompts(2, 260)
    engine = LocalEngine(path, chunked_prefill_size=100)
    answers = engine.generate(prompts, 6)
    assert all(is_greedy_answer(path, *each) for each in zip(prompts, answers, strict=True))
    assert engine.generate(prompts, 6) == answers and engine.stats.prompt_tokens_cached_total == 128


def test_a_multimodal_checkpoint_with_stacked_experts_and_an_mtp_head(tiny_model, tmp_path):
    text = reference_model(tiny_model("qwen3_5_moe_text"))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    config.architectures = [type(model).__name__]
    config.save_pretrained(tmp_path)
    save_file(model.state_dict() | {"mtp.fc.weight": torch.zeros(2, 2)}, tmp_path / "model.safetensors")
    assert_same_logits(logits_on_ranks(tmp_path, 4, ep_size=2), model)


def test_kimi_linear_as_published_names_only_its_moe_blocks_block_sparse_moe(tiny_model, tmp_path):
    folder = tiny_model("kimi_linear")
    tensors = {
        name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): t for name, t in tensors_of(folder).items()
    }
    save_file(tensors, write_config(tmp_path, config_of(folder)) / "model.safetensors")
    assert_same_logits(logits_on_ranks(tmp_path, 4), reference_model(folder))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_an_fp8_checkpoint_keeps_each_reordered_row_with_its_block_scale(tiny_model, tmp_path, family):
    """The first copy is FP8 with unquantised activations, and the second holds the same values in float32."""
    quantized, rounded, tensors = tmp_path / "fp8", tmp_path / "rounded", tensors_of(tiny_model(family))
    stored, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "in_proj_qkv" in name or "in_proj_z" in name]:
        scales = 0.01 + torch.rand(len(tensors[name]) // 32, 2, generator=generator) / 50
        factors = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        stored[name], stored[f"{name}_scale"] = (tensors[name] / factors).to(FP8), scales
        tensors[name] = stored[name].float() * factors
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [32, 32]}
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    fields = {"quantization_config": scheme | {"config_groups": {"all": {"weights": weights}}}}
    for folder, changes, contents in ((quantized, fields, stored), (rounded, {}, tensors)):
        folder.mkdir()
        save_file(
            contents, write_config(folder, config_of(tiny_model(family)) | changes) / "model.safetensors"
        )
    torch.testing.assert_close(logits_on_ranks(quantized, 2), logits_on_ranks(rounded, 1), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "num_groups", "state_mib"),
    [
        (CONFIGS["Qwen3.5-27B"], 4, 150),
        (CONFIGS["Qwen3.5-35B-A3B"], 4, 63),
        ({"model_type": "qwen3_next"}, 4, 75),
        (
            {
                "model_type": "kimi_linear",
                "layer_types": [
                    *(["linear_attention"] * 3 + ["full_attention"]) * 6,
                    "linear_attention",
                    "linear_attention",
                    "full_attention",
                ],
            },
            4,
            51,
        ),
    ],
    ids=["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B", "Kimi-Linear-48B-A3B"],
)
def test_the_published_shapes_are_sized_as_transformers_builds_them(tmp_path, config, num_groups, state_mib):
    save_file({}, write_config(tmp_path, config) / "model.safetensors")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert planned_bytes(tmp_path) / 4 == pytest.approx(model.num_parameters(), rel=1e-3)
    layout = read_model(tmp_path).config.kv_layout(16, "bfloat16")
    assert len(layout.groups) == num_groups
    assert round(sum(group.state_pages for group in layout.groups) * layout.page_bytes / 2**20) == state_mib


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
        ("qwen3_5_text", {"linear_num_value_heads": 6}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}),
        ("kimi_linear", {"mla_use_nope": False}),
    ],
    ids=str,
)
def test_what_transformers_cannot_compute_is_refused_by_name(tiny_model, tmp_path, family, changes):
    with pytest.raises(SetupError, match=next(iter(changes))):
        read_model(write_config(tmp_path, config_of(tiny_model(family)) | changes))


def test_a_hybrid_is_refused_as_a_draft_model(tiny_model, model):
    with pytest.raises(SetupError, match=r"cannot use the draft model .* recurrent"):
        LocalEngine(
            model, speculative_algorithm="STANDALONE", speculative_draft_model_path=tiny_model("qwen3_next")
        )


def test_an_adapter_may_target_all_but_the_recurrent_input_projections(tiny_model, tmp_path):
    folder, prompt = tiny_model("qwen3_5_text"), PROMPTS[0]
    adapter = write_adapter(folder, tmp_path / "served", target_modules=[*ATTENTION, "out_proj", "up_proj"])
    loaded = LocalEngine(folder, lora_paths=(f"own={adapter}",)).loaded
    spans, pages = (
        [TokenSpan(0, 0, prompt, Sampling(1))],
        [PageUpdate(0, 0, [2 * n, 2 * n + 1], n) for n in range(3)],
    )
    loaded.runner.forward(SchedulerOutput(spans, pages, adapters={0: loaded.adapters["own"]}))
    torch.testing.assert_close(
        loaded.runner.logits[0], peft_logits(folder, adapter, prompt)[-1], atol=3e-4, rtol=0
    )
    refused = write_adapter(folder, tmp_path / "refused", target_modules=["in_proj_z"])
    with pytest.raises(SetupError, match="in_proj_z"):
        LocalEngine(folder, lora_paths=(refused,))


def test_fp8_weights_and_an_fp8_kv_cache_stay_close_to_float32(tmp_path):
    """The model is shallow and has small weights, because the usual one amplifies any rounding."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_model(tmp_path, "qwen3_5_text", spread=0.05, **layers)
    exact = logits_on_ranks(folder, 1)
    for rounded in (
        logits_on_ranks(folder, 2, ONLINE_FP8),
        logits_on_ranks(folder, 1, kv_cache_dtype="fp8_e4m3"),
    ):
        assert 0 < torch.dist(rounded, exact) < 0.2 * exact.norm()


def test_pdmux_and_pages_that_a_nan_has_passed_through_do_not_change_the_answer(tiny_model):
    path, prompts = tiny_model("qwen3_5_text"), random_prompts(1, 2, 70)
    engine = LocalEngine(path, enable_pdmux=True, cpu_threads=2, chunked_prefill_size=50)
    engine.loaded.kv.fill_(torch.nan)
    answers = engine.generate(prompts, 5)
    assert all(is_greedy_answer(path, *each) for each in zip(prompts, answers, strict=True))


def test_ranks_may_not_outnumber_the_state_heads(tiny_model, tmp_path):
    write_config(tmp_path, config_of(tiny_model("qwen3_5_text")) | {"linear_num_key_heads": 2})
    with pytest.raises(SetupError, match=r"2 state heads evenly; these sizes can: 1, 2$"):
        rank_of(tmp_path, 0, 4)


@pytest.mark.parametrize("copies", [[(n, 19 - n) for n in range(9)], [(n, n + 1) for n in range(9)]])
def test_many_page_copies_act_as_if_they_ran_in_order(copies):
    pool = torch.arange(80.0).view(20, 4)
    expected = pool.clone()
    for source, target in copies:
        expected[target] = expected[source]
    copy_pages(pool, copies)
    assert torch.equal(pool, expected)
