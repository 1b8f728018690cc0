"""The reference back end of Gated DeltaNet, in plain PyTorch and float32.

It gathers each span's state from its pages, advances it a chunk of tokens at a time, and scatters it back.
A speculative span advances one token at a time, so that a draft's NaN cannot reach the tokens before it.
`delta_net/interface.py` defines the computation and the state's layout.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..attention.interface import ForwardBatch, Ints, Sequences
from ..delta_net.interface import (
    L2_NORM_EPS,
    DeltaNetBackend,
    DeltaNetInputs,
    DeltaNetShape,
    DeltaNetWeights,
)
from .arithmetic import TORCH_ARITHMETIC, Arithmetic
from .attention import rms_norm

_CHUNK_TOKENS = 64
_KDA_CHUNK_TOKENS = 16  # KDA has a decay for each feature of each pair of tokens in a chunk
_GATHER_BYTES = 8 * 2**20  # bounds the state that one bucket of decode spans gathers


class ReferenceDeltaNetBackend(DeltaNetBackend):
    """The `DeltaNetBackend` of the CPU.

    With deterministic mode's `math`, every span advances one token at a time, and so rounds alike.
    """

    def __init__(self, shape: DeltaNetShape, math: Arithmetic = TORCH_ARITHMETIC) -> None:
        self._shape, self._math, self._is_stepwise = shape, math, math is not TORCH_ARITHMETIC

    def attend(
        self,
        inputs: DeltaNetInputs,
        weights: DeltaNetWeights,
        state: Tensor,
        batch: ForwardBatch,
        kept: Tensor | None = None,
    ) -> Tensor:
        shape, piece, sequences = self._shape, state.shape[2], batch.exact_sequences()
        output = inputs.z.new_zeros(inputs.z.shape)
        for spans in self._bucket_spans(sequences, len(batch.page_table) - 1):
            firsts, rows, starts, counts = (
                torch.from_numpy(column[spans]).to(state.device, torch.int64) for column in sequences
            )
            tokens = firsts[:, None] + torch.arange(int(counts[0]), device=state.device)
            pages = batch.page_table[rows, : -(-shape.state_values // piece)]
            values = state[pages].transpose(1, 2).flatten(2)
            own = DeltaNetInputs(*(each[tokens].float() for each in inputs))
            if is_speculative := spans[0] < sequences.num_speculative:
                assert kept is not None and batch.num_accepted is not None
                row = int(rows[0])
                own_kept = kept[row, :, : sum(shape.kept_widths)]
                self._replay(own_kept[: int(batch.num_accepted[row])], weights, values, starts)
                own_kept[: tokens.shape[1]] = torch.cat((own.qkv, own.b, own.a), 2)[0]
                advanced = values.clone()
            else:
                values[starts == 0] = 0
                advanced = values
            output[tokens] = self._advance(own, weights, advanced, starts, is_speculative).to(output.dtype)
            state[pages] = torch.unflatten(values, 2, (-1, piece)).transpose(1, 2)
        return output

    def _bucket_spans(self, sequences: Sequences, scratch_row: int) -> Iterator[Ints]:
        """Yields the spans that advance in one call: several plain decode spans, or one other span."""
        has_state, is_plain = sequences.rows != scratch_row, sequences.query_lens == 1
        is_plain[: sequences.num_speculative] = False
        yield from np.flatnonzero(has_state & ~is_plain).astype(np.int32)[:, None]
        decoding = np.flatnonzero(has_state & is_plain).astype(np.int32)
        size = max(1, _GATHER_BYTES // (4 * self._shape.num_heads * self._shape.state_values))
        yield from (decoding[first : first + size] for first in range(0, len(decoding), size))

    def _replay(self, accepted: Tensor, weights: DeltaNetWeights, state: Tensor, ends: Tensor) -> None:
        """Advances one span's `state` by the kept inputs of the tokens before position `ends`."""
        starts = ends - len(accepted)
        state[starts == 0] = 0
        if len(accepted):
            qkv, b, a = torch.split(accepted[None].float(), list(self._shape.kept_widths), 2)
            z = qkv.new_zeros(1, len(accepted), self._shape.value_heads * self._shape.value_size)
            self._advance(DeltaNetInputs(qkv, z, b, a), weights, state, starts, True)

    def _advance(
        self,
        inputs: DeltaNetInputs,
        weights: DeltaNetWeights,
        state: Tensor,
        starts: Tensor,
        is_stepwise: bool,
    ) -> Tensor:
        """Updates `state`, [spans, state heads, values]. The inputs and the result are [spans, tokens, *]."""
        shape, math, (spans, count, _) = self._shape, self._math, inputs.qkv.shape
        heads = shape.num_heads, shape.group_size
        matrices = torch.unflatten(state[..., : shape.matrix_values], 2, (heads[1], shape.value_size, -1))
        ring = torch.unflatten(state[..., shape.matrix_values : shape.state_values], 2, (-1, shape.channels))
        channels = inputs.qkv.view(spans, count, heads[0], -1)
        qkv = math.silu(_convolve(channels, weights.conv, ring.transpose(1, 2), starts))

        def by_head(x: Tensor) -> Tensor:
            """Returns [spans, state heads, value heads of each or 1, tokens, features]."""
            return x.permute(0, 2, 3, 1, 4)

        queries_keys = by_head(torch.unflatten(qkv[..., : 2 * shape.key_size], 3, (2, -1)))
        unit = queries_keys * torch.rsqrt(math.sum(queries_keys * queries_keys) + L2_NORM_EPS)
        biased = inputs.a + weights.dt_bias
        steps = (biased.relu() + math.log1p(math.exp(-biased.abs()))).view(spans, count, *heads, -1)
        operands = (
            unit[:, :, :1] * shape.key_size**-0.5,
            unit[:, :, 1:],
            by_head(torch.unflatten(qkv[..., 2 * shape.key_size :], 3, (heads[1], -1))),
            by_head(-weights.rate.view(*heads, 1) * steps),
            by_head(math.sigmoid(inputs.b).view(spans, count, *heads, 1)),
        )
        rule: Callable[..., Tensor] = _delta_rule
        size = _KDA_CHUNK_TOKENS if shape.is_kda else _CHUNK_TOKENS
        if is_stepwise or self._is_stepwise:
            rule, size = partial(_delta_step, math), 1
        chunks = zip(*(torch.split(each, size, 3) for each in operands), strict=True)
        outputs = torch.cat([rule(matrices, *chunk) for chunk in chunks], 3).permute(0, 3, 1, 2, 4)
        gate = math.sigmoid(inputs.z) if shape.is_kda else math.silu(inputs.z)
        return rms_norm(outputs, weights.norm, weights.eps, math).flatten(2) * gate


