"""Derives the step times and the KV pools of a worker with DP attention from the profile of a plain worker.

Each attention rank is taken to be one such plain worker, except that it holds only its share of the experts.
Three things are assumed, because one GPU cannot measure them:

- A measured step's time divides between the experts and the other layers as their rooflines do.
- The experts' work divides evenly among the attention ranks.
- A collective takes a fixed latency plus its bytes over a given bandwidth, and overlaps with nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ..process.parent import MoeSizes
from .profile import Profile

# A GEMM with more tokens than this is bound by compute. An H200 sustains about 150 FLOPs for each byte read.
_RIDGE_TOKENS = 150


class StepWork(NamedTuple):
    """The work of one scheduler's batch, in the order of the arguments of `Profile.step_s`."""

    batch_size: int = 0
    context_tokens: int = 0
    prefill_tokens: int = 0
    query_key_pairs: int = 0

    @property
    def num_tokens(self) -> int:
        return self.batch_size + self.prefill_tokens


@dataclass(frozen=True)
class DpAttention:
    """The cost model of a worker that has `size` attention ranks."""

    measured: Profile
    model: MoeSizes
    size: int
    has_all_to_all: bool
    bytes_per_s: float  # that one GPU can send to the others
    latency_s: float  # of one collective

    def step_s(self, parts: Sequence[StepWork]) -> float:
        """Returns the time of a step, given each attention rank's batch. All wait for the slowest rank."""
        attention_s = max(self.measured.step_s(*part) - self._experts_s(part) for part in parts)
        whole = StepWork(*map(sum, zip(*parts, strict=True)))
        return attention_s + self._experts_s(whole) / self.size + self._collectives_s(parts)

    def rank_profile(self) -> Profile:
        """Returns the profile of one attention rank, for steps in which all ranks have equal batches.

        The KV pool gains the memory of the experts that other ranks hold. The limits on a batch are divided
        among the ranks, as a worker divides them.
        """
        measured, size, chunk = self.measured, self.size, self.measured.chunked_prefill_size
        freed_bytes = self.model.expert_bytes * (size - 1) / size
        gained_tokens = int(freed_bytes / (measured.kv_bytes_per_token * self.model.kv_share))
        return replace(
            measured,
            prompt_steps=[
                (n, 1000 * self.step_s([StepWork(prefill_tokens=n)] * size)) for n, _ in measured.prompt_steps
            ],
            decode_steps=[(n, 1000 * self.step_s([StepWork(n)] * size)) for n, _ in measured.decode_steps],
            max_total_tokens=measured.max_total_tokens + gained_tokens,
            max_running_requests=max(1, measured.max_running_requests // size),
            chunked_prefill_size=max(1, chunk // size) if chunk > 0 else chunk,
            sharing=None,
        )

    def _experts_s(self, work: StepWork) -> float:
        """Returns the part of the measured worker's step that its routed experts take."""
        model, tokens = self.model, work.num_tokens
        chosen = model.top_k / model.num_experts
        experts = model.expert_bytes * max(1 - (1 - chosen) ** tokens, tokens * chosen / _RIDGE_TOKENS)
        dense = model.dense_bytes * max(1.0, tokens / _RIDGE_TOKENS)
        return self.measured.step_s(work.batch_size, 0, work.prefill_tokens) * experts / (experts + dense)

    def _collectives_s(self, parts: Sequence[StepWork]) -> float:
        """Returns the time of all dispatches and combines, which the rank with most tokens decides."""
        copies: float = self.size - 1  # of each token
        if self.has_all_to_all and any(part.prefill_tokens for part in parts):
            copies *= 1 - (1 - 1 / self.size) ** self.model.top_k
        sent_bytes = copies * max(part.num_tokens for part in parts) * self.model.token_bytes
        return 2 * self.model.num_layers * (self.latency_s + sent_bytes / self.bytes_per_s)
