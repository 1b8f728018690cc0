"""The FP8 cache of MLA models against transformers, whose normalised latents are rounded by a hook."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import PROMPTS, logits_on_ranks
from support.models.fp8_models import rounded
from support.models.tiny_models import random_prompts, reference_model
from twostroke.engine.models.source import read_model

FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}
NORM = "kv_a_layernorm"


def changed_copy(folder, target, change):
    for path in shutil.copytree(folder, target).glob("*.safetensors"):
        change(stored := load_file(path))
        save_file(stored, path, {"format": "pt"})
    return target


def rounded_logits(folder, scale):
    model = copy.deepcopy(reference_model(str(folder)))
    for name, module in model.named_modules():
        if name.endswith(NORM):
            module.register_forward_hook(lambda _module, _inputs, latents: rounded(latents, scale))
    with torch.no_grad():
        return model(torch.tensor(PROMPTS)).logits[:, -1]


def median_error(actual, expected):
    """The median leaves out prompts in which float32 error tips a value to the next FP8 number."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_linear"])
def test_only_the_latent_is_rounded(tiny_model, family):
    """Every power of two rounds alike, so the reference need not know which one the engine chose."""
    actual = logits_on_ranks(folder := tiny_model(family), 2, **FP8_KV)
    assert median_error(actual, rounded_logits(folder, 2**-6)) < 1e-4
    assert 1e-3 < median_error(actual, logits_on_ranks(folder, 1)) < 0.1


def test_the_scale_of_a_calibrated_checkpoint_is_used(tiny_model, tmp_path):
    def add_scales(stored):
        for name in [name for name in stored if NORM in name]:
            stored[name.replace(f"{NORM}.weight", "k_scale")] = torch.tensor(0.003)  # so that some saturate

    folder = changed_copy(plain := tiny_model("deepseek_v3"), tmp_path / "calibrated", add_scales)
    assert median_error(logits_on_ranks(folder, 1, **FP8_KV), rounded_logits(plain, 0.003)) < 1e-4


@pytest.mark.parametrize("factor", [2.0**-12, 2.0**12])
def test_norm_weights_far_from_1_cost_no_accuracy(tiny_model, tmp_path, factor):
    """The rescaled model computes the same function, with latents and indexer keys outside FP8's range."""

    def rescale(stored):
        for name in stored:
            stored[name] *= factor if NORM in name or "k_norm" in name else 1
            stored[name] /= factor if "kv_b_proj" in name else 1

    plain = shutil.copytree(tiny_model("deepseek_v32"), tmp_path / "plain")
    AutoConfig.from_pretrained(plain, index_topk=3).save_pretrained(plain)
    rescaled = changed_copy(plain, tmp_path / "rescaled", rescale)
    assert median_error(logits_on_ranks(rescaled, 1, **FP8_KV), logits_on_ranks(plain, 1, **FP8_KV)) < 1e-5


@pytest.mark.parametrize(("model_type", "token_bytes"), [("deepseek_v3", 640), ("deepseek_v32", 768)])
def test_the_bytes_of_a_token_in_the_published_shapes(tmp_path, model_type, token_bytes):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    config = read_model(tmp_path).config
    assert config.kv_layout(16, "bfloat16", "fp8_e4m3").page_bytes == config.layers * 16 * token_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v32", "kimi_linear"])
def test_a_gpu_gives_the_tokens_of_the_cpu(tiny_model, family):
    """The prompts are chunked and decoded in CUDA graphs, in float32."""
    settings = {"dtype": "float32", "chunked_prefill_size": 64, "max_running_requests": 4, **FP8_KV}
    folder, prompts = tiny_model(family), random_prompts(5, 150)
    expected = LocalEngine(folder, **settings).generate(prompts, 8)
    assert LocalEngine(folder, device="cuda", **settings).generate(prompts, 8) == expected
