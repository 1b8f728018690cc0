"""Runs plans on a device: the only place where the scheduler's numbers meet tensors."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...common.kv_layout import KvLayout
from ...common.protocol.engine import Sampling, Scoring
from ..distributed.pipeline import Pipeline
from ..kernels.attention.interface import ForwardBatch, Ints
from ..kernels.interface import Kernels
from ..kv_cache.tensors import layers_of
from ..models.decoder import Decoder
from ..sampling.logprobs import ROWS_AT_ONCE, Scores
from ..sampling.sampler import Draws, PendingOutputs, Sampler
from ..scheduler.output import LAST_SAMPLED, PageUpdate, SamplingRequest, SchedulerOutput, Scored, TokenSpan
from ..speculation.draft_model import passes_of
from .cuda_graphs import CudaGraphs
from .input_batch import BatchShape, HostBatch, download, upload


class ModelRunner:
    """The pool's last page and the tables' last row are scratch, for padding and warm-up to write to."""

    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        kv: Tensor,
        layout: KvLayout,
        max_running: int,
        row_pages: int,
        pipeline: Pipeline | None = None,
    ) -> None:
        self.device = kv.device
        self.max_running = max_running
        self.logits = torch.empty(0)  # of the last forward pass, one row for each span that samples
        self.draft: ModelRunner | None = None  # of the draft model, which only rank 0 has
        self.graph_shapes: list[BatchShape] = []
        self._model = model
        self._kernels = kernels
        self._kv = kv
        self._layers_kv = layers_of(kv, layout)
        self._pipeline = pipeline
        self._has_logits = pipeline is None or pipeline.is_last
        # The blocks of earlier stages are known to have ended only once this stage has begun.
        config, first = model.config, model.config.layers_of(layout.held_layers).start
        self._block_ends = [max(0, config.layers_of(block)[-1] - first) for block in layout.model_blocks[:-1]]
        self._group_pages = -(-row_pages // 4) * 4  # Triton compiles anew for a pointer that is not aligned
        table_shape = max_running + 1, len(config.pattern) * self._group_pages
        self._page_table = torch.full(table_shape, len(kv) - 1, dtype=torch.int32, device=kv.device)
        self._last_sampled = self._page_table.new_zeros(max_running + 1)
        self._graphs: CudaGraphs | None = None
        self._graph_states: Tensor | None = None  # where the graphs find those of the stage before
        self._sampler = Sampler(kernels, self._last_sampled, model.config.vocab_size)
        self._findings = PendingOutputs()  # of the last forward pass
        self._draws: Draws | None = None  # for its logits

    @torch.inference_mode()
    def forward(
        self,
        plan: SchedulerOutput,
        mark: Callable[[int], None] = lambda blocks: None,
        on_layer: Callable[[], None] = lambda: None,
    ) -> None:
        """If the plan asks, `mark` is called after each block of layers but the last has been launched.

        `on_layer` is called once in every layer that runs outside a CUDA graph.
        """

        def after_layer(index: int) -> None:
            on_layer()
            if plan.marks_blocks:
                for blocks, end in enumerate(self._block_ends, 1):
                    if end == index:
                        mark(blocks)

        def check_states(states: Tensor) -> None:
            """A prompt token has no logits that would show a NaN, and its KV is about to be cached."""
            if not self._model.collectives.rank:
                findings.state_sums.append((plan.spans, download(states.sum(-1, dtype=torch.float32))))

        findings = PendingOutputs()
        if plan.draft_tokens:
            self._findings = self.draft._draft(plan) if self.draft else PendingOutputs()
            return
        if self._has_logits and not self._model.collectives.rank:
            self._draws = self._sampler.prepare(plan)  # now, since a copy between two kernels idles the GPU
        if plan.page_updates:
            self._update_page_table(plan.page_updates)
        for source, target in plan.page_copies:
            self._kv[target].copy_(self._kv[source])
        if self._model.adapters:
            self._model.adapters.update_rows(plan)
        host = HostBatch.of(plan, self._kernels)
        arrived = self._await_stages(self._pipeline, host) if self._pipeline else None
        hidden = self._graphs.replay(host) if self._graphs and not plan.marks_blocks else None
        first_tokens, _, _, counts = host.sequences
        wanted = (first_tokens + counts - 1)[[span.sampling is not None for span in plan.spans]]
        sampled, reads_more = len(wanted), bool(plan.scored or plan.embedded)
        if reads_more:
            wanted = np.concatenate((wanted, *_other_wanted(plan, first_tokens, counts)))
        keep = upload(wanted, self.device) if sampled != len(host.tokens) and self._has_logits else None
        if hidden is None:
            batch = host.to_device(self._page_table)
            hidden = self._run(batch, keep, after_layer, arrived, check_states)
        elif keep is not None:
            check_states(hidden)
            hidden = hidden.index_select(0, keep)
        if self._pipeline and not self._has_logits:
            self._pipeline.send_hidden_states(hidden)
            return
        self._findings = findings
        if reads_more:
            self._read(plan, hidden[sampled:])
            hidden = hidden[:sampled]
        self.logits = self._model.compute_logits(hidden) if sampled else hidden

    @torch.inference_mode()
    def sample(
        self, plan: SchedulerOutput, choices: Sequence[SamplingRequest] = ()
    ) -> tuple[Tensor, PendingOutputs]:
        """Follows `forward` of the same plan. The tokens also stay on the device, for the next step.

        Rank 0 alone samples. The sum that shares its tokens also ends the step on all ranks of its stage,
        which is the last.
        """
        if plan.draft_tokens or not self._has_logits:
            return self._last_sampled[:0], self._findings
        collectives = self._model.collectives
        if collectives.rank:
            tokens = self._last_sampled.zero_()[:0]
        else:
            tokens = self._sampler.draw(self.logits, self._draws)
            if choices:
                self._sampler.choose(self.logits, plan, choices, self._findings)
        collectives.all_reduce(self._last_sampled)
        return tokens, self._findings

    def warm_up(self, prompts: list[tuple[int, int]], decode_position: int) -> None:
        """Compiles the kernels and takes the memory of these steps now, not under the first requests."""
        row = self.max_running
        for index, (start, length) in enumerate(prompts):
            sampling = Sampling(1, temperature=1.0, top_k=2) if index % 2 else Sampling(1)
            plan = SchedulerOutput(
                [
                    TokenSpan(row, decode_position, [0], sampling),
                    TokenSpan(row, start, [0] * length, sampling),
                ]
            )
            self.forward(plan)
            self.sample(plan)
        # One row has kernels of its own, and so have several updates at once.
        updates = [PageUpdate(row, 0, [len(self._kv) - 1])] * 2
        self.forward(SchedulerOutput([TokenSpan(row, decode_position, [0], Sampling(1))], updates))
        self._warm_up_choices()
        if self._has_logits:  # the head runs outside the graphs, and each kernel's first use is a stall
            for rows in (*range(max(self.max_running, ROWS_AT_ONCE), 0, -8), 2, 1):
                self._model.compute_logits(self._new_states(rows).zero_())

    @torch.inference_mode()
    def capture_graphs(
        self, shapes: list[BatchShape], stream: torch.cuda.Stream | None = None, num_sms: int | None = None
    ) -> None:
        """For a stream that has only some `num_sms`. Steps outside the graphs keep their tilings."""
        if self._pipeline and not self._pipeline.is_first:
            self._graph_states = self._new_states(max(shape.num_tokens for shape in shapes)).zero_()
        whole = self._kernels.num_sms
        self._kernels.num_sms = num_sms or whole
        self._graphs = CudaGraphs(shapes, self._run_in_graph, self._page_table, self.max_running, stream)
        self.graph_shapes, self._kernels.num_sms = shapes, whole

    def for_another_executor(self) -> "ModelRunner":
        """It shares the weights, the pool and the rows, and has its own step in flight and graphs."""
        other = copy.copy(self)
        other._graphs = None
        return other

    def _draft(self, plan: SchedulerOutput) -> PendingOutputs:
        rows, findings = [span.row for span in plan.spans if span.sampling is not None], PendingOutputs()
        for each in passes_of(plan):
            self.forward(each)
            findings.tokens.append((rows, download(self.sample(each)[0])))
        return findings

    def _warm_up_choices(self) -> None:
        row, scoring = self.max_running, Scoring(top=2)
        mask = b"\xff" * (-(-self._model.config.vocab_size // 32) * 4)
        plan = SchedulerOutput([TokenSpan(row, 0, [0, 0], Sampling(1))], scored=[Scored(0, 0, [0], scoring)])
        for top_k in (0, 2):
            sampling = Sampling(
                1, 1.0, top_k, samples=ROWS_AT_ONCE, presence_penalty=1, logit_bias=((0, 1),), scoring=scoring
            )
            self.forward(plan)
            self.sample(plan, [SamplingRequest(row, sampling, 2, 0, [0, 0], [], mask)])

    def _await_stages(self, pipeline: Pipeline, host: HostBatch) -> Tensor | None:
        """The states that this stage starts from. Nothing passes between stages inside a graph."""
        if LAST_SAMPLED in host.tokens:
            pipeline.broadcast_tokens(self._last_sampled)
        if pipeline.is_first:
            return None
        count, states = len(host.tokens), self._graph_states
        if states is None or len(states) < count:
            states = self._new_states(count)
        return pipeline.recv_hidden_states(states[:count])

    def _new_states(self, tokens: int) -> Tensor:
        return torch.empty(
            tokens, self._model.config.hidden_size, dtype=self._model.dtype, device=self.device
        )

    def _run_in_graph(self, batch: ForwardBatch) -> Tensor:
        """On a copy, or the rows of padding would grow with every replay."""
        states = self._graph_states
        return self._run(batch, arrived=None if states is None else states[: len(batch.tokens)].clone())

    def _run(
        self,
        batch: ForwardBatch,
        keep: Tensor | None = None,
        after_layer: Callable[[int], None] = lambda _: None,
        arrived: Tensor | None = None,
        before_keep: Callable[[Tensor], None] = lambda _: None,
    ) -> Tensor:
        if self._model.adapters:
            self._model.adapters.select(batch.rows)
        sampled = self._last_sampled.index_select(0, batch.rows)
        tokens = torch.where(batch.tokens == LAST_SAMPLED, sampled, batch.tokens)
        model, dump = self._model, self._model.dump
        hidden = model.embed(tokens) if arrived is None else arrived
        capture = dump.new_capture(model.layers) if dump else None
        hidden = model.forward(hidden, batch, self._layers_kv, keep, after_layer, before_keep, capture)
        if dump and capture:
            dump.save(tokens, batch, capture)
        return hidden

    def _read(self, plan: SchedulerOutput, hidden: Tensor) -> None:
        """Takes the rows of `_other_wanted`. Every rank runs the head, since that is a collective."""
        is_first, embedded = self._model.collectives.rank == 0, len(plan.embedded)
        if embedded and is_first:
            rows = [plan.spans[span].row for span in plan.embedded]
            self._findings.embeddings.append((rows, download(hidden[:embedded].float())))
        scored = [(each, token) for each in plan.scored for token in each.tokens]
        for first in range(0, len(scored), ROWS_AT_ONCE):
            some = scored[first : first + ROWS_AT_ONCE]
            logits = self._model.compute_logits(hidden[embedded + first :][: len(some)])
            if is_first:
                tokens = upload(np.array([token for _, token in some], np.int32), self.device)
                scores = Scores(logits, tokens, [each.scoring for each, _ in some])
                self._findings.prompt_scores.append(([plan.spans[each.span].row for each, _ in some], scores))

    def _update_page_table(self, updates: list[PageUpdate]) -> None:
        table, width = self._page_table.view(-1), self._page_table.shape[1]
        firsts = [each.row * width + each.group * self._group_pages + each.first for each in updates]
        pages = [page for update in updates for page in update.pages]
        if len(updates) == 1:  # a lone prompt, for which an idle GPU waits
            upload(np.array(pages, np.int32), self.device, into=table[firsts[0] : firsts[0] + len(pages)])
            return
        entries = [
            first + n for first, each in zip(firsts, updates, strict=True) for n in range(len(each.pages))
        ]
        where, what = upload(np.array([entries, pages], np.int32), self.device)
        table[where] = what


def _other_wanted(plan: SchedulerOutput, first_tokens: Ints, counts: Ints) -> list[Ints]:
    """The step's tokens whose hidden states are embeddings, and then those that predict a scored token."""
    return [
        (first_tokens + counts - 1)[plan.embedded],
        *(np.arange(len(s.tokens), dtype=np.int32) + first_tokens[s.span] + s.offset for s in plan.scored),
    ]
