"""Counts the tokens that go to each expert and the bytes that this takes, for the worker's metrics.

The dispatcher calls it if `--enable-expert-distribution-metrics` is set. The counters are on the device, so
a CUDA graph updates them, and they reach the host with the step's tokens without a sync of their own.
"""

import torch
from torch import Tensor

from ...common.protocol.engine import ExpertStats

_PATHS = ("all_to_all", "gather")  # the ways in which tokens reach the experts
# One tensor holds the bytes of each path, whether the step was overlapped, and each expert's tokens.
_OVERLAPPED, _FIRST_EXPERT = len(_PATHS), len(_PATHS) + 1


class ExpertLoad:
    """The counts of one step, summed over the MoE layers. Only an attention rank's first TP rank has one."""

    def __init__(self, num_experts: int, device: torch.device) -> None:
        self._counts = torch.zeros(_FIRST_EXPERT + num_experts, dtype=torch.int64, device=device)

    def begin_step(self) -> None:
        self._counts.zero_()

    def count_tokens(self, chosen: Tensor, is_token: Tensor) -> None:
        """Counts the `chosen` experts, [tokens, top_k], of the tokens that are not padding."""
        increments = is_token[:, None].expand_as(chosen).flatten().long()
        self._counts[_FIRST_EXPERT:].index_add_(0, chosen.flatten(), increments)

    def count_bytes(self, path: str, num_bytes: int) -> None:
        """Counts bytes that this rank has sent to other ranks."""
        self._counts[_PATHS.index(path)].add_(num_bytes)

    def count_overlapped_step(self) -> None:
        self._counts[_OVERLAPPED].add_(1)

    def download(self) -> Tensor:
        """Starts a copy to the host, which `read_counts` may read once the step has ended."""
        return self._counts.to("cpu", non_blocking=True, copy=True)


def read_counts(downloaded: Tensor) -> ExpertStats:
    counts = downloaded.tolist()
    return ExpertStats(counts[_FIRST_EXPERT:], dict(zip(_PATHS, counts, strict=False)), counts[_OVERLAPPED])
