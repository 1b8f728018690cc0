"""The sampler makes each draw once, and a row's result does not depend on the rest of its batch."""

from types import SimpleNamespace

import pytest
import torch

from support.gpu.kernel_cases import DEVICE
from twostroke.common.protocol.engine import Sampling, Scoring
from twostroke.engine.kernels.reference import backend as reference
from twostroke.engine.kernels.sampling import sample as triton_sample
from twostroke.engine.request import Request
from twostroke.engine.runner.async_output import AsyncRunnerOutput
from twostroke.engine.sampling.logprobs import MAX_CHUNK_ROWS
from twostroke.engine.sampling.sampler import Sampler
from twostroke.engine.sampling.seeding import NO_TOKEN
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

VOCAB_SIZE = 96
OPTIONS = [
    {},
    {"scoring": Scoring(2)},
    {"repetition_penalty": 3.0, "top_k": 5},
    {"logit_bias": ((5, 4.0),), "scoring": Scoring(1, (7,))},
    {"samples": 3, "scoring": Scoring()},
]


def random_logits(num_rows):
    return torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).bfloat16()


def kernels_that_sample_with(kernel):
    kernels = reference.TorchKernels()
    kernels.sample = kernel
    return kernels


def sample(logits, rows, kernel=reference.sample):
    """Samples for those rows, each with one of `OPTIONS`. Returns the output and the kernel calls."""
    step, inputs, calls = SchedulerOutput(), [], []

    def counted(logits, draws, *arguments, **keywords):
        calls.append(SimpleNamespace(logits=logits, num_draws=len(draws)))
        return kernel(logits, draws, *arguments, **keywords)

    for row in rows:
        request = Request("r", [1, 2], Sampling(4, 1.0, seed=row, **OPTIONS[row % len(OPTIONS)]), row=row)
        step.spans.append(TokenSpan(row, 0, request.tokens, request.span_sampling))
        if request.processor_state:
            step.processed_rows.add(row)
            inputs += request.processor_inputs([])
    last_sampled = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
    sampler = Sampler(kernels_that_sample_with(counted), last_sampled, VOCAB_SIZE)
    metadata = sampler.prepare(step)
    tokens, logprobs = sampler.sample(logits[list(rows)], metadata, inputs)
    return AsyncRunnerOutput(metadata.extra_sample_rows, logprobs).read(tokens.tolist()), calls


def test_a_batch_without_processors_is_one_kernel_call_on_the_models_logits():
    output, (call,) = sample(random_logits(7), [0, 1, 5, 6])
    assert (call.num_draws, call.logits.dtype, set(output.logprobs)) == (4, torch.bfloat16, {1, 6})


def test_a_mixed_batch_makes_each_draw_once_in_bounded_chunks_and_matches_rows_sampled_alone():
    logits = random_logits(120)
    output, calls = sample(logits, range(120))
    assert [len(call.logits) for call in calls[1:]] == [MAX_CHUNK_ROWS, 72 - MAX_CHUNK_ROWS]
    assert sum(call.num_draws for call in calls) == 120 + 24 * 2
    for row in range(120):
        alone, _ = sample(logits, [row])
        assert output.tokens[row] == alone.tokens[0]
        assert output.extra_samples.get(row) == alone.extra_samples.get(row)
        assert output.logprobs.get(row) == alone.logprobs.get(row)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_the_triton_kernel_matches_the_reference_and_marks_only_rows_that_are_not_finite(value):
    logits = random_logits(10).to(DEVICE)
    logits[5:, 3] = value
    tokens, expected = (sample(logits, range(10), kernel)[0] for kernel in (triton_sample, reference.sample))
    assert tokens.tokens == expected.tokens and tokens.extra_samples == expected.extra_samples
    assert [token == NO_TOKEN for token in tokens.tokens] == [False] * 5 + [True] * 5


def test_the_warm_up_runs_a_full_chunk_with_and_without_filters():
    calls = []

    def kernel(logits, draws, last_sampled, filtered, raw):
        calls.append((len(logits), filtered))
        return reference.sample(logits, draws, last_sampled, filtered, raw)

    last_sampled = torch.zeros(2, dtype=torch.int32)
    Sampler(kernels_that_sample_with(kernel), last_sampled, VOCAB_SIZE).warm_up(random_logits(1), 1)
    assert {(MAX_CHUNK_ROWS, False), (MAX_CHUNK_ROWS, True)} <= set(calls)
