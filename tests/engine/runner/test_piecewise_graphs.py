"""Tests that a step in a piecewise CUDA graph gives the results of an eager one, and which steps get one."""

import pytest
import torch

from support.gpu.fake_graphs import use_fake_graphs
from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, write_model
from twostroke.common.protocol.engine import Sampling, Scoring
from twostroke.engine.models.source import read_model
from twostroke.engine.request import Request
from twostroke.engine.runner import cuda_graphs
from twostroke.engine.runner.captured_step import CapturedStep
from twostroke.engine.runner.input_batch import BatchShape

# The CPU's MoE decides on the host, so these models have dense MLPs only.
CPU_FAMILIES = {"gemma3_text": {}, "deepseek_v3": {"first_k_dense_replace": 9}, "qwen3_5_text": {}}


@pytest.fixture
def replayed(monkeypatch):
    """Collects the number of tokens of each step that runs in a piecewise graph."""
    counts = []

    def replay(self, host, *args, real=CapturedStep.replay):
        counts.extend([len(host.tokens)] * self.shape.is_piecewise)
        return real(self, host, *args)

    monkeypatch.setattr(CapturedStep, "replay", replay)
    return counts


def capture_on_the_cpu(engine, monkeypatch):
    """Captures graphs of 24 and 48 tokens, of which the second drops tokens before the last MLP."""
    use_fake_graphs(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "MAX_MIXED_TOKENS", 24)
    monkeypatch.setattr(cuda_graphs, "_WANTED_TOKENS", 4)
    engine.loaded.runner.capture_graphs([BatchShape(size, True, {}, is_piecewise=True) for size in (24, 48)])


@pytest.mark.parametrize("family", CPU_FAMILIES)
def test_chunks_and_mixed_steps_give_the_eager_tokens(tmp_path, monkeypatch, replayed, family):
    model = write_model(tmp_path, family, **CPU_FAMILIES[family])
    engine = LocalEngine(model, chunked_prefill_size=40, disable_radix_cache=True)
    prompts = random_prompts(9, 70, 21)
    expected = engine.generate(prompts, 4)
    capture_on_the_cpu(engine, monkeypatch)
    assert engine.generate(prompts, 4) == expected
    assert min(replayed) <= 24 < max(replayed)


def test_a_replay_reports_layer_progress_and_nan_and_leaves_many_logprobs_eager(
    tmp_path, monkeypatch, replayed
):
    engine = LocalEngine(write_model(tmp_path, "llama", num_hidden_layers=4), disable_radix_cache=True)
    runner, (prompt,) = engine.loaded.runner, random_prompts(40)

    def slices_reported():
        request, slices = Request("r", list(prompt), Sampling(1)), []
        request.callbacks.on_layer_slices = lambda *_: None
        with monkeypatch.context() as patch:
            patch.setattr(engine.engine.executor, "_on_layer_slices_done", lambda _, n: slices.append(n))
            engine.scheduler.add(request)
            engine.generate([], [])
        return slices

    expected = slices_reported()
    capture_on_the_cpu(engine, monkeypatch)
    assert slices_reported() == expected != [] and replayed == [40]

    engine.generate([prompt], Sampling(1, scoring=Scoring(prompt_from=1)))
    assert replayed == [40]

    with torch.inference_mode():
        runner._model.embedding.weight[prompt[30]] = torch.nan
    all_sums = []
    monkeypatch.setattr(runner, "_download_hidden_sums", lambda _, sums: all_sums.append(sums.clone()))
    engine.generate([prompt], 1)
    assert replayed == [40, 40] and len(all_sums[0]) == 40 and all_sums[0][30].isnan()


@pytest.mark.parametrize(
    ("hidden", "mlp", "heads", "tp_size", "tokens"),
    [
        (2048, 6144, 16, 1, 4096),
        (2560, 9728, 32, 1, 2560),
        (5120, 25_600, 64, 1, 0),
        (5120, 25_600, 64, 4, 2176),
    ],
)
def test_only_layers_that_the_host_cannot_keep_up_with_get_graphs(
    tmp_path, hidden, mlp, heads, tp_size, tokens
):
    """These are Qwen3-1.7B, 4B and 32B."""
    sizes = f'"hidden_size": {hidden}, "intermediate_size": {mlp}, "num_attention_heads": {heads}'
    (tmp_path / "config.json").write_text(f'{{"model_type": "qwen3", "num_key_value_heads": 8, {sizes}}}')
    assert cuda_graphs.max_piecewise_tokens(read_model(tmp_path, "auto").config, tp_size) == tokens
    sizes = [shape.num_tokens for shape in cuda_graphs.piecewise_shapes(1024, tokens)]
    assert max(sizes, default=0) == tokens and min(sizes, default=1152) == 1152


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"dtype": "bfloat16"}),
        ("deepseek_v2", {"dtype": "bfloat16"}),
        ("qwen3_5_text", {}),
        ("gemma3_text", {}),
        ("qwen3", {"model_impl": "transformers"}),
    ],
)
def test_real_graphs_give_the_eager_logits(tmp_path, replayed, family, settings):
    model = write_model(tmp_path, family, max_position_embeddings=8192)
    limits = {"max_total_tokens": 20_000, "max_running_requests": 4, "cpu_threads": 4}
    engine = LocalEngine(model, device="cuda", disable_radix_cache=True, **limits, **settings)
    runner = engine.loaded.runner

    def last_logits():
        logits = []
        for lengths in ([1100], [2048], [2500, 30, 700], [4096]):
            engine.generate(random_prompts(*lengths), 1)
            logits.append(runner.logits.float())
        return torch.cat(logits)

    in_graphs, runner._graphs = last_logits(), None
    eager = last_logits()
    assert len(replayed) >= 4
    assert (in_graphs - eager).norm() / eager.norm() < (0.05 if "dtype" in settings else 1e-4)
