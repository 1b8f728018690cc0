"""Tests that the warm-up compiles kernels in parallel, and that it leaves none to compile while serving."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from support import gpu
from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import on_all, runners_on_ranks
from support.models.tiny_models import random_prompts, write_model
from twostroke.common.config.engine import EngineSettings
from twostroke.common.protocol.engine import Sampling, Scoring
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner import parallel_compile
from twostroke.engine.runner.warmup import warm_up_gpu
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

PROMPT_LENGTHS = (1, 2, 17, 100, 256, 257, 700, 1024, 1025, 1500, 2047, 2048, 2049, 3000, 4096, 4500, 9000)


def test_forks_fill_the_disk_cache_with_every_kernel_that_compiles_and_die_with_their_parent(tmp_path):
    script = Path(gpu.__file__).with_name("compile_in_forks.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    # The forks inherit the output pipe, so this call returns only when they have ended too.
    process = subprocess.run([sys.executable, "-P", script], env=env, stdout=subprocess.PIPE, timeout=100)
    assert process.returncode == -signal.SIGKILL
    result = json.loads(process.stdout)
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
    with runner.only_representative_layers():
        assert list(runner._model.layers) == expected
        runner.forward(SchedulerOutput([TokenSpan(runner.max_running, 0, [0] * 9, Sampling(1))]))
    assert engine.generate(prompts, 2) == answers


def test_pipeline_stages_that_need_different_kernels_warm_up_with_the_same_steps(tiny_model, monkeypatch):
    """Otherwise a stage would wait for ever for hidden states that the previous stage does not send."""
    runners, barrier = runners_on_ranks(tiny_model("qwen3"), 1, stages=2), threading.Barrier(2)
    for name in ("synchronize", "set_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(parallel_compile, "compile_in_parallel", lambda dry_run, *_: dry_run())
    values, prompts = {}, {}

    def warm_up(runner):
        def gather(value, _kind):
            values[runner] = value
            barrier.wait(60)
            return list(values.values())

        def record_and_run(lengths, position, run=runner.warm_up):
            prompts[runner] = lengths
            run(lengths, position)

        runner.warm_up, kernels = record_and_run, TritonKernels(torch.device("cpu"), torch.float32)
        kernels._has_moe = runner is runners[0]
        model = SimpleNamespace(
            settings=EngineSettings(model_path="unused"),
            ctx=SimpleNamespace(kernels=kernels),
            source=SimpleNamespace(config=runner._model.config),
        )
        memory = SimpleNamespace(rows=16, step_tokens=16, limits=SimpleNamespace(context_length=16))
        warm_up_gpu(runner, model, memory, SimpleNamespace(gather=gather), graphs=False)

    on_all(runners, warm_up)
    with_moe, without_moe = (values[runner] for runner in runners)
    assert len(without_moe) < len(with_moe)
    assert [prompts[runner] for runner in runners] == [with_moe, with_moe]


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
