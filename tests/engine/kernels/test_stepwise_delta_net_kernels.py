"""Gated DeltaNet and KDA over several steps: with drafts that are taken back, and in deterministic mode."""

from dataclasses import replace

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, random, row_errors
from support.gpu.speculative_steps import SpeculativeStep
from twostroke.engine.kernels.delta_net.interface import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from twostroke.engine.kernels.invariant.cpu import InvariantTorchKernels
from twostroke.engine.kernels.invariant.gpu import InvariantTritonKernels
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels

TINY, TINY_KDA = DeltaNetShape(1, 2, 16, 16, 4), DeltaNetShape(1, 1, 16, 16, 2, is_kda=True)
GPU_SHAPES = [
    pytest.param(DeltaNetShape(2, 3, 32, 16, 3), 256, torch.float32, marks=pytest.mark.gpu, id="general"),
    pytest.param(TINY_KDA, 8, torch.float32, marks=pytest.mark.gpu, id="general KDA"),
    pytest.param(
        DeltaNetShape(16, 3, 128, 128, 4), 1024, torch.bfloat16, marks=pytest.mark.gpu, id="Qwen3.5"
    ),
    pytest.param(DeltaNetShape(8, 1, 128, 128, 4, True), 64, torch.float16, marks=pytest.mark.gpu, id="KDA"),
]
# Each round lists, for each request, the tokens of its span and how many of them are then accepted.
ROUNDS = [[(4, 2), (2, 0)], [(3, 3), (4, 4)], [(1, 1), (2, 1)]]
MAX_DECODE_LEN = 4


class Requests:
    """Requests with random inputs for one layer, whose states lie on shuffled pages of a pool of NaN."""

    def __init__(self, kernels, shape, piece, dtype, count, length):
        torch.manual_seed(0)
        self.backend, self.shape, num_pages = kernels.delta_net(shape), shape, -(-shape.state_values // piece)
        self.is_reference = isinstance(kernels, TorchKernels)
        self.table = torch.randperm((count + 1) * num_pages).view(count + 1, -1).int().to(DEVICE)
        self.pool = torch.full((self.table.numel(), shape.num_heads, piece), torch.nan, device=DEVICE)
        qkv, b, a = shape.kept_widths
        self.widths = [qkv, shape.value_heads * shape.value_size, b, a]
        self.inputs = random(count, length, -(-sum(self.widths) // 16) * 16, dtype=dtype)
        conv, norm = random(shape.conv_width, qkv) / 2, 1 + random(shape.value_size) / 8
        self.weights = DeltaNetWeights(conv, torch.logspace(-3, 1, b, device=DEVICE), random(a), norm, 1e-6)
        self.kept = self.inputs.new_full((count + 1, MAX_DECODE_LEN, shape.kept_width), torch.nan)
        self.lengths, self.outputs, self.accepted = [0] * count, [[] for _ in range(count)], [0] * (count + 1)

    def run(self, spans, num_speculative=0):
        """Runs a step of (tokens, accepted tokens) pairs. The rejected tokens' inputs are NaN."""
        starts = [(start, count) for start, (count, _) in zip(self.lengths, spans, strict=False)]
        step = SpeculativeStep(starts, num_speculative, MAX_DECODE_LEN if num_speculative else 0, slack=5)
        batch = step.batch(self.backend, self.table, None if self.is_reference else 3)
        batch = replace(batch, num_accepted=self.table.new_tensor(self.accepted))
        inputs = self.inputs.new_full((len(batch.tokens), self.inputs.shape[2]), torch.nan)
        places = [
            slice(at, at + accepted)
            for at, (_, accepted) in zip(step.sequences().query_starts, spans, strict=True)
        ]
        for row, place in enumerate(places):
            inputs[place] = self.inputs[row, self.lengths[row] :][: spans[row][1]]
        inputs = DeltaNetInputs(*inputs[:, : sum(self.widths)].split(self.widths, 1))
        out = self.backend.attend(inputs, self.weights, self.pool, batch, self.kept)
        for row, place in enumerate(places):
            self.outputs[row].append(out[place])
            self.lengths[row] += spans[row][1]
            self.accepted[row] = spans[row][1] if row < num_speculative else 0

    def prefill(self, *counts):
        self.run([(count, count) for count in counts])

    def results(self, count=None):
        """Returns the outputs of all accepted tokens, and the requests' states."""
        states = self.pool[self.table[:-1]].transpose(1, 2).flatten(2)[:count, :, : self.shape.state_values]
        return torch.cat([each for own in self.outputs[:count] for each in own]), states.flatten(1)


def speculate(requests):
    """Runs `ROUNDS`, and one more in which nothing is accepted, after which the pages hold every token."""
    for spans in (*ROUNDS, [(1, 0), (1, 0)]):
        requests.run(spans, num_speculative=2)
    return requests


def assert_rejected_tokens_leave_no_trace(kernels, shape, piece, dtype):
    actual, expected = (Requests(each, shape, piece, dtype, 2, 20) for each in (kernels, TorchKernels()))
    if shape.is_kda:  # the others speculate from position 0
        actual.prefill(2, 1)
    expected.prefill(*speculate(actual).lengths)
    for ours, theirs in zip(actual.results(), expected.results(), strict=True):
        assert row_errors(ours, theirs.float()).max() < (5e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("shape", [TINY, TINY_KDA])
def test_the_reference_takes_rejected_tokens_back(shape):
    assert_rejected_tokens_leave_no_trace(TorchKernels(), shape, 64, torch.float32)


@pytest.mark.parametrize(("shape", "piece", "dtype"), [(TINY, 256, torch.float32), *GPU_SHAPES])
def test_the_triton_kernels_take_rejected_tokens_back(shape, piece, dtype):
    assert_rejected_tokens_leave_no_trace(TritonKernels(DEVICE, dtype), shape, piece, dtype)


def assert_same_bits_in_any_spans(kernels, shape, piece, dtype, prompt):
    """Compares one prefill with chunks, decode steps and speculation, and both with the reference."""
    pieces, whole, expected = (
        Requests(each, shape, piece, dtype, 2, prompt + 20) for each in (kernels, kernels, TorchKernels())
    )
    pieces.prefill(prompt, 1)
    pieces.prefill(1, 2)
    speculate(pieces)
    whole.prefill(pieces.lengths[0])
    expected.prefill(pieces.lengths[0])
    for ours, alone, theirs in zip(pieces.results(1), whole.results(1), expected.results(1), strict=True):
        assert torch.equal(ours, alone)
        assert row_errors(ours, theirs.float()).max() < (5e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("shape", "piece", "dtype"), GPU_SHAPES)
def test_the_deterministic_triton_kernels_give_the_same_bits_in_any_spans(shape, piece, dtype):
    assert_same_bits_in_any_spans(InvariantTritonKernels(DEVICE, dtype), shape, piece, dtype, 700)


@pytest.mark.parametrize("shape", [TINY, TINY_KDA])
def test_the_deterministic_reference_gives_the_same_bits_in_any_spans(shape):
    assert_same_bits_in_any_spans(InvariantTorchKernels(), shape, 64, torch.bfloat16, 70)
