"""The tuned bf16 path against transformers, at the 0.6B shape."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.engines import LocalEngine
from twostroke.benchmarks.shapes import SHAPES, VOCAB_SIZE
from twostroke.common.messages import Sampling
from twostroke.engine.plan import PageUpdate, Plan, Span

pytestmark = pytest.mark.gpu


def test_logits_are_within_twice_the_error_of_transformers_in_bf16(tmp_path):
    torch.manual_seed(0)
    folder = SHAPES["0.6B"].write(tmp_path)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokens = torch.randint(VOCAB_SIZE, (2, 2600), device="cuda")
    with torch.inference_mode():
        rounded = model(tokens).logits
        exact = model.float()(tokens).logits

    runner = LocalEngine(folder, device="cuda", max_total_tokens=8192).loaded.runner
    pages = torch.randperm(400).view(2, 200).tolist()
    updates, done = [PageUpdate(row, 0, pages[row]) for row in range(2)], [0, 0]
    # A long first chunk, a chunk after it, graphs with prompt tokens, mixed steps and decode steps.
    for counts in [(2100, 7), (300, 1200), (100, 1), (1, 40), (1, 1), (1, 1), (1, 0)]:
        spans = [
            Span(row, done[row], tokens[row, done[row] : done[row] + count].tolist(), Sampling(1))
            for row, count in enumerate(counts)
            if count
        ]
        runner.forward(Plan(spans, updates))
        for span, ours in zip(spans, runner.logits, strict=True):
            done[span.row] += len(span.tokens)
            at = span.row, done[span.row] - 1
            error, allowed = (ours - exact[at]).norm(), 2 * (rounded[at] - exact[at]).norm()
            print(counts, at, f"{error / exact[at].norm():.4f} of {allowed / exact[at].norm():.4f} allowed")
            assert error <= allowed