def _convolve(x: Tensor, weight: Tensor, ring: Tensor, starts: Tensor) -> Tensor:
    """Returns the causal convolution of `x`, [spans, tokens, state heads, channels].

    `ring`, [spans, width - 1, state heads, channels], supplies the earlier inputs and receives the last ones.
    """
    (spans, count), kept = x.shape[:2], ring.shape[1]
    owners = torch.arange(spans, device=x.device)[:, None]
    positions = starts[:, None] + torch.arange(-kept, 0, device=x.device)
    earlier = ring[owners, positions % kept].masked_fill_(positions[..., None, None] < 0, 0)
    x = torch.cat((earlier, x), 1)
    ring[owners, (positions + count) % kept] = x[:, count:]
    taps = weight.view(-1, *x.shape[2:])
    total = x[:, kept:] * taps[kept]
    for tap in range(kept):
        total += x[:, tap : tap + count] * taps[tap]
    return total


def _delta_step(
    math: Arithmetic, matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Does what `_delta_rule` does for a chunk of one token, with no other sums than those of `math`."""
    matrices *= math.exp(log_decay)
    matrices += beta * (v.mT - math.sum(matrices * k)) * k
    return math.sum(matrices * q).mT


def _delta_rule(matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Advances `matrices` in place by one chunk, and returns the outputs. The others are [*, tokens, size].

    What a token writes to the state depends linearly on what the chunk's earlier tokens write. So one
    triangular solve finds all of the writes, and everything else is a GEMM.
    """
    total = log_decay.cumsum(-2)
    between = (total.unsqueeze(-2) - total.unsqueeze(-3)).clamp(max=0).exp()  # from a token to a later one

    def times_decayed_keys(x: Tensor) -> Tensor:
        if total.shape[-1] == 1:
            return (x @ k.mT) * between[..., 0]
        return ((k.unsqueeze(-3) * between) @ x.unsqueeze(-1))[..., 0]

    errors = beta * (v - (k * total.exp()) @ matrices.mT)
    system = beta * times_decayed_keys(k)
    writes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    outputs: Tensor = (q * total.exp()) @ matrices.mT + times_decayed_keys(q).tril() @ writes
    last = total[..., -1:, :]
    matrices.mul_(last.exp()).add_(writes.mT @ (k * (last - total).exp()))
    return outputs
