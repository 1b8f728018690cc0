"""The interface of the drafters, which `SpeculationRunner` calls, and what the model-based ones share.

A drafter proposes tokens on the device. A wrong draft costs time, but never changes the output. `ngram.py`,
`model_drafter.py` and `head_drafter.py` implement the interface.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...common.protocol.engine import Sampling
from ..kernels.attention.interface import ForwardBatch
from ..kernels.interface import Kernels
from ..models.heads.target_states import TargetStates
from ..runner.cuda_graphs import CudaGraphs, draft_pass_shapes
from ..runner.input_batch import HostBatch, upload
from ..runner.row_state import RowState
from ..sampling.seeding import DRAW_COLUMNS, draw_table, pack_draw
from ..scheduler.output import SchedulerOutput, Speculation, StepSize, TokenSpan
from .draft_lengths import MAX_DRAFTING_REQUESTS

_GREEDY = Sampling(1)


class Draft(NamedTuple):
    """A span of the target model that has draft tokens, and its entry in `Speculation.slacks`."""

    span: TokenSpan
    slack: int


class Drafter(ABC):
    """Writes drafts into a `RowState`. No method waits for the device."""

    def __init__(self, row_state: RowState) -> None:
        self._row_state = row_state
        self._max_requests = min(MAX_DRAFTING_REQUESTS, row_state.scratch_row)

    @abstractmethod
    def prepare(self, plan: Speculation, host: HostBatch) -> None:
        """Uploads or computes what the scheduler has planned for the drafter. It begins every step."""

    @abstractmethod
    def draft(self, plan: Speculation, drafts: list[Draft]) -> None:
        """Fills `RowState.drafts` for these spans."""

    @abstractmethod
    def capture_graphs(self) -> None:
        """Captures the CUDA graphs of `draft` on the current stream. Without them it runs eagerly."""

    @abstractmethod
    def _allocate_inputs(self) -> None:
        """Allocates the tensors that the host fills for each step, and forgets any graphs."""

    def draft_with_other_ranks(self, plan: Speculation, drafts: list[Draft], sizes: list[StepSize]) -> None:
        """Replaces `draft` under DP attention, in every step. Only a draft head needs the other ranks."""
        if drafts:
            self.draft(plan, drafts)

    def run_uncaptured(self) -> None:  # noqa: B027
        """Launches the kernels that only the graphs use, so that they are compiled."""

    def plan_warm_up(self, plan: Speculation) -> None:  # noqa: B027
        """Adds to `plan` what a draft for the scratch row needs."""

    def new_target_states(self, num_tokens: int) -> TargetStates | None:
        """Returns the hidden states that the target model's forward pass must keep for `observe`, if any."""
        return None

    def observe(self, tokens: Tensor, batch: ForwardBatch, states: TargetStates | None) -> None:  # noqa: B027
        """Follows each forward pass of the target model, inside its CUDA graph."""

    def download_states(self, rows: list[int]) -> Tensor:
        """Starts to copy these rows' `Request.draft_state` to the host. Only a draft head has one."""
        return torch.empty(len(rows), 0, dtype=torch.uint8)

    def for_another_executor(self, num_sms: int | None) -> Self:
        """Returns a drafter that shares the weights and the rows, but has its own inputs and graphs."""
        other = copy.copy(self)
        other._allocate_inputs()
        return other


