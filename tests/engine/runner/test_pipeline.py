"""Tests pipeline parallelism, with stages that are threads of this process."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from support.harness.thread_ranks import (
    PROMPTS,
    last_logits,
    logits_on_ranks,
    on_all,
    planned_bytes,
    rank_of,
    runners_on_ranks,
)
from support.models.tiny_models import FAMILIES, reference_model, reference_tokens, write_model
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.loader.checkpoint import Checkpoint
from twostroke.engine.runner.captured_step import GraphOutput
from twostroke.engine.runner.input_batch import BatchShape
from twostroke.engine.scheduler.output import LAST_SAMPLED, PageUpdate, SchedulerOutput, TokenSpan

FIRST_PAGES = [PageUpdate(row, 0, [row]) for row in range(2)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model whose layer slices end after layers 2, 4, 6 and 8. Three stages end after 3, 6 and 8."""
    return write_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=8)


def assert_transformers_logits(folder, logits):
    with torch.no_grad():
        expected = reference_model(folder)(torch.tensor(PROMPTS)).logits[:, -1]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_stages_of_two_ranks_give_transformers_logits(tiny_model, family):
    assert_transformers_logits(tiny_model(family), logits_on_ranks(tiny_model(family), 2, stages=2))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_a_stage_reads_and_plans_only_its_own_matrices(tiny_model, monkeypatch, family):
    folder, read, fill = tiny_model(family), [], Checkpoint.fill

    def record(checkpoint, name, target, cuts):
        read.append((name, target.nbytes if target.dim() > 1 else 0))
        fill(checkpoint, name, target, cuts)

    monkeypatch.setattr(Checkpoint, "fill", record)
    last, first = runners_on_ranks(folder, 1, stages=2)
    head = "model.embed_tokens.weight" if family == "qwen3" else "lm_head.weight"
    names = [name for name, _ in read]
    of_first = read[names.index("model.embed_tokens.weight", 1) :]
    for stage, (own, end) in enumerate(
        [(of_first, "model.embed_tokens.weight"), (read[: -len(of_first)], head)]
    ):
        assert [name for name, size in own if size and f".layers.{stage}." not in name] == [end]
        assert planned_bytes(folder, stage=stage, stages=2) == sum(size for _, size in own)
    assert 2 * first._kv[0].nbytes == 2 * last._kv[0].nbytes == rank_of(folder, 0, 1)[2].page_bytes


def test_a_prefill_step_does_not_wait_for_the_step_before_it(deep):
    """One thread takes each stage through both steps in turn, so any such wait would never end."""
    runners = runners_on_ranks(deep, 1, stages=3)
    batches = [
        SchedulerOutput([TokenSpan(row, 0, PROMPTS[row], Sampling(2))], FIRST_PAGES) for row in range(2)
    ]

    def run(runner, batch):
        runner.forward(batch)
        return runner.sample(batch)[0].tolist()

    first_tokens = [[run(runner, batch) for batch in batches] for runner in reversed(runners)][-1]
    both = SchedulerOutput([TokenSpan(row, 6, [LAST_SAMPLED], Sampling(2)) for row in range(2)])
    second_tokens = on_all(runners, lambda runner: run(runner, both))
    for prompt, first, second in zip(PROMPTS, first_tokens, second_tokens, strict=False):
        assert [*first, second] == reference_tokens(deep, prompt, 2)


@pytest.mark.parametrize(("stages", "layers_written"), [(1, [2, 4, 6]), (2, [5, 5, 6]), (3, [7, 7, 7])])
def test_a_slice_is_marked_once_every_stage_has_written_its_layers(deep, stages, layers_written):
    runners, marks = runners_on_ranks(deep, 1, stages=stages), []
    batch = SchedulerOutput(
        [TokenSpan(0, 0, PROMPTS[0], Sampling(1))], FIRST_PAGES, reports_layer_progress=True
    )

    def mark(slices):
        marks.append((slices, sum(bool(kv.any()) for runner in runners for kv in runner._layers_kv)))

    for runner in reversed(runners[1:]):
        runner.forward(batch)
    runners[0].forward(batch, mark)
    assert marks == [*enumerate(layers_written, 1)]


def test_graphs_start_from_the_previous_stages_hidden_states(deep, monkeypatch):
    """The CPU has no graphs. Like a real one, the fake is passed no hidden states and pads its batch."""
    replayed = []

    def fake_graphs(shapes, page_table, scratch_row, _has_logits):
        def replay(host, *_):
            if len(host.tokens) > shapes[0].num_tokens:
                return None
            replayed.append(len(host.tokens))
            buffer = torch.from_numpy(host.pack(shapes[0], scratch_row))
            batch = shapes[0].unpack(buffer, page_table, host.sequences)
            return GraphOutput(captured[0](batch, None, lambda _: None, None)[: len(host.tokens)])

        captured = []
        return SimpleNamespace(run_uncaptured=captured.append, capture=lambda *_: None, replay=replay)

    monkeypatch.setattr("twostroke.engine.runner.model_runner.CudaGraphs", fake_graphs)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    runners = runners_on_ranks(deep, 1, stages=3)
    for runner in runners:
        runner.capture_graphs([BatchShape(32, True, {})])
    assert_transformers_logits(deep, on_all(runners, last_logits))
    assert sorted(replayed) == [12] * 3 + [24] * 3
