"""Tests the transformers back end on a few families. `benchmarks/architectures.py` tries all the others."""

import functools
import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, last_logits, logits_on_ranks, planned_bytes
from support.models.tiny_models import random_prompts, reference_tokens, write_tokenizer
from support.servers.clusters import CPU, Cluster, generate_together
from twostroke.benchmarks.tiny_models import logits_of, write_tiny, wrong_answers
from twostroke.common.errors import SetupError
from twostroke.engine.models.source import read_model

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
FAMILIES = {
    "gpt2": {},  # learned positions, tied embeddings, and no `tp_plan`
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},  # windows and its own scale
    "phi3": {"hidden_size": 96, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
    "granite": {"attention_multiplier": 0.25, "logits_scaling": 3.0, "attention_bias": True},
    "minimax_m2": {},  # its experts are stored one by one, and transformers stacks them
    "llama4_text": {"attention_chunk_size": 128, "floor_scale": 100},
    "olmo2": {},
    "olmo": {"clip_qkv": 8.0},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Returns the folder of a family's tiny model, and transformers' model."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_tiny(folder, family, **{"num_hidden_layers": 2} | FAMILIES[family])

    return write


def edited(folder, copy, **fields):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return copy


def assert_same_logits(logits, model, tolerance=1e-4):
    expected = torch.stack([logits_of(model, prompt)[-1] for prompt in PROMPTS])
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi3", "granite", "minimax_m2", "llama4_text"])
def test_auto_falls_back_and_gives_transformers_tokens_batched_chunked_and_cached(tiny, family, caplog):
    folder, model = tiny(family)
    with caplog.at_level(logging.INFO):
        engine = LocalEngine(folder, chunked_prefill_size=32)
    assert "has no native implementation, so it runs on the transformers back end" in caplog.text
    assert wrong_answers(engine.generate, model) == []
    assert_same_logits(last_logits(engine.loaded.runner), model)
    assert planned_bytes(folder) == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("family", "ranks"), [("granite", 2), ("granite", 4), ("minimax_m2", 2), ("gpt2", 2)]
)
def test_tensor_parallel_ranks_give_transformers_logits(tiny, family, ranks):
    folder, model = tiny(family)
    assert_same_logits(logits_on_ranks(folder, ranks), model)


def test_only_modules_with_the_same_arithmetic_get_the_engines_kernels(tiny):
    def fused(family):
        return set(LocalEngine(tiny(family)[0]).loaded.runner._model.fused_modules)

    assert fused("granite") == {"GraniteAttention", "GraniteMLP", "GraniteRMSNorm"}
    assert fused("olmo") == {"OlmoMLP"}, "its attention clamps the queries, keys and values"


@pytest.mark.parametrize(("family", "limit"), [("phi3", 64), ("llama4_text", 99)])
def test_the_context_ends_where_the_models_arithmetic_would_depend_on_its_length(tiny, family, limit):
    with pytest.raises(SetupError, match=f"beyond this model's limit of {limit}"):
        LocalEngine(tiny(family)[0], context_length=limit + 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bloom"}, "does not go through transformers' attention interface"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "layer_types has 'conv' layers"),
        ({"model_type": "olmo2", "is_causal": False}, "is not causal"),
        ({"model_type": "mistral3", "transformers_weights": "b.safetensors"}, "transformers_weights="),
        ({"model_type": "olmo2", "sliding_window": 8}, "ignore sliding_window=8"),
        (
            {"model_type": "olmo2", "architectures": ["Olmo2ForSequenceClassification"]},
            "is not the causal LM",
        ),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "own code is never run"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused_before_its_weights_are_read(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 2} | config))
    with pytest.raises(SetupError, match=message):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_impl": "native"}, "'Olmo2ForCausalLM' is not supported"),
        ({"quantization": "fp8"}, "--quantization is not implemented for the transformers back end"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8_e4m3 is not implemented"),
    ],
)
def test_a_flag_that_needs_the_engines_layers_is_refused(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        LocalEngine(tiny("olmo2")[0], **settings)


@pytest.mark.parametrize("axis", [0, 1], ids=["across requests", "along a sequence"])
def test_the_self_check_catches_a_slight_mixing_of_tokens_even_in_bfloat16(tiny, monkeypatch, axis):
    folder, forward = tiny("olmo2")[0], modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda mlp, x: forward(mlp, x + x.roll(1, axis) / 100)
    )
    with pytest.raises(SetupError, match="'olmo2': in the self-check"):
        LocalEngine(folder, dtype="bfloat16")


