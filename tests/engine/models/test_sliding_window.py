"""Compares each family's sliding window, and multimodal Gemma checkpoints, with transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from support.harness.real_engine import LocalEngine
from support.models.tiny_adapters import peft_logits, write_adapter
from support.models.tiny_models import GEMMA, is_greedy_answer, random_prompts, reference_logits, write_model
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

QWEN = {"use_sliding_window": True, "sliding_window": 20}
WINDOWS = {
    "mistral": {"sliding_window": 20},
    "mixtral": {"sliding_window": 20},
    "qwen2": QWEN | {"num_hidden_layers": 3, "max_window_layers": 2},
    "qwen3": QWEN | {"num_hidden_layers": 3, "max_window_layers": 1},
    "qwen3_moe": QWEN,
    "gemma3_text": {"num_hidden_layers": 14, "sliding_window_pattern": 6, "attention_bias": True},
}


def assert_like_transformers(path, reference=None):
    engine, (prompt,) = LocalEngine(path, chunked_prefill_size=50), random_prompts(120)
    (answer,) = engine.generate([prompt], 20)
    assert is_greedy_answer(reference or path, prompt, answer)
    expected = reference_logits(reference or path, prompt, answer)[-1]
    torch.testing.assert_close(engine.loaded.runner.logits[0], expected, atol=2e-4, rtol=0)
    return engine


@pytest.mark.parametrize("family", WINDOWS)
def test_a_window_is_honoured(tmp_path, family):
    engine = assert_like_transformers(write_model(tmp_path, family, **WINDOWS[family]))
    assert engine.loaded.source.config.arch.window < 120


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_bf16_logits_are_within_twice_the_error_of_transformers(tmp_path, family):
    path, (prompt,) = write_model(tmp_path, family, **WINDOWS[family]), random_prompts(400)
    engine = LocalEngine(path, device="cuda", dtype="bfloat16", chunked_prefill_size=50)
    theirs = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).cuda()
    errors = []
    for length in range(40, 400, 30):
        (answer,) = engine.generate([prompt[:length]], 3)
        exact = reference_logits(path, prompt[:length], answer)[-1]
        with torch.no_grad():
            rounded = theirs(torch.tensor([prompt[:length] + answer[:-1]]).cuda()).logits[0, -1]
        errors.append([(each.cpu() - exact).norm() for each in (engine.loaded.runner.logits[0], rounded)])
    error, allowed = torch.tensor(errors).mean(0)
    assert error <= 2 * allowed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_lets_a_model_and_its_draft_serve_contexts_longer_than_their_pools(tmp_path, family, device):
    path, prompts = write_model(tmp_path / "model", family, **WINDOWS[family]), random_prompts(300, 70, 70)
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path}
    engine = LocalEngine(path, device=device, max_total_tokens=192, chunked_prefill_size=24, **draft)
    for prompt, answer in zip(prompts, engine.generate(prompts, 60), strict=True):
        assert len(answer) == 60 and is_greedy_answer(path, prompt, answer)
    assert engine.stats.spec_accepted_tokens_total > 0


def multimodal_gemma():
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    text = small | GEMMA | {"vocab_size": 320, "tie_word_embeddings": True}
    config = Gemma3Config(text_config=text, vision_config=small, eos_token_id=[1, 106])
    model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0.0, 0.2)
    return model


@pytest.mark.parametrize(
    "targets", [r".*language_model.*\.(q_proj|v_proj)", ["q_proj", "gate_proj"]], ids=str
)
def test_an_adapter_of_a_multimodal_gemma_changes_its_text_model(tmp_path, targets):
    multimodal_gemma().save_pretrained(model := str(tmp_path / "model"))
    adapter, (prompt,) = write_adapter(model, tmp_path / "adapter", target_modules=targets), random_prompts(9)
    loaded = LocalEngine(model, lora_paths=(f"own={adapter}",)).loaded
    pages = [PageUpdate(0, 0, [group], group) for group in range(2)]
    loaded.runner.forward(
        SchedulerOutput([TokenSpan(0, 0, prompt, Sampling(1))], pages, adapters={0: loaded.adapters["own"]})
    )
    expected, base = (peft_logits(model, each, prompt)[-1] for each in (adapter, None))
    torch.testing.assert_close(loaded.runner.logits[0], expected, atol=2e-4, rtol=0)
    assert torch.dist(expected, base) > 0.01


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma_loads(tmp_path, prefix):
    model = multimodal_gemma()
    for name in ("saved", "renamed"):
        model.save_pretrained(tmp_path / name)
    weights = tmp_path / "renamed" / "model.safetensors"
    tensors = {
        prefix + name.partition("language_model.")[2].removeprefix("model.")
        if "language" in name
        else name: t
        for name, t in load_file(weights).items()
    }
    save_file(tensors, weights)
    written = json.loads(weights.with_name("config.json").read_text())
    assert written["architectures"] == ["Gemma3ForConditionalGeneration"]
    engine = assert_like_transformers(weights.parent, str(tmp_path / "saved"))
    assert engine.loaded.source.eos_token_ids == [1, 106]
