"""Applies logit bias, `min_new_tokens`, penalties and grammar masks to a chunk of logits, in that order.

The sampler calls this before it samples the rows that need it. Nothing here waits for the device.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import Ints
from ..request import has_penalties
from ..runner.input_batch import upload
from ..scheduler.output import ProcessorInput

# One count serves all three penalties. A token's count is 1 if it is in the prompt, plus 2 for each time that
# it is in the output.
_IN_PROMPT, _IN_OUTPUT = 1, 2
_MIN_REPETITION_PENALTY = 1e-20  # dividing by less could overflow


class _Biases(NamedTuple):
    """Each field is [2, entries]: token ids, and the bits of the float32 values to add to their logits."""

    default: Ints
    before_min_tokens: Ints  # also gives the stop tokens minus infinity


def _pack_biases(biases: dict[int, float]) -> Ints:
    values = np.array([*biases.values()], np.float32)
    return np.stack((np.array([*biases], np.int32), values.view(np.int32)))


@functools.lru_cache(maxsize=16)
def _biases_of(logit_bias: tuple[tuple[int, float], ...], stop_tokens: frozenset[int]) -> _Biases:
    """Packs `logit_bias` and the stop tokens into arrays.

    The result is cached, because the prompts of an API batch and the samples of a prompt share it.
    """
    biases = dict(logit_bias)
    return _Biases(_pack_biases(biases), _pack_biases(biases | dict.fromkeys(stop_tokens, -np.inf)))


class LogitsProcessors:
    """Holds each request row's token counts and biases, and rebuilds them when the row gets a new request."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty(rows, vocab_size, dtype=torch.int32, device=device)
        self._biases = [_biases_of((), frozenset())] * rows
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)

    def update(self, inputs: Sequence[ProcessorInput]) -> None:
        """Adds the inputs' prompts and new output tokens to the rows' state. Call it before `apply`."""
        increments: list[tuple[int, int, int]] = []  # a row, a token and what to add to its count
        prompt: list[int] | None = None
        prompt_row = 0
        for each in inputs:
            sampling = each.sampling
            if each.prompt is not None:
                # With a grammar, the masks enforce `min_new_tokens`.
                bans_stops = sampling.min_new_tokens and sampling.grammar is None
                stop_tokens = sampling.stop_token_ids if bans_stops else frozenset()
                self._biases[each.row] = _biases_of(sampling.logit_bias, stop_tokens)
            if not has_penalties(sampling):
                continue
            increments += ((each.row, token, _IN_OUTPUT) for token in each.new_output)
            if each.prompt is None:
                continue
            if each.prompt is prompt or each.prompt == prompt:  # the samples of a prompt start together
                self._counts[each.row].copy_(self._counts[prompt_row])
            else:
                prompt, prompt_row = each.prompt, each.row
                tokens = upload(np.array(prompt, np.int32), self._device)
                self._counts[each.row].zero_().index_fill_(0, tokens.long(), _IN_PROMPT)
        if increments:
            _add_at(self._counts, *upload(np.array(increments, np.int32).T, self._device))

    def apply(self, logits: Tensor, inputs: Sequence[ProcessorInput]) -> None:
        """Changes `logits`, which are float32 [inputs, vocabulary], in place."""
        self._apply_biases(logits, inputs)
        if any(has_penalties(each.sampling) for each in inputs):
            self._apply_penalties(logits, inputs)
        if mask := next((each.mask for each in inputs if each.mask), None):
            allow_all = b"\xff" * len(mask)
            joined = bytearray().join(each.mask or allow_all for each in inputs)
            masks = upload(np.frombuffer(joined, np.int32), self._device).view(torch.uint8)
            forbidden = (masks[:, None] & self._bits == 0).view(len(inputs), -1)
            logits.masked_fill_(forbidden[:, : logits.shape[1]], -torch.inf)

    def _apply_biases(self, logits: Tensor, inputs: Sequence[ProcessorInput]) -> None:
        entries = []
        for each in inputs:
            default, before_min_tokens = self._biases[each.row]
            is_short = each.num_output_tokens < each.sampling.min_new_tokens
            entries.append(before_min_tokens if is_short else default)
        owners = np.arange(len(inputs), dtype=np.int32).repeat([entry.shape[1] for entry in entries])
        if len(owners):
            rows, tokens, values = upload(np.vstack((owners, np.hstack(entries))), self._device)
            _add_at(logits, rows, tokens, values.view(torch.float32))

    def _apply_penalties(self, logits: Tensor, inputs: Sequence[ProcessorInput]) -> None:
        """Applies the repetition, presence and frequency penalties to `logits`, in place.

        A request without penalties has uninitialised counts, which its neutral parameters cancel.
        """
        penalties = [
            (max(s.repetition_penalty, _MIN_REPETITION_PENALTY), s.frequency_penalty, s.presence_penalty)
            for s in (each.sampling for each in inputs)
        ]
        rows = np.array([each.row for each in inputs], np.int32)
        table = upload(np.vstack((rows, np.array(penalties, np.float32).view(np.int32).T)), self._device)
        repetition, frequency, presence = table[1:, :, None].view(torch.float32)
        counts = self._counts.index_select(0, table[0])
        if drafted := [(n, token, _IN_OUTPUT) for n, each in enumerate(inputs) for token in each.draft]:
            _add_at(counts, *upload(np.array(drafted, np.int32).T, self._device))
        factors = torch.where(logits < 0, repetition, 1 / repetition).masked_fill_(counts == 0, 1)
        logits.mul_(factors)
        counts.div_(_IN_OUTPUT, rounding_mode="trunc")
        logits.sub_(counts * frequency).sub_((counts > 0) * presence)


def _add_at(table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    table.view(-1).index_add_(0, rows.long() * table.shape[1] + columns, values)
