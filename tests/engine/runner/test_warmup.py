"""Tests that the warm-up compiles kernels in parallel, and that it leaves none to compile while serving."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from support import gpu
from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, write_model
from twostroke.common.protocol.engine import Sampling, Scoring
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

PROMPT_LENGTHS = (1, 2, 17, 100, 256, 257, 700, 1024, 1025, 1500, 2047, 2048, 2049, 3000, 4096, 4500, 9000)


def test_forks_fill_the_disk_cache_with_every_kernel_that_compiles(tmp_path):
    script = Path(gpu.__file__).with_name("compile_in_forks.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = json.loads(subprocess.check_output([sys.executable, "-P", script], env=env))
    assert result["runs"] == [
        {"is_cached": [False, False, False], "largest_index": 0, "earlier_forks": 0},
        {"is_cached": [False, True, True], "largest_index": 0, "earlier_forks": 2},
    ]
    assert result["forks"] == 2  # One missing kernel is left to the real warm-up.


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        ("qwen3_moe", {"num_hidden_layers": 8}, [0, 1, 4, 7]),  # Its layer 1 is dense.
        ("qwen3_5_text", {}, [0, 2, 3, 5]),
        ("longcat_flash", {"num_hidden_layers": 6}, [0, 1, 3, 5]),
        ("glm_moe_dsa", {}, [0, 1, 2, 3]),
    ],
)
def test_the_dry_run_takes_one_layer_of_each_kind_and_changes_no_answer(tmp_path, family, fields, expected):
    engine = LocalEngine(write_model(tmp_path, family, **fields), disable_radix_cache=True)
    runner, prompts = engine.loaded.runner, random_prompts(20)
    answers = engine.generate(prompts, 2)
    with runner.only_sample_layers():
        assert list(runner._model.layers) == expected
        runner.forward(SchedulerOutput([TokenSpan(runner.max_running, 0, [0] * 9, Sampling(1))]))
    assert engine.generate(prompts, 2) == answers


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"enable_pdmux": True}),
        ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("qwen3_moe", {}),
        ("deepseek_v2", {}),
    ],
)
def test_no_kernel_compiles_after_start_up(tmp_path, monkeypatch, family, settings):
    """The hook also sees a kernel that is only read from the disk cache."""
    model = write_model(tmp_path, family, max_position_embeddings=16_384)
    limits = {"max_total_tokens": 40_000, "max_running_requests": 40, "cpu_threads": 4}
    engine, late = LocalEngine(model, device="cuda", dtype="bfloat16", **limits, **settings), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: late.append(repr))
    for length in PROMPT_LENGTHS:
        engine.generate(random_prompts(length, seed=length), 3)
    options = [{}, {"top_k": 5}, {"presence_penalty": 0.5}, {"scoring": Scoring(2, prompt_from=1)}]
    samplings = [Sampling(2 + index, 1.0, **options[index % 4]) for index in range(40)]
    engine.generate(random_prompts(*range(3, 400, 10)), samplings)
    assert not late
