"""Tests which steps get a CUDA graph, where it is cut, and that it gives the results of an eager step."""

import json

import numpy as np
import pytest
import torch

from support.gpu.fake_graphs import use_fake_graphs
from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, write_model
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.models.source import read_model
from twostroke.engine.runner.captured_step import CapturedStep
from twostroke.engine.runner.cuda_graphs import CudaGraphs, graph_shapes, max_graph_tokens
from twostroke.engine.runner.input_batch import HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

LAYERS = 4


class CountingModel:
    """A model whose hidden state is its token plus the number of layers that have run, in fake graphs."""

    def __init__(self, monkeypatch, has_logits=True):
        use_fake_graphs(monkeypatch)
        self.kernels, self.layers_run = TorchKernels(), torch.zeros(())
        shapes = [shape for shape in graph_shapes(self.kernels, 2, 1152) if shape.num_tokens in (2, 64, 1152)]
        self.graphs = CudaGraphs(shapes, torch.zeros(3, 4, dtype=torch.int32), 2, has_logits)
        self.graphs.capture(self.forward, slice_ends=[0, 2])

    def forward(self, batch, logits_indices, after_layer, check_for_nan):
        hidden = batch.tokens[:, None].float()
        for layer in range(LAYERS):
            hidden = hidden + 1
            self.layers_run.add_(1)
            after_layer(layer)
        if logits_indices is None:
            return hidden
        check_for_nan(hidden)
        return hidden.index_select(0, logits_indices)

    def replay(self, num_tokens, wanted):
        """Returns the graph's output, and the layers that had run at each call of `after_layer`."""
        self.layers_run.zero_()
        host, progress = (
            HostBatch.of(SchedulerOutput([TokenSpan(0, 0, [*range(num_tokens)], None)]), self.kernels),
            {},
        )

        def after_layer(layer):
            progress[layer] = int(self.layers_run)

        return self.graphs.replay(host, np.array(wanted, np.int32), after_layer), progress


@pytest.mark.parametrize(("num_tokens", "expected"), [(1, {}), (50, {0: 1, 2: 3}), (1100, {0: 1, 2: 3})])
def test_only_a_step_with_prefill_is_cut_after_each_layer_slice(monkeypatch, num_tokens, expected):
    assert CountingModel(monkeypatch).replay(num_tokens, [0])[1] == expected


def test_a_large_graph_returns_the_wanted_tokens_and_a_sum_for_every_token(monkeypatch):
    model = CountingModel(monkeypatch)
    for wanted in ([7, 1099], [3], []):
        (hidden, sums), _ = model.replay(1100, wanted)
        assert hidden.flatten().tolist() == [index + LAYERS for index in wanted]
        assert sums.tolist() == [*range(LAYERS, 1100 + LAYERS)]
    assert model.replay(1100, range(500))[0] is None


@pytest.mark.parametrize(("num_tokens", "has_logits"), [(50, True), (1100, False)])
def test_a_small_graph_and_an_earlier_pipeline_stage_return_every_token(monkeypatch, num_tokens, has_logits):
    (hidden, sums), _ = CountingModel(monkeypatch, has_logits).replay(num_tokens, range(num_tokens))
    assert hidden.flatten().tolist() == [*range(LAYERS, num_tokens + LAYERS)] and sums is None


@pytest.mark.parametrize(
    ("hidden", "mlp", "heads", "tp_size", "tokens"),
    [
        (2048, 6144, 16, 1, 4096),
        (4096, 12_288, 32, 1, 2048),
        (5120, 25_600, 64, 1, 1024),
        (5120, 25_600, 64, 4, 3072),
    ],
)
def test_lighter_layers_get_larger_graphs(tmp_path, hidden, mlp, heads, tp_size, tokens):
    """These are Qwen3-1.7B, 8B and 32B."""
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3", "num_key_value_heads": 8} | sizes)
    )
    assert max_graph_tokens(read_model(tmp_path, "auto").config, tp_size) == tokens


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
def test_large_graphs_give_the_eager_logits(tmp_path, monkeypatch, family, settings):
    model = write_model(tmp_path, family, max_position_embeddings=8192)
    limits = {"max_total_tokens": 20_000, "max_running_requests": 4, "cpu_threads": 4}
    engine = LocalEngine(model, device="cuda", disable_radix_cache=True, **limits, **settings)
    runner, replayed = engine.loaded.runner, []

    def replay(self, host, *args, real=CapturedStep.replay):
        replayed.append(len(host.tokens))
        return real(self, host, *args)

    def last_logits():
        logits = []
        for lengths in ([1100], [2048], [2500, 30, 700], [4096]):
            engine.generate(random_prompts(*lengths), 1)
            logits.append(runner.logits.float())
        return torch.cat(logits)

    monkeypatch.setattr(CapturedStep, "replay", replay)
    in_graphs, runner._graphs = last_logits(), None
    eager = last_logits()
    assert sum(replayed) == 1100 + 2048 + 3230 + 4096
    assert (in_graphs - eager).norm() / eager.norm() < (0.05 if "dtype" in settings else 1e-4)
