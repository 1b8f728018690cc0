"""Changes logits as requests ask: bias, penalties, forbidden tokens. Nothing here waits for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.attention.interface import Ints
from ..request import has_penalties
from ..runner.input_batch import upload
from ..scheduler.output import SamplingRequest

_IN_PROMPT, _IN_OUTPUT = 1, 2  # what a token adds to its count: the first once, the second each time
_LEAST_REPETITION_PENALTY = 1e-20  # dividing by less could overflow


class _Biases(NamedTuple):
    """Each is [2, entries]: tokens, and the bits of the float32 values to add to their logits."""

    always: Ints
    too_early: Ints  # while no stop token may be sampled


def _entries(tokens: Sequence[int], values: Sequence[float]) -> Ints:
    return np.stack((np.array(tokens, np.int32), np.array(values, np.float32).view(np.int32)))


@functools.lru_cache(maxsize=16)
def _biases_of(logit_bias: tuple[tuple[int, float], ...], early_stop_tokens: frozenset[int]) -> _Biases:
    """Cached, because the prompts of a batch and the samples of a prompt all ask for the same."""
    always = dict(logit_bias)
    too_early = always | dict.fromkeys(early_stop_tokens, -np.inf)
    return _Biases(*(_entries([*of], [*of.values()]) for of in (always, too_early)))


class LogitsProcessors:
    """Keeps what it knows of a request in its row, and builds that anew when the row changes hands."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty(rows, vocab_size, dtype=torch.int32, device=device)
        self._biases: dict[int, _Biases] = {}
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)

    def learn(self, choices: Sequence[SamplingRequest]) -> None:
        """Takes in what the choices say that their rows do not know yet."""
        outputs: list[tuple[int, int, int]] = []  # a row, a token and what to add to its count
        prompt: list[int] | None = None
        prompt_row = 0
        for choice in choices:
            if choice.prompt is not None:
                self._start(choice)
            if not has_penalties(choice.sampling):
                continue
            outputs += ((choice.row, token, _IN_OUTPUT) for token in choice.new_output)
            if choice.prompt is None:
                continue
            if choice.prompt is prompt or choice.prompt == prompt:  # the samples of a prompt start together
                self._counts[choice.row].copy_(self._counts[prompt_row])
            else:
                prompt, prompt_row = choice.prompt, choice.row
                tokens = upload(np.array(prompt, np.int32), self._device)
                self._counts[choice.row].zero_().index_fill_(0, tokens.long(), _IN_PROMPT)
        if outputs:
            _add_at(self._counts, *upload(np.array(outputs, np.int32).T, self._device))

    def apply(self, scores: Tensor, choices: Sequence[SamplingRequest]) -> None:
        """In place, on float32 [choices, vocabulary]."""
        self._add_biases(scores, choices)
        if any(has_penalties(choice.sampling) for choice in choices):
            self._penalise(scores, choices)
        if mask := next((choice.mask for choice in choices if choice.mask), None):
            allow_all = b"\xff" * len(mask)
            joined = bytearray().join(choice.mask or allow_all for choice in choices)
            masks = upload(np.frombuffer(joined, np.int32), self._device).view(torch.uint8)
            forbidden = (masks[:, None] & self._bits == 0).view(len(choices), -1)
            scores.masked_fill_(forbidden[:, : scores.shape[1]], -torch.inf)

    def _start(self, choice: SamplingRequest) -> None:
        sampling = choice.sampling
        # A grammar's masks forbid early stop tokens themselves.
        forbids_stops = sampling.min_new_tokens and sampling.grammar is None
        early_stop_tokens = sampling.stop_token_ids if forbids_stops else frozenset()
        self._biases[choice.row] = _biases_of(sampling.logit_bias, early_stop_tokens)

    def _add_biases(self, scores: Tensor, choices: Sequence[SamplingRequest]) -> None:
        entries = []
        for choice in choices:
            always, too_early = self._biases[choice.row]
            entries.append(too_early if choice.output_length < choice.sampling.min_new_tokens else always)
        owners = np.arange(len(choices), dtype=np.int32).repeat([each.shape[1] for each in entries])
        if len(owners):
            rows, tokens, values = upload(np.vstack((owners, np.hstack(entries))), self._device)
            _add_at(scores, rows, tokens, values.view(torch.float32))

    def _penalise(self, scores: Tensor, choices: Sequence[SamplingRequest]) -> None:
        """The row of a choice without penalties holds any numbers, which its neutral values cancel."""
        penalties = [
            (max(s.repetition_penalty, _LEAST_REPETITION_PENALTY), s.frequency_penalty, s.presence_penalty)
            for s in (choice.sampling for choice in choices)
        ]
        rows = np.array([choice.row for choice in choices], np.int32)
        table = upload(np.vstack((rows, np.array(penalties, np.float32).view(np.int32).T)), self._device)
        repetition, frequency, presence = table[1:, :, None].view(torch.float32)
        counts = self._counts.index_select(0, table[0])
        if drafted := [
            (n, token, _IN_OUTPUT) for n, choice in enumerate(choices) for token in choice.drafted
        ]:
            _add_at(counts, *upload(np.array(drafted, np.int32).T, self._device))
        factors = torch.where(scores < 0, repetition, 1 / repetition).masked_fill_(counts == 0, 1)
        scores.mul_(factors)
        counts.div_(_IN_OUTPUT, rounding_mode="trunc")
        scores.sub_(counts * frequency).sub_((counts > 0) * presence)


def _add_at(table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    table.view(-1).index_add_(0, rows.long() * table.shape[1] + columns, values)