def test_bfloat16_passes_the_self_check_and_stays_near_float32(tiny):
    folder, model = tiny("granite")
    assert_same_logits(last_logits(LocalEngine(folder, dtype="bfloat16").loaded.runner), model, 0.1)


def test_a_missing_tensor_is_named_and_dummy_weights_need_none(tiny, tmp_path):
    tensors = load_file(weights := edited(tiny("olmo2")[0], tmp_path) / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if name != "model.norm.weight"}, weights)
    with pytest.raises(SetupError, match=r"no tensor 'model\.norm\.weight'"):
        LocalEngine(tmp_path)
    first, second = (last_logits(LocalEngine(tmp_path, load_format="dummy").loaded.runner) for _ in range(2))
    assert torch.equal(first, second) and first.std() > 0


def test_an_fp8_checkpoint_is_dequantised(tiny, tmp_path):
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder, model = tiny("minimax_m2")
    tensors = load_file(weights := edited(folder, tmp_path, quantization_config=stated) / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name or "o_proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.tensor([[0.01]])
        tensors[name] = (tensors[name] / 0.01).to(torch.float8_e4m3fn)
    save_file(tensors, weights)
    assert_same_logits(last_logits(LocalEngine(tmp_path).loaded.runner), model, 0.2)


def test_the_fingerprint_covers_every_field_and_the_implementation_but_not_the_path(
    tiny, tiny_model, tmp_path
):
    def digest(folder, *model_impl):
        return read_model(folder, *model_impl).config.digest()

    folder, native = tiny("granite")[0], edited(tmp_path.joinpath(tiny_model("qwen3")), tmp_path / "native")
    assert digest(folder) == digest(edited(folder, tmp_path / "copy"))
    assert digest(folder) != digest(edited(folder, tmp_path / "copy", residual_multiplier=0.5))
    assert digest(native) == digest(native, "native") != digest(native, "transformers")


def test_a_model_type_that_only_borrows_a_native_architectures_name_falls_back(tmp_path):
    config = {"model_type": "internlm3", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_model(tmp_path).config.arch.transformers


@pytest.mark.slow
def test_a_cluster_hands_kv_off_between_unequal_tp_sizes(tiny):
    folder, prompts = write_tokenizer(tiny("granite")[0]), random_prompts(70, 9)
    with Cluster(folder, *CPU, "--chunked-prefill-size", 32, prefill=("--tp-size", 2)) as cluster:
        answers = generate_together(cluster.router, prompts, 8)
    assert answers == [reference_tokens(folder, prompt, 8) for prompt in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi3", "minimax_m2"])
def test_a_gpu_gives_transformers_logits_within_bfloat16s_error(tiny, family):
    folder, model = tiny(family)
    settings = {"max_running_requests": len(PROMPTS), "chunked_prefill_size": 48}
    runner = LocalEngine(folder, device="cuda", dtype="bfloat16", **settings).loaded.runner
    expected = torch.stack([logits_of(model, prompt)[-1] for prompt in PROMPTS])
    errors = (last_logits(runner) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.05  # in a few rows, rounding picks another expert
    assert bool(runner.graph_shapes) == runner.can_be_captured
    assert runner.can_be_captured or family == "minimax_m2"  # torch's grouped GEMM syncs on older GPUs