class ChainDrafter(Drafter):
    """Drafts one token at a time, each in a *pass* of a model. One CUDA graph serves all passes of a size.

    A pass samples with the request's own seed, temperature and filters. The same noise then favours the same
    tokens as in the target model, so a good drafter guesses sampled tokens too.
    """

    span_length: ClassVar[int]  # the tokens that a pass computes for each request

    def __init__(self, row_state: RowState, kernels: Kernels, page_table: Tensor) -> None:
        """`kernels` and `page_table` are those of the model that drafts."""
        super().__init__(row_state)
        self._kernels, self._page_table = kernels, page_table
        self._max_requests = min(self._max_requests, len(page_table) - 1)
        self._draws_per_span = row_state.max_drafts + 2  # one for each value of `RowState.num_kept`
        self._header_width = -(-self._max_requests // 4) * 4  # Triton recompiles for an unaligned pointer
        self._graphs: CudaGraphs | None = None
        self._allocate_inputs()

    @abstractmethod
    def _span_of_pass(self, plan: Speculation, span: TokenSpan, index: int) -> TokenSpan:
        """Returns what the pass with this index computes for a span of the target model."""

    @abstractmethod
    def _compute_logits(
        self, batch: ForwardBatch, rows: Tensor, num_kept: Tensor, is_first: Tensor
    ) -> Tensor:
        """Runs a pass, and returns its logits. The other tensors have an entry for each span.

        They are its row in the `RowState`, that row's `num_kept`, and whether this is the draft's first pass.
        """

    def draft(self, plan: Speculation, drafts: list[Draft]) -> None:
        for index in range(max(len(draft.span.tokens) for draft in drafts) - 1):
            drafts = [draft for draft in drafts if len(draft.span.tokens) > index + 1]
            self._launch_pass(plan, drafts, index, [])

    def _launch_pass(self, plan: Speculation, drafts: list[Draft], index: int, sizes: list[StepSize]) -> None:
        """Drafts the token at `index` of each draft. `sizes` are the pass's `SchedulerOutput.rank_sizes`."""
        self._upload_inputs(drafts, index)
        spans = [self._span_of_pass(plan, draft.span, index) for draft in drafts]
        own_plan = Speculation(self.span_length - 1, [draft.slack for draft in drafts])
        host = HostBatch.of(SchedulerOutput(spans, speculation=own_plan, rank_sizes=sizes), self._kernels)
        if not (self._graphs and self._graphs.replay(host, host.tokens[:0], lambda _: None)):
            self._run_pass(host.to_device(self._page_table))

    def run_uncaptured(self) -> None:
        self._new_graphs().run_uncaptured(self._run_pass)

    def capture_graphs(self) -> None:
        self._graphs = self._new_graphs()
        self._graphs.run_uncaptured(self._run_pass)
        self._graphs.capture(self._run_pass, ())

    def _new_graphs(self) -> CudaGraphs:
        self._upload_inputs([], 0)
        shapes = draft_pass_shapes(self._kernels, self._max_requests, self.span_length)
        return CudaGraphs(shapes, self._page_table, len(self._page_table) - 1, has_logits=False)

    def _allocate_inputs(self) -> None:
        """The buffer has a header and then the draws.

        For each span the header has its row in the `RowState`, its first draw, and 1 in a draft's first pass.
        """
        self._graphs = None
        num_draws = (1 + self._max_requests) * self._draws_per_span
        self._inputs = self._page_table.new_zeros(3 * self._header_width + num_draws * DRAW_COLUMNS)

    def _upload_inputs(self, drafts: list[Draft], index: int) -> None:
        """A draw's noise depends on its position, so a span gets a draw for each possible position.

        The first draws are for padding. Each draw stores its token straight into the `RowState`.
        """
        state, header = self._row_state, np.zeros((3, self._header_width), np.int32)
        header[0], header[2] = state.scratch_row, index == 0
        header[0, : len(drafts)] = [draft.span.row for draft in drafts]
        header[1, : len(drafts)] = np.arange(1, len(drafts) + 1) * self._draws_per_span
        packed = [pack_draw(state.scratch_row, _GREEDY, 0, 0)] * self._draws_per_span
        for logits_row, (span, slack) in enumerate(drafts):
            assert span.sampling is not None
            target, last = (1 + index) * state.shared.shape[1] + span.row, span.start + index + 1
            packed += [pack_draw(target, span.sampling, p, logits_row) for p in range(last - slack, last + 1)]
            packed += packed[-1:] * (self._draws_per_span - slack - 1)
        inputs = np.concatenate((header.ravel(), draw_table(packed).ravel()))
        upload(inputs, self._inputs.device, into=self._inputs[: len(inputs)])

    def _run_pass(
        self,
        batch: ForwardBatch,
        logits_indices: Tensor | None = None,
        after_layer: Callable[[int], None] | None = None,
        check_for_nan: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Drafts one token for each span. It is a `ForwardPass`, of whose arguments it needs only one."""
        state, num_spans = self._row_state, len(batch.tokens) // self.span_length
        header, all_draws = self._inputs.tensor_split([3 * self._header_width])
        rows, first_draws, is_first = header.view(3, -1)[:, :num_spans]
        num_kept = state.num_kept.index_select(0, rows)
        logits = self._compute_logits(batch, rows, num_kept, is_first.view(torch.bool)[::4])
        draws = all_draws.view(-1, DRAW_COLUMNS).index_select(0, first_draws + num_kept)
        return self._kernels.sample(
            logits, draws, state.shared.view(-1), filtered=True, raw=False, is_draft=True
        )
