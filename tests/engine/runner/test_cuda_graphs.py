"""Tests that no request's sampling options keep its batch from running in a CUDA graph.

The CPU has no graphs, so there a fake shows that the runner offers them every step.
"""

from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from support.harness.real_engine import tokens_of
from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.processes import wait_until
from twostroke.common.protocol.engine import Sampling, Scoring, Submit
from twostroke.engine.runner.captured_step import GraphOutput

OPTIONS = {
    "penalties": {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    "bias": {"logit_bias": ((9, 3.0),), "stop_token_ids": frozenset([9]), "min_new_tokens": 12},
    "logprobs": {"scoring": Scoring(5, (3,), prompt_from=1)},
    "grammar": {"grammar": LLMatcher.grammar_from_regex("[a-z]{30}")},
    "samples": {"samples": 3},
}
OPTIONS["all"] = {name: value for options in OPTIONS.values() for name, value in options.items()}


def fake_graphs(runner):
    return SimpleNamespace(
        replay=lambda host, *_: GraphOutput(runner._run(host.to_device(runner._page_table)))
    )


@pytest.fixture
def steps(tight, monkeypatch):
    """Records whether each step ran in a graph, and whether it mixed requests with and without options."""
    runner, steps, outputs = tight.runner, [], []
    graphs = runner._graphs if runner.device.type == "cuda" else fake_graphs(runner)

    def replay(*args):
        outputs.append(graphs.replay(*args))
        return outputs[-1]

    def sample(step, inputs, real=runner.sample):
        spans, replayed = [span for span in step.spans if span.sampling], outputs and outputs.pop()
        processed = {each.row for each in inputs}
        has_options = {span.row in processed or span.sampling.scoring is not None for span in spans}
        steps.append(SimpleNamespace(replayed=bool(replayed), shared=len(has_options) == 2))
        return real(step, inputs)

    monkeypatch.setattr(runner, "_graphs", SimpleNamespace(replay=replay))
    monkeypatch.setattr(runner, "sample", sample)
    yield steps
    wait_until(lambda: not tight.status().stats.kv_pages_held, what="the last step to end")


@pytest.mark.parametrize("options", OPTIONS)
def test_every_step_is_a_replay(model, tight, steps, options):
    plain, other = random_prompts(9, 21)
    expected = reference_tokens(model, plain, 30)

    def have_shared_a_step():
        """A grammar may still be compiling when the other request ends."""
        bystander, with_options = tight.run(
            Submit("", plain, Sampling(30)),
            Submit("", other, Sampling(12, 1.0, top_k=20, **OPTIONS[options])),
        )
        assert tokens_of(bystander) == expected and len(tokens_of(with_options)) == 12
        return any(step.shared for step in steps)

    wait_until(have_shared_a_step)
    assert len(steps) >= 30 and all(step.replayed for step in steps)
