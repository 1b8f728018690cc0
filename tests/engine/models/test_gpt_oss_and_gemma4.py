"""Compares gpt-oss and Gemma 4 with transformers, and checks how their real shapes are sized."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, logits_on_ranks, rank_of
from support.models.tiny_adapters import ATTENTION, peft_logits, write_adapter
from support.models.tiny_models import reference_logits, reference_model, write_model
from twostroke.benchmarks.speed.models import CONFIGS
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.layers.base import LayerContext
from twostroke.engine.loader.checkpoint import DummyWeights
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.base import UNQUANTIZED
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

GEMMA, GPT_OSS = CONFIGS["Gemma-4-26B-A4B"], CONFIGS["gpt-oss-20b"]


def assert_transformers_logits(folder, ranks, **options):
    with torch.no_grad():
        expected = reference_model(str(folder))(torch.tensor(PROMPTS)).logits[:, -1]
    torch.testing.assert_close(logits_on_ranks(folder, ranks, **options), expected, atol=3e-4, rtol=0)


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_tp_with_ep_adds_each_bias_and_sink_once_and_replicates_kv_heads(tiny_model, family):
    assert_transformers_logits(tiny_model(family), 4, ep_size=2)


def test_a_dense_gemma_with_value_projections_and_biases(tmp_path):
    changes = {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None}
    assert_transformers_logits(write_model(tmp_path, "gemma4_text", attention_bias=True, **changes), 2)


def test_the_text_model_of_a_multimodal_gemma_loads(tiny_model, tmp_path):
    text = reference_model(tiny_model("gemma4_text"))
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "position_embedding_size": 4,
    }
    own = text.config.to_dict() | {"use_bidirectional_attention": "vision", "tie_word_embeddings": True}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma4", text_config=own, vision_config=vision)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert model.config.architectures == ["Gemma4ForConditionalGeneration"]
    assert_transformers_logits(tmp_path, 1)


def test_an_adapter_of_k_proj_also_changes_the_values_that_gemma_takes_from_it(tiny_model, tmp_path):
    folder, prompt = tiny_model("gemma4_text"), PROMPTS[0]
    adapter = write_adapter(folder, tmp_path, target_modules=ATTENTION)
    loaded = LocalEngine(folder, lora_paths=(f"own={adapter}",)).loaded
    spans, pages = [TokenSpan(0, 0, prompt, Sampling(1))], [PageUpdate(0, 0, [n], n) for n in range(2)]
    loaded.runner.forward(SchedulerOutput(spans, pages, adapters={0: loaded.adapters["own"]}))
    expected = peft_logits(folder, adapter, prompt)[-1]
    torch.testing.assert_close(loaded.runner.logits[0], expected, atol=3e-4, rtol=0)
    assert torch.dist(expected, reference_logits(folder, prompt, [0])[0]) > 0.1


@pytest.mark.parametrize(
    ("config", "page_kib", "groups"), [(GPT_OSS, 12 * 32, 2), (GEMMA, 5 * 128, 6)], ids=["gpt-oss", "Gemma 4"]
)
def test_the_real_shape_is_sized_as_transformers_builds_it(tmp_path, config, page_kib, groups):
    source, sharding, layout = rank_of(with_config(tmp_path, config), 0, 1)
    cpu = torch.device("cpu")
    ctx = LayerContext(DummyWeights(cpu), UNQUANTIZED, torch.float32, cpu, TorchKernels(), sharding)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.float32)
    matrices = (each for name, each in theirs.named_parameters() if each.dim() > 1 and "bias" not in name)
    assert source.family(ctx).total_bytes() == sum(each.nbytes for each in matrices)
    assert (layout.page_bytes // 2, len(source.config.pattern)) == (page_kib * 1024, groups)
    assert source.cos_sin_bytes(3) == sum(table.nbytes for table in source.cos_sin(3))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPT_OSS | {"quantization_config": {"quant_method": "quark"}}, "quantised with 'quark'"),
        (GEMMA | {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input=256"),
        (GEMMA | {"num_kv_shared_layers": 6}, "num_kv_shared_layers=6"),
        (GEMMA | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'|is_causal=False"),
        (GEMMA | {"per_layer_config": {"5": {"head_dim": 512}}}, "all full_attention layers the same"),
        (
            GEMMA | {"per_layer_config": {"5": {"intermediate_size": 8}}},
            "not supported for intermediate_size",
        ),
        (GEMMA | {"per_layer_config": {"5": {"skip": ["mlp"]}}}, "not supported for skip"),
        (GEMMA | {"num_global_key_value_heads": 3}, "16 heads cannot share 3 KV heads"),
        (GEMMA | {"final_logit_softcapping": 0.0}, "final_logit_softcapping must be positive"),
        (GEMMA | {"top_k_experts": None}, "enable_moe_block needs"),
    ],
)
def test_what_we_cannot_serve_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        read_model(with_config(tmp_path, config))
