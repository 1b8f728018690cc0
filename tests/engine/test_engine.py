"""A whole engine against transformers, in float32."""

import shutil
from pathlib import Path

import pytest

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import (
    FAMILIES,
    is_greedy_answer,
    random_prompts,
    reference_tokens,
    write_model,
)
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.models.source import read_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# These use the pool as the dense Qwen3.5 does. `test_hybrids.py` has shorter tests for them.
MOE_HYBRIDS = ("qwen3_5_moe_text", "qwen3_next", "kimi_linear")
SLOW_FAMILIES = ("glm4_moe_lite", "longcat_flash", "deepseek_v32", "glm_moe_dsa", "gemma4_text", "gpt_oss")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[pytest.mark.slow] * (family in SLOW_FAMILIES))
        for family in FAMILIES
        if family not in MOE_HYBRIDS
    ],
)
def test_greedy_tokens_equal_transformers(tiny_model, family, device):
    path, prompts = tiny_model(family), random_prompts(1, 15, 16, 17, 130, 333)
    # A hybrid's pool also holds a state and a checkpoint.
    pool = 560 if read_model(Path(path)).config.arch.state else 400
    engine = LocalEngine(
        path, device=device, max_total_tokens=pool, chunked_prefill_size=50, num_reserved_decode_tokens=0
    )

    def check(prompts):
        for prompt, answer in zip(prompts, engine.generate(prompts, 40), strict=True):
            assert len(answer) == 40 and is_greedy_answer(path, prompt, answer)

    check(prompts)
    for prompt in reversed(prompts):
        check([prompt])
    assert engine.stats.prompt_tokens_cached_total > 0

    check(random_prompts(*[40] * 8, seed=1))
    assert engine.stats.num_retractions_total > 0


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["with biases", "with a tied head"])
def test_matrices_large_enough_for_onednn_give_the_same_tokens(tmp_path, family):
    path = write_model(tmp_path, family, hidden_size=512, intermediate_size=256)
    prompts = random_prompts(1, 17, 130)
    engine = LocalEngine(path, chunked_prefill_size=50)
    assert engine.generate(prompts, 20) == [reference_tokens(path, prompt, 20) for prompt in prompts]


@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": 1},
        {"page_size": 256},
        {"chunked_prefill_size": 1},
        {"chunked_prefill_size": -1},
        {"disable_radix_cache": True},
        {"max_running_requests": 1},
    ],
    ids=str,
)
def test_capacity_settings_do_not_change_the_answer(tiny_model, settings):
    path, prompts = tiny_model("llama"), random_prompts(3, 600, 70)
    assert LocalEngine(path, **settings).generate(prompts, 8) == [
        reference_tokens(path, p, 8) for p in prompts
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_one_answer_in_any_batch_and_on_any_device(tiny_model, device):
    path, prompts = tiny_model("mistral"), random_prompts(*[30] * 6)
    samplings = [Sampling(50, temperature=1.2, top_k=50, top_p=0.95, seed=seed) for seed in range(6)]
    roomy = LocalEngine(path)
    alone = [
        roomy.generate([prompt], sampling)[0] for prompt, sampling in zip(prompts, samplings, strict=True)
    ]
    tight = LocalEngine(path, device=device, max_total_tokens=256, num_reserved_decode_tokens=0)
    assert tight.generate(prompts, samplings) == alone
    assert tight.stats.num_retractions_total > 0
    assert roomy.generate(prompts[:1], samplings[1]) != alone[:1]


def test_dummy_weights_need_no_files_and_are_the_same_on_every_worker(tiny_model, tmp_path):
    shutil.copy(f"{tiny_model('qwen2')}/config.json", tmp_path)
    first, second = (LocalEngine(tmp_path, load_format="dummy") for _ in range(2))
    assert first.generate(random_prompts(20), 10) == second.generate(random_prompts(20), 10)
    assert first.loaded.fingerprint == second.loaded.fingerprint
