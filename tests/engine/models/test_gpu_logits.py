"""The bf16 paths against transformers, at the 0.6B shape."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.engines import LocalEngine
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

    def assert_within_twice_the_error(self, for_streams, for_prompts):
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
            lane = for_prompts if max(counts) > 1 else for_streams
            lane.forward(plan := SchedulerOutput(spans, updates), watched=False)
            lane.sample(plan, [])
            while (outcome := lane.result()) is None:
                pass
            for span, ours, token in zip(spans, lane._runner.logits, outcome.tokens, strict=True):
                done[span.row] += len(span.tokens)
                at = span.row, done[span.row] - 1
                assert (ours - self.exact[at]).norm() <= 2 * (self.rounded[at] - self.exact[at]).norm(), at
                assert ours[token] == ours.max()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("model"))


def test_logits_are_within_twice_the_error_of_transformers_in_bf16(reference):
    lane = reference.start().engine.executor
    reference.assert_within_twice_the_error(lane, lane)


def test_so_they_are_on_every_split_of_two_lanes(reference):
    splits = reference.start(enable_pdmux=True, max_running_requests=8).loaded.sm_partitions
    assert len(splits) > 1
    for split in splits:
        reference.assert_within_twice_the_error(split.streams, split.prompts)


def test_so_they_are_without_the_kernels_for_hopper(reference, monkeypatch):
    monkeypatch.setattr("twostroke.engine.kernels.triton_backend.has_tuned_kernels", lambda *_: False)
    monkeypatch.setitem(launch_arguments := pdl_options(torch.device("cuda", 0)), "PDL", False)
    monkeypatch.delitem(launch_arguments, "launch_pdl", raising=False)
    engine = reference.start()
    assert not engine.loaded.runner._kernels._tuned
    reference.assert_within_twice_the_error(engine.engine.executor, engine.engine.executor)
