"""In deterministic mode, a request gets the same bits alone as in a crowded engine with other settings."""

import functools

import pytest
import torch

from support.harness.real_engine import LocalEngine, served
from support.harness.real_pair import RealPair
from support.harness.scripted_drafts import ALWAYS_NGRAM, mostly_right, script_drafts
from support.models import quantized_models as formats
from support.models.draft_heads import with_mtp_head
from support.models.tiny_adapters import lora_paths
from support.models.tiny_models import random_prompts, reference_logits
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling, Scoring, Submit
from twostroke.engine.request import Request

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHARED = random_prompts(34, seed=1)[0]
PROMPTS = [SHARED + own for own in random_prompts(3, 11)] + random_prompts(1, 45, seed=2)
SAMPLINGS = [
    Sampling(7, scoring=Scoring(top=20)),
    Sampling(9, 0.9, top_p=0.9, seed=1, scoring=Scoring(top=2)),
    Sampling(18, 1.0, seed=2, frequency_penalty=0.5, scoring=Scoring()),
    Sampling(6, 0.7, top_k=30, min_p=0.01, seed=3, scoring=Scoring(top=5, token_ids=(9,), prompt_from=1)),
]
MODE = {
    "enable_deterministic_inference": True,
    "dtype": "bfloat16",
    "context_length": 64,
    "max_total_tokens": 512,
}
ALONE = {"max_running_requests": 1, "disable_radix_cache": True, "disable_cuda_graph": True}
CROWDED = {
    "chunked_prefill_size": 19,
    "page_size": 8,
    "num_reserved_decode_tokens": 0,
    "max_running_requests": 4,
    "cpu_threads": 2,
}


def start(folder, **settings):
    return LocalEngine(folder, **MODE | settings)


def scored_token(event):
    return event.token, event.logprobs, event.prompt_logprobs


def answers(engine, adapters=(None,) * 4):
    """Returns each request's tokens, with their logprobs and those of its prompt."""
    work = zip(PROMPTS, SAMPLINGS, adapters, strict=True)
    requests = [Request("r", list(prompt), sampling, adapter=adapter) for prompt, sampling, adapter in work]
    for request in requests:
        engine.scheduler.add(request)
    while not engine.scheduler.idle:
        assert engine.advance(), "the engine is stuck"
    events, engine.scheduler.outbox = engine.scheduler.outbox, []
    assert not any(event.failure for _, event in events)
    return [[scored_token(each) for owner, each in events if owner is request] for request in requests]


@functools.cache
def answers_alone(folder, **settings):
    return answers(start(folder, **ALONE | settings))


def assert_same_bits(folder, crowded=(), **settings):
    expected, engine = answers_alone(folder, **settings), start(folder, **CROWDED | dict(crowded) | settings)
    assert answers(engine) == expected
    return expected, engine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        "deepseek_v3",
        "deepseek_v32",
        "longcat_flash",
        "gemma4_text",
        "gpt_oss",
        "kimi_linear",
    ],
)
def test_each_kind_of_layer(tiny_model, family, device):
    assert_same_bits(tiny_model(family), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["deepseek_v32", "gpt_oss", "qwen3_5_text"])
