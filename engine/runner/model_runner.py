"""Runs a `SchedulerOutput` on one rank's device: builds the input tensors, runs the model, and samples.

An executor (see `executor.py`) calls `forward` and then `sample` for each step. On a GPU both only launch
work. The runner keeps two tensors with a row for each running request: the page table, and the `RowState`
with the last sampled token. The second lets a step be launched before the host knows the previous step's
tokens.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...common.kv_layout import KvLayout
from ...common.protocol.engine import Sampling, Scoring
from ..data_parallel.dispatch import PassSizes
from ..data_parallel.overlap_rule import OverlapRule
from ..distributed.pipeline import Pipeline
from ..kernels.attention.interface import ForwardBatch, Ints
from ..kernels.interface import Kernels
from ..kv_cache.tensors import layers_of
from ..layers.moe import FusedMoe
from ..models.causal_lm import CausalLM
from ..sampling.logprobs import MAX_CHUNK_ROWS, AsyncLogprobs
from ..sampling.sampler import Sampler, SamplingMetadata
from ..scheduler.output import (
    LAST_SAMPLED,
    PageUpdate,
    ProcessorInput,
    PromptLogprobsSpan,
    SchedulerOutput,
    StepSize,
    TokenSpan,
)
from ..speculation.draft_lengths import MAX_VERIFIED_TOKENS
from ..speculation.runner import SpeculationRunner
from ..vision.step_inputs import ImageInputs, StepImages
from .async_output import AsyncRunnerOutput
from .cuda_graphs import CudaGraphs
from .input_batch import BatchShape, HostBatch, download, upload
from .page_copies import copy_pages, warm_up_page_copies
from .resampling import KeptHiddenStates
from .row_state import RowState


class ModelRunner:
    """Runs the forward pass and the sampling of each step on one rank, like vLLM's `GPUModelRunner`.

    The KV pool's last page and row `max_running` are scratch space, which padding and warm-up write to.
    """

    def __init__(
        self,
        model: CausalLM,
        kernels: Kernels,
        kv: Tensor,
        layout: KvLayout,
        max_running: int,
        row_pages: int,
        pipeline: Pipeline | None = None,
        max_drafts: int = 0,
    ) -> None:
        self.device = kv.device
        self.max_running, self.vocab_size = max_running, model.config.vocab_size
        self.logits = torch.empty(0)  # of the latest forward pass, one row for each token that samples
        self.speculation: SpeculationRunner | None = None  # the loader sets it if `max_drafts` is positive
        self.images: ImageInputs | None = None  # the loader sets it for a model that takes images
        self.overlap_rule: OverlapRule | None = None  # the loader sets it for two-batch overlap
        self.graph_shapes: list[BatchShape] = []
        self.dispatcher = model.ctx.dispatcher  # set with DP attention
        self._model = model
        self._expert_load = self.dispatcher.load if self.dispatcher else None
        self._kernels = kernels
        self._kv = kv
        self._pipeline = pipeline
        self._has_logits = pipeline is None or pipeline.is_last
        self._is_sampler = self._has_logits and model.collectives.rank == 0
        # For each layer slice but the last, the local layer after which its KV is written. A slice of an
        # earlier pipeline stage is reported after layer 0, when that stage is known to have ended.
        config, first = model.config, model.config.layers_of(layout.held_layers).start
        self._slice_ends = [
            max(0, config.layers_of(layer_slice)[-1] - first)
            for layer_slice in layout.model_layer_slices[:-1]
        ]
        views = [layers_of(kv, layout, group) for group in range(len(config.pattern))]
        self._layers_kv = [
            views[config.group_at(layer)][config.repeat_at(layer) - layout.held_layers.start]
            for layer in config.layers_of(layout.held_layers)
        ]
        row_pages = max(row_pages, *(shape.state_pages for shape in layout.shapes))
        self._group_pages = -(-row_pages // 4) * 4  # Triton recompiles for an unaligned pointer
        table_shape = max_running + 1, len(config.pattern) * self._group_pages
        self._page_table = torch.full(table_shape, len(kv) - 1, dtype=torch.int32, device=kv.device)
        self.row_state = RowState(max_running + 1, max_drafts, kernels, kv.device)
        self._kept_hidden = KeptHiddenStates(self._empty_hidden(max_running + 1))
        self._graphs: CudaGraphs | None = None
        self._partition_sms: int | None = None  # set if the runner has only a part of the GPU
        self._graph_hidden: Tensor | None = None  # the graphs' input from the previous pipeline stage
        self._sampler = Sampler(kernels, self.row_state.last_sampled, model.config.vocab_size)
        # These two pass from `forward` to `sample`.
        self._output = AsyncRunnerOutput()
        self._sampling_metadata: SamplingMetadata | None = None

    @torch.inference_mode()
    def forward(
        self,
        step: SchedulerOutput,
        on_layer_slices: Callable[[int], None] = lambda slices: None,
        on_layer: Callable[[], None] = lambda: None,
        on_drafts: Callable[[Tensor], None] = lambda drafts: None,
    ) -> None:
        """Runs the forward pass, in a CUDA graph if one fits the batch, and leaves the result in `logits`.

        If `step.reports_layer_progress` is set, `on_layer_slices` is called with the number of launched layer
        slices after each slice but the last. `on_layer` is called once in every layer of a step that runs
        eagerly. `SpeculationRunner.begin_step` describes `on_drafts`.
        """

        def after_layer(index: int) -> None:
            on_layer()
            if step.reports_layer_progress:
                for slices, end in enumerate(self._slice_ends, 1):
                    if end == index:
                        on_layer_slices(slices)

        def check_for_nan(states: Tensor) -> None:
            if self._is_sampler:
                self._download_hidden_sums(step, states.sum(-1, dtype=torch.float32))

        self._output = AsyncRunnerOutput()
        if self.images and step.images:
            self._output.image_errors = self.images.start_step(step.images)
        if not step.spans:
            if not any(size.num_tokens for size in step.rank_sizes):
                return
            step = self._idle_step(step.rank_sizes)
        if self._expert_load:
            self._expert_load.begin_step()
        # A copy between two kernels idles the GPU briefly, so a decode step uploads the sampling parameters
        # first. A step with a prefill uploads them last, since an idle GPU may be waiting for its launch.
        prepares_first = len(step.spans[-1].tokens) == 1
        prepares = self._is_sampler and not self.speculation  # whose positions are known only in `sample`
        if prepares and prepares_first:
            self._sampling_metadata = self._sampler.prepare(step)
        if step.page_updates:
            self.update_page_table(step.page_updates)
        if step.page_copies:
            copy_pages(self._kv, step.page_copies)
        if self._model.adapters:
            self._model.adapters.update_rows(step)
        computed = self._kept_hidden.mask_resampled(step) if step.resampled_spans else step
        host = HostBatch.of(computed, self._kernels)
        images = self.images.prepare(step.images, host) if self.images else None
        if self.speculation:
            self.speculation.begin_step(step, host, on_drafts)
        received = self._receive_from_stages(self._pipeline, host) if self._pipeline else None
        first_tokens, _, _, counts = host.sequences
        # Only the hidden states of tokens that sample, embed or score go on to the LM head.
        wanted = (first_tokens + counts - 1)[[span.sampling is not None for span in step.spans]]
        if host.sequences.max_decode_len > 1:  # Each token that precedes a draft token samples too.
            wanted = np.union1d(wanted, np.flatnonzero(host.tokens < LAST_SAMPLED).astype(np.int32) - 1)
        num_sampled, has_prompt_outputs = len(wanted), bool(step.prompt_logprobs or step.embedded)
        if has_prompt_outputs:
            wanted = np.concatenate((wanted, *_prompt_output_indices(step, first_tokens, counts)))
        drops_tokens = num_sampled != len(host.tokens) and self._has_logits
        graphs = None if images and not host.has_prefill else self._graphs  # a decode graph takes no images
        if step.rank_sizes and self.dispatcher:
            self.dispatcher.begin_pass(sizes := PassSizes.of(step.rank_sizes))
            graphs = None if sizes.has_prefill else graphs
        replayed = graphs.replay(host, wanted, after_layer) if graphs else None
        if replayed is None:
            logits_indices = upload(wanted, self.device) if drops_tokens else None
            if self.overlap_rule and self.overlap_rule.overlaps_step(step.rank_sizes):
                host = host.with_halves(len(host.tokens))
            batch = host.to_device(self._page_table)
            hidden = self._run(batch, logits_indices, after_layer, received, check_for_nan, images)
        else:
            hidden, hidden_sums = replayed
            if hidden_sums is not None:
                self._download_hidden_sums(step, hidden_sums)
            elif drops_tokens:
                check_for_nan(hidden)
                hidden = hidden.index_select(0, upload(wanted, self.device))
        if prepares and not prepares_first:
            self._sampling_metadata = self._sampler.prepare(step)
        if self._expert_load:
            self._output.expert_load = self._expert_load.download()
        if step.checkpoint_copies:  # They precede the step's last collective, which shows that it has ended.
            copy_pages(self._kv, step.checkpoint_copies)
        if self._pipeline and not self._has_logits:
            self._pipeline.send_hidden_states(hidden)
            return
        if has_prompt_outputs:
            self._compute_prompt_outputs(step, hidden[num_sampled:])
            hidden = hidden[:num_sampled]
        if step.kept_spans or step.resampled_spans:
            hidden = self._kept_hidden.exchange(step, hidden)
        self.logits = self._compute_logits(hidden) if num_sampled else hidden

    @torch.inference_mode()
    def sample(
        self, step: SchedulerOutput, inputs: Sequence[ProcessorInput] = ()
    ) -> tuple[Tensor, AsyncRunnerOutput]:
        """Samples from the logits of `forward(step)`. Returns the device's tokens, and all other results.

        Only rank 0, which is in the last pipeline stage, samples. The other ranks of that stage get the
        tokens through an all-reduce to which they add zeros. When it ends, the step has ended on them all.
        """
        tokens, output = self.row_state.last_sampled[:0], self._output
        if not (self._has_logits and step.spans):
            return tokens, output
        if self._is_sampler and self.speculation:
            tokens = self.speculation.sample(step, self._sampler, self.logits, inputs, output)
        elif self._is_sampler and (metadata := self._sampling_metadata) is not None:
            tokens, output.logprobs = self._sampler.sample(self.logits, metadata, inputs)
            output.extra_sample_rows = metadata.extra_sample_rows
        self.row_state.share(self._model.collectives)
        return tokens, output

    def logits_of_batch(self, batch: ForwardBatch, wanted: slice) -> Tensor:
        """Runs a batch that is on the device already, as a draft model's pass is. It can run in a graph."""
        return self._compute_logits(self._run(batch)[wanted].contiguous())

    def warm_up(self, prompt_lengths: list[int], decode_position: int) -> None:
        """Runs dummy steps, so that the first requests do not wait for kernels to compile or for memory.

        Each of `prompt_lengths` gets a step, which also has one decode token at `decode_position`.
        """
        row = self.max_running
        for index, length in enumerate(prompt_lengths):
            sampling = Sampling(1, temperature=1.0, top_k=2) if index % 2 else Sampling(1)
            decode = TokenSpan(row, decode_position, [0], sampling)
            self._warm_up_step(SchedulerOutput([decode, TokenSpan(row, 0, [0] * length, sampling)]))
        # A batch of one token uses its own kernels, and so does a step with several page updates.
        updates = [PageUpdate(row, 0, [len(self._kv) - 1])] * 2
        self._warm_up_step(SchedulerOutput([TokenSpan(row, decode_position, [0], Sampling(1))], updates))
        if self.speculation:
            self.warm_up_drafts(1)
        self._warm_up_sampler()
        if self._model.config.arch.state:
            warm_up_page_copies(self._kv)
        self.warm_up_lm_head()

    def warm_up_drafts(self, num_requests: int) -> None:
        """Runs a dummy step in which this many requests have a draft."""
        assert self.speculation
        self._warm_up_step(self.speculation.warm_up_round(num_requests))

    @torch.inference_mode()
    def warm_up_lm_head(self) -> None:
        """Runs the LM head for every number of rows. It runs outside the graphs, and its first use stalls."""
        if self._has_logits:
            num_verified = min(self.max_running * (self.row_state.max_drafts + 1), MAX_VERIFIED_TOKENS)
            for rows in (*range(max(self.max_running, num_verified, MAX_CHUNK_ROWS), 0, -8), 2, 1):
                self._compute_logits(self._empty_hidden(rows).zero_())

    @torch.inference_mode()
    def warm_up_experts(self, token_counts: list[int]) -> None:
        """Runs the routed experts alone. With DP attention they see the sum of all ranks' tokens."""
        head = self._model.draft_head
        with self._model.only_representative_layers():
            layers = [*self._model.walk(), *(head.walk() if head else ())]
        for layer in layers:
            if isinstance(layer, FusedMoe):
                for count in token_counts:
                    x = self._empty_hidden(count).zero_()
                    layer.method.kernel.forward(x, None, x if layer.router_norm else None)
                    if self.dispatcher:
                        self.dispatcher.warm_up(layer.method.kernel, x)

    @torch.inference_mode()
    def capture_graphs(self, shapes: list[BatchShape], stream: torch.cuda.Stream | None = None) -> None:
        """Captures a CUDA graph for each shape, on `stream` or else on the current one.

        A graph keeps the SMs and the cuBLAS workspace of that stream.
        """
        self._graphs, self.graph_shapes = self._new_graphs(shapes), shapes
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), self.tiled_for_partition():
            with self._model.only_representative_layers():
                self._graphs.run_uncaptured(self._run_in_graph)
            self._graphs.capture(self._run_in_graph, self._slice_ends)
            if self.speculation and not all(shape.has_prefill for shape in shapes):
                self.speculation.capture_graphs()
        torch.cuda.synchronize()

    @torch.inference_mode()
    def run_graph_shapes(self, shapes: list[BatchShape]) -> None:
        """Launches the kernels that `capture_graphs` would capture, so that they are compiled."""
        with self.tiled_for_partition(), self._model.only_representative_layers():
            self._new_graphs(shapes).run_uncaptured(self._run_in_graph)
            if self.speculation and not all(shape.has_prefill for shape in shapes):
                self.speculation.run_uncaptured()

    def only_representative_layers(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a step runs only one layer of each kind, and so has no useful result."""
        return self._model.only_representative_layers()

    @property
    def kernels(self) -> Kernels:
        return self._kernels

    @property
    def page_table(self) -> Tensor:
        return self._page_table

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    @property
    def can_be_captured(self) -> bool:
        """Whether the model's forward pass can run in a CUDA graph. This is known after `warm_up`."""
        return self._model.can_be_captured

    def for_another_executor(self, num_sms: int | None = None) -> "ModelRunner":
        """Returns a runner that shares the weights, KV pool and rows, but has its own step and graphs.

        If it will run on a partition of `num_sms` SMs, its graphs and its LM head are tiled for that many.
        Its eager steps keep the whole GPU's tilings, which the warm-up has compiled for every size.
        """
        other = copy.copy(self)
        other._graphs, other._partition_sms = None, num_sms
        other.speculation = self.speculation and self.speculation.for_another_executor(num_sms)
        return other

    def _new_graphs(self, shapes: list[BatchShape]) -> CudaGraphs:
        """Allocates the graphs' input tensors, the previous stage's hidden states among them."""
        if self._pipeline and not self._pipeline.is_first:
            self._graph_hidden = self._empty_hidden(max(shape.num_tokens for shape in shapes)).zero_()
        return CudaGraphs(shapes, self._page_table, self.max_running, self._has_logits)

    @contextlib.contextmanager
    def tiled_for_partition(self) -> Iterator[None]:
        """Tiles the kernels that are launched inside the `with` statement for this runner's SM partition."""
        whole = self._kernels.num_sms
        self._kernels.num_sms = self._partition_sms or whole
        yield
        self._kernels.num_sms = whole

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        with self.tiled_for_partition():
            return self._model.compute_logits(hidden)

    def _idle_step(self, rank_sizes: list[StepSize]) -> SchedulerOutput:
        """Returns a step of one padding token, in which this rank's experts serve the other ranks' tokens."""
        step = SchedulerOutput([TokenSpan(self.max_running, 0, [0], None)], rank_sizes=rank_sizes)
        return self.speculation.for_warm_up(step) if self.speculation else step

    def _warm_up_step(self, step: SchedulerOutput) -> None:
        if self.speculation and not step.speculation:
            step = self.speculation.for_warm_up(step)
        self.forward(step)
        self.sample(step)

    @torch.inference_mode()
    def _warm_up_sampler(self) -> None:
        """Warms up prompt logprobs and the logits processors."""
        spans = [TokenSpan(self.max_running, 0, [0, 0], Sampling(1))]
        scored = PromptLogprobsSpan(0, 0, [0], Scoring(top=2))
        self._warm_up_step(SchedulerOutput(spans, prompt_logprobs=[scored]))
        if self._is_sampler:
            self._sampler.warm_up(self.logits, self.max_running)

    def _receive_from_stages(self, pipeline: Pipeline, host: HostBatch) -> Tensor | None:
        """Shares the `RowState` among the stages, and returns the previous stage's hidden states.

        Both happen before the forward pass, because a CUDA graph contains no transfer between stages.
        """
        if LAST_SAMPLED in host.tokens or host.sequences.num_speculative:
            pipeline.broadcast_from_last_stage(self.row_state.shared)
        if pipeline.is_first:
            return None
        count, states = len(host.tokens), self._graph_hidden
        if states is None or len(states) < count:
            states = self._empty_hidden(count)
        return pipeline.recv_hidden_states(states[:count])

    def _download_hidden_sums(self, step: SchedulerOutput, sums: Tensor) -> None:
        """Records a sum of each token's hidden state, in which the host will see any NaN.

        Most prompt tokens have no logits that would show a NaN, yet their KV is about to be cached.
        """
        if self._is_sampler:
            self._output.hidden_sums = step.spans, download(sums)

    def _empty_hidden(self, tokens: int) -> Tensor:
        return self._kv.new_empty(tokens, self._model.config.hidden_size, dtype=self._model.dtype)

    def _run_in_graph(
        self,
        batch: ForwardBatch,
        logits_indices: Tensor | None,
        after_layer: Callable[[int], None],
        check_for_nan: Callable[[Tensor], None],
    ) -> Tensor:
        """Runs the forward pass that a CUDA graph captures.

        The input is cloned, or the padding rows' residuals would accumulate with every replay.
        """
        states = self._graph_hidden
        received = None if states is None else states[: len(batch.tokens)].clone()
        images = self.images.graph_inputs if self.images and batch.is_prefill_graph else None
        return self._run(batch, logits_indices, after_layer, received, check_for_nan, images)

    def _run(
        self,
        batch: ForwardBatch,
        logits_indices: Tensor | None = None,
        after_layer: Callable[[int], None] = lambda _: None,
        received: Tensor | None = None,
        check_for_nan: Callable[[Tensor], None] = lambda _: None,
        images: StepImages | None = None,
    ) -> Tensor:
        tokens = self.row_state.resolve(batch, batch.rows)
        if self.images:
            self.images.apply(batch, images)
        if self._model.adapters:
            self._model.adapters.select(batch.rows)
        model, dump, speculation = self._model, self._model.dump, self.speculation
        states = speculation.new_target_states(len(tokens)) if speculation else None
        hidden = model.embed(tokens) if received is None else received
        capture = dump.new_capture(model.ctx.sharding.layers) if dump else None
        counter = self.dispatcher if self._expert_load else None
        if counter:
            counter.is_counted = batch.rows != self.max_running  # Padding belongs to the scratch row.
        hidden = model.forward(
            hidden, batch, self._layers_kv, logits_indices, after_layer, check_for_nan, capture, states
        )
        if counter:
            counter.is_counted = None
        if speculation:
            speculation.after_forward(tokens, batch, states)
        if dump and capture:
            dump.save(tokens, batch, capture)
        return hidden

    def _compute_prompt_outputs(self, step: SchedulerOutput, hidden: Tensor) -> None:
        """Computes embeddings and prompt logprobs from the hidden states at `_prompt_output_indices`.

        Every rank of the stage runs the LM head, because it ends in a collective.
        """
        if step.embedded and self._is_sampler:
            rows = [step.spans[span].row for span in step.embedded]
            self._output.embeddings = rows, download(hidden[: len(rows)].float())
        scored = [(each, token) for each in step.prompt_logprobs for token in each.tokens]
        for first in range(0, len(scored), MAX_CHUNK_ROWS):
            chunk = scored[first : first + MAX_CHUNK_ROWS]
            logits = self._compute_logits(hidden[len(step.embedded) + first :][: len(chunk)])
            if self._is_sampler:
                tokens = upload(np.array([token for _, token in chunk], np.int32), self.device)
                rows = [step.spans[each.span].row for each, _ in chunk]
                scorings = [each.scoring for each, _ in chunk]
                logprobs = AsyncLogprobs(self._kernels, logits, tokens, rows, scorings, with_ranks=True)
                self._output.prompt_logprobs.append(logprobs)

    def update_page_table(self, updates: list[PageUpdate]) -> None:
        table, width = self._page_table.view(-1), self._page_table.shape[1]
        firsts = [each.row * width + each.group * self._group_pages + each.first for each in updates]
        pages = [page for update in updates for page in update.pages]
        if len(updates) == 1:  # This is usually a lone prompt on an idle GPU, so one copy lowers TTFT.
            upload(np.array(pages, np.int32), self.device, into=table[firsts[0] : firsts[0] + len(pages)])
            return
        entries = [
            first + n for first, each in zip(firsts, updates, strict=True) for n in range(len(each.pages))
        ]
        indices, values = upload(np.array([entries, pages], np.int32), self.device)
        table[indices] = values


def _prompt_output_indices(step: SchedulerOutput, first_tokens: Ints, counts: Ints) -> list[Ints]:
    """Returns the batch's tokens whose hidden states are embeddings, then those that give prompt logprobs."""
    return [
        (first_tokens + counts - 1)[step.embedded],
        *(
            np.arange(len(s.tokens), dtype=np.int32) + first_tokens[s.span] + s.offset
            for s in step.prompt_logprobs
        ),
    ]
