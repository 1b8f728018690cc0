"""Compares the GPU's bf16 logits with transformers, at the shape of Qwen3-0.6B."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from twostroke.benchmarks.shapes import SHAPES, VOCAB_SIZE
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.launch import pdl_options
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

pytestmark = pytest.mark.gpu
# A long first chunk, a chunk after it, graphs with prompt tokens, mixed steps and decode steps.
STEPS = [(2100, 7), (300, 1200), (100, 1), (1, 40), (1, 75), (1, 1), (1, 1), (1, 0)]


class Reference:
    def __init__(self, folder):
        torch.manual_seed(0)
        self.folder = folder = SHAPES["0.6B"].write(folder)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
        model.save_pretrained(folder)
        self.tokens = torch.randint(VOCAB_SIZE, (2, 2600), device="cuda")
        with torch.inference_mode():
            self.rounded = model(self.tokens).logits
            self.exact = model.float()(self.tokens).logits

    def start(self, **settings):
        return LocalEngine(self.folder, device="cuda", max_total_tokens=8192, **settings)

    def assert_within_twice_the_error(self, decode_executor, prefill_executor):
        pages = torch.randperm(400).view(2, 200).tolist()
        updates, done = [PageUpdate(row, 0, pages[row]) for row in range(2)], [0, 0]
        for counts in STEPS:
            spans = [
                TokenSpan(
                    row, done[row], self.tokens[row, done[row] : done[row] + count].tolist(), Sampling(1)
                )
                for row, count in enumerate(counts)
                if count
            ]
            executor = prefill_executor if max(counts) > 1 else decode_executor
            executor.forward(plan := SchedulerOutput(spans, updates), track_completion=False)
            executor.sample(plan, [])
            while (outcome := executor.result()) is None:
                pass
            for span, ours, token in zip(spans, executor._runner.logits, outcome.tokens, strict=True):
                done[span.row] += len(span.tokens)
                at = span.row, done[span.row] - 1
                assert (ours - self.exact[at]).norm() <= 2 * (self.rounded[at] - self.exact[at]).norm(), at
                assert ours[token] == ours.max()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("model"))


def test_logits_are_within_twice_the_error_of_transformers_in_bf16(reference):
    executor = reference.start().engine.executor
    reference.assert_within_twice_the_error(executor, executor)


def test_logits_are_as_accurate_on_every_sm_partition(reference):
    splits = reference.start(enable_pdmux=True, max_running_requests=8).loaded.sm_partitions
    assert len(splits) > 1
    for split in splits:
        reference.assert_within_twice_the_error(split.decode, split.prefill)


def test_logits_are_as_accurate_without_the_hopper_kernels(reference, monkeypatch):
    monkeypatch.setattr("twostroke.engine.kernels.triton_backend.has_tuned_kernels", lambda *_: False)
    monkeypatch.setitem(launch_arguments := pdl_options(torch.device("cuda", 0)), "PDL", False)
    monkeypatch.delitem(launch_arguments, "launch_pdl", raising=False)
    engine = reference.start()
    assert not engine.loaded.runner._kernels._tuned
    reference.assert_within_twice_the_error(engine.engine.executor, engine.engine.executor)