def test_float32_gives_the_same_bits_and_the_logprobs_of_transformers(tiny_model, family, device):
    expected, _ = assert_same_bits(tiny_model(family), device=device, dtype="float32")
    tokens, logprobs = [token for token, _, _ in expected[1]], [each.logprob for _, each, _ in expected[1]]
    reference = reference_logits(tiny_model(family), PROMPTS[1], tokens).log_softmax(-1)
    torch.testing.assert_close(torch.tensor(logprobs), reference[range(9), tokens], atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_retraction_and_a_cached_prefix(tiny_model, device):
    expected, engine = assert_same_bits(tiny_model("llama"), {"max_total_tokens": 72}, device=device)
    assert engine.stats.num_retractions_total
    assert answers(engine) == expected
    assert engine.stats.prompt_tokens_cached_total


@pytest.mark.parametrize("device", DEVICES)
def test_a_recurrent_state_through_a_checkpoint_a_hand_off_and_speculation(tiny_model, monkeypatch, device):
    settings = {"device": device, "context_length": 320, "max_total_tokens": 4096}
    alone, prefill, decode = (
        start(tiny_model("qwen3_5_text"), **settings | own)
        for own in (ALONE, {"chunked_prefill_size": 100}, ALWAYS_NGRAM)
    )
    prompt, scoring, pair = random_prompts(20)[0] * 13, Scoring(top=5), RealPair(prefill, decode)
    alone.scheduler.add(Request("r", list(prompt), Sampling(16, scoring=scoring)))
    while not alone.scheduler.idle:
        assert alone.advance(), "the engine is stuck"
    expected = [(each.token, each.logprobs) for _, each in alone.scheduler.outbox]
    script_drafts(
        monkeypatch, decode.loaded.runner, mostly_right([prompt + [token for token, _ in expected]])
    )
    for resumed in (0, 128):
        decode.scheduler.outbox.clear()
        assert pair.generate(prompt, 16, scoring=scoring)[1] == resumed
        assert [(each.token, each.logprobs) for _, each in decode.scheduler.outbox] == expected
    assert 0 < decode.stats.spec_accepted_tokens_total < decode.stats.spec_drafted_tokens_total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_fp8_weights_and_an_fp8_cache(tiny_model, family, device):
    assert_same_bits(tiny_model(family), device=device, quantization="fp8", kv_cache_dtype="fp8_e4m3")


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_that_mixes_the_4_bit_and_8_bit_formats(tiny_model, tmp_path, device):
    scheme = formats.compressed(*formats.GROUPS)
    assert_same_bits(formats.write_quantized(tiny_model("qwen3_moe"), tmp_path, scheme)[0], device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_adapters(tiny_model, tiny_adapters, device):
    settings = {"device": device, "lora_paths": tuple(lora_paths(tiny_adapters))}
    alone, crowded = (start(tiny_model("llama"), **each | settings) for each in (ALONE, CROWDED))
    adapters = [None, *alone.loaded.adapters.values()]
    assert answers(crowded, adapters) == answers(alone, adapters)
    assert alone.loaded.fingerprint != start(tiny_model("llama"), device=device).loaded.fingerprint


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_drafts_that_are_partly_accepted(tiny_model, monkeypatch, family, device):
    expected = answers_alone(tiny_model(family), device=device)
    engine = start(tiny_model(family), device=device, **CROWDED | ALWAYS_NGRAM)
    texts = [prompt + [token for token, _, _ in own] for prompt, own in zip(PROMPTS, expected, strict=True)]
    script_drafts(monkeypatch, engine.loaded.runner, mostly_right(texts))
    assert answers(engine) == expected
    assert 5 < engine.stats.spec_accepted_tokens_total < engine.stats.spec_drafted_tokens_total


@pytest.mark.parametrize("device", DEVICES)
def test_an_mtp_head(tiny_model, tmp_path, device):
    settings = with_mtp_head(target := tiny_model("deepseek_v3"), "deepseek_v3", tmp_path).settings | CROWDED
    engine = start(settings.pop("model_path"), device=device, disable_adaptive_speculation=True, **settings)
    assert answers(engine) == answers_alone(target, device=device)
    assert engine.stats.spec_drafted_tokens_total


@pytest.mark.parametrize("device", DEVICES)
def test_pdmux(tiny_model, device):
    submits = [Submit("", prompt, sampling) for prompt, sampling in zip(PROMPTS, SAMPLINGS, strict=True)]
    with served(tiny_model("llama"), device=device, enable_pdmux=True, **MODE | CROWDED) as client:
        found = [list(map(scored_token, events)) for events in client.run(*submits)]
    assert found == answers_alone(tiny_model("llama"), device=device)


def test_equal_logprobs_are_listed_by_token_id(tiny_model):
    greedy = answers_alone(tiny_model("llama"), device="cpu")[0]
    rankings = [
        list(zip((-value for value in each.top), each.top_tokens, strict=True)) for _, each, _ in greedy
    ]
    assert any(len(set(each.top)) < len(each.top) for _, each, _ in greedy)
    assert rankings == [sorted(ranking) for ranking in rankings]


def test_the_transformers_back_end_is_refused_by_name(tiny_model):
    with pytest.raises(SetupError, match="--enable-deterministic-inference does not cover the transformers"):
        start(tiny_model("llama"), model_impl="transformers")


def test_vllms_switch_gets_a_warning_that_names_the_flag(tiny_model, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert LocalEngine(tiny_model("llama")).loaded.fingerprint.deterministic is None
    assert "no effect on Twostroke; use --enable-deterministic-inference" in caplog.text
