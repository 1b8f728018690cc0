"""Chooses the batch shapes that get a CUDA graph, and picks the graph for each step.

Graphs serve the steps in which kernel launches would cost the most. Those are decode steps, and steps with
too few prefill tokens to keep the GPU busy while the host launches the next layer. A graph is captured for
each bucket of token counts, and a step is padded to the smallest bucket that holds it. The attention back
ends say how large their tables must be in each bucket. A step that fits no graph runs eagerly.
"""

from bisect import bisect_left
from collections.abc import Callable, Container

import torch
from torch import Tensor

from ..data_parallel.overlap_rule import OverlapRule, halves_of
from ..kernels.attention.interface import Ints
from ..kernels.interface import Kernels
from ..models.config import ModelConfig
from ..speculation.draft_lengths import MAX_VERIFIED_TOKENS
from .captured_step import CapturedStep, ForwardPass, GraphOutput
from .input_batch import BatchShape, HostBatch

# The buckets' token counts, for decode steps and for steps with prefill.
_DECODE_TOKENS = (1, 2, 4, *range(8, 129, 8), *range(144, 513, 16))
_MIXED_TOKENS = (
    16,
    *range(32, 257, 32),
    *range(320, 1025, 64),
    *range(1152, 2561, 128),
    *range(2816, 4097, 256),
)
# The same for decode steps with draft tokens, and the numbers of requests for a drafter's passes.
_VERIFY_TOKENS = (2, 4, 8, 16, 24, 32, *range(48, 129, 16), *range(160, MAX_VERIFIED_TOKENS + 1, 32))
_DRAFT_PASS_SPANS = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_PADDING_TOKENS = 512  # A step runs in one of the two smallest graphs that hold its tokens.
BASE_GRAPH_TOKENS = 1024  # Every model has graphs up to this size, and `max_graph_tokens` may allow more.
# Up to this size, steps without decode tokens have graphs of their own, which omit decode attention.
_MAX_PREFILL_ONLY_TOKENS = 256
_PREFILL_SPANS = 16  # a graph has room for the prefill chunks of at least this many requests
# A graph of more than `BASE_GRAPH_TOKENS` returns the hidden states of at most this many tokens. It skips the
# last layer's MLP for the others, as an eager step does.
_MAX_OUTPUT_TOKENS = 128
# The host needs about 1 ms to launch a layer's kernels, and Hopper does this much arithmetic in that time.
_LAYER_LAUNCH_FLOPS = 8e11


def graph_shapes(
    kernels: Kernels, max_running: int, max_tokens: int, max_drafts: int = 0
) -> list[BatchShape]:
    """Returns the shapes to capture: decode only, decode with drafts, prefill only, and mixed."""
    plain_len, longest = (1, max_drafts + 1) if max_drafts else (0, 0)
    decode = _up_to(_DECODE_TOKENS, max_running)
    verify = _up_to(_VERIFY_TOKENS, max_running * longest) if max_drafts else ()
    mixed = _up_to(_MIXED_TOKENS, max_tokens)
    prefill = [size for size in mixed if size <= _MAX_PREFILL_ONLY_TOKENS]
    return [
        *(_shape(kernels, size, max_running, 0, plain_len) for size in decode),
        *(_shape(kernels, size, max_running, 0, longest) for size in verify),
        *(_shape(kernels, size, 0, _PREFILL_SPANS, longest) for size in prefill),
        *(_shape(kernels, size, max_running, _PREFILL_SPANS, longest) for size in mixed),
    ]


def draft_pass_shapes(kernels: Kernels, max_spans: int, span_length: int) -> list[BatchShape]:
    """Returns the shapes for the passes of a drafter, in which every span has `span_length` tokens."""
    sizes = [min(size, max_spans) for size in _up_to(_DRAFT_PASS_SPANS, max_spans)]
    return [_shape(kernels, size * span_length, size, 0, span_length) for size in sizes]


def with_overlap(kernels: Kernels, shape: BatchShape, max_running: int, rule: OverlapRule) -> BatchShape:
    """Gives a decode shape the tables of two halves, if `rule` asks for two-batch overlap at its size."""
    num_tokens, max_decode_len = shape.num_tokens, shape.max_decode_len
    if not rule.overlaps_graph(num_tokens, has_drafts=max_decode_len > 1):
        return shape
    half_tables = [
        _shape(kernels, half.stop - half.start, max_running, 0, max_decode_len).tables
        for half in halves_of(num_tokens)
    ]
    return BatchShape(num_tokens, False, shape.tables, max_decode_len, half_tables)


def _up_to(buckets: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Returns the buckets up to the first that holds `size`."""
    return buckets[: bisect_left(buckets, size) + 1]


def _shape(
    kernels: Kernels, num_tokens: int, max_decodes: int, num_prefills: int, max_decode_len: int
) -> BatchShape:
    counts = num_tokens, min(num_tokens, max_decodes), num_prefills, max_decode_len
    tables = {backend: backend.graph_table_shapes(*counts) for backend in kernels.attention.in_use.values()}
    return BatchShape(num_tokens, num_prefills > 0, tables, max_decode_len)


def max_graph_tokens(config: ModelConfig, tp_size: int) -> int:
    """Returns the most tokens for which a step with prefill is worth a graph.

    In a larger step the GPU takes longer over a layer than the host does, so a graph would only add its
    padding. The result is 4,096 for Qwen3-1.7B, 2,048 for Qwen3-8B and 1,024 for Qwen3-32B on one GPU.
    """
    mla = config.arch.mla
    if mla and mla.indexer:  # In a graph, the indexer's scores take room for the longest possible context.
        return BASE_GRAPH_TOKENS
    most = max(BASE_GRAPH_TOKENS, _LAYER_LAUNCH_FLOPS * tp_size / layer_flops(config))
    return max(size for size in _MIXED_TOKENS if size <= most)


def layer_flops(config: ModelConfig) -> int:
    """Returns the arithmetic of one layer's GEMMs for one token."""
    moe, mla = config.arch.moe, config.arch.mla
    attention_width, mlp_width = (config.heads + config.kv_heads) * config.head_size, config.mlp_size
    if mla:
        attention_width = config.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
    if moe:
        mlp_width = moe.routing.top_k * moe.intermediate_size + moe.shared_intermediate_size
    return 2 * config.hidden_size * (2 * attention_width + 3 * mlp_width)


class CudaGraphs:
    """The graphs of one runner.

    They share their input buffers and one memory pool, so an output is valid only until the next replay.
    """

    def __init__(
        self, shapes: list[BatchShape], page_table: Tensor, scratch_row: int, has_logits: bool
    ) -> None:
        """Without `has_logits` the runner is an earlier pipeline stage, whose graphs return every token."""
        buffer = page_table.new_zeros(max(shape.buffer_size for shape in shapes))
        indices = page_table.new_zeros(_MAX_OUTPUT_TOKENS) if has_logits else None
        self._steps = [
            CapturedStep(
                shape,
                buffer[: shape.buffer_size],
                indices if shape.num_tokens > BASE_GRAPH_TOKENS else None,
                page_table,
                scratch_row,
            )
            for shape in sorted(shapes, key=lambda shape: shape.sizes)
        ]
        self._steps_by_kind: dict[tuple[bool, int], list[CapturedStep]] = {}
        for step in self._steps:
            self._steps_by_kind.setdefault((step.shape.has_prefill, step.shape.max_decode_len), []).append(
                step
            )

    def run_uncaptured(self, forward: ForwardPass) -> None:
        """Runs `forward` eagerly for each shape, so that the kernels and cuBLAS are ready for `capture`."""
        for step in reversed(self._steps):
            step.run_uncaptured(forward)

    def capture(self, forward: ForwardPass, slice_ends: Container[int]) -> None:
        """Captures `forward` for each shape. A step with prefill is cut after the layers in `slice_ends`."""
        memory = torch.cuda.graph_pool_handle()
        for step in reversed(self._steps):  # The largest comes first, so that the others reuse its memory.
            step.capture(forward, memory, slice_ends if step.shape.has_prefill else ())

    def replay(self, host: HostBatch, wanted: Ints, after_layer: Callable[[int], None]) -> GraphOutput | None:
        """Runs the batch in a graph, or returns None if no graph fits it.

        `wanted` holds the indices of the tokens whose hidden states the caller needs. `after_layer` is called
        after each layer slice but the last.
        """
        steps = self._steps_by_kind.get((host.has_prefill, host.sequences.max_decode_len), [])
        index = bisect_left(
            steps, host.agreed_tokens or len(host.tokens), key=lambda step: step.shape.num_tokens
        )
        for step in steps[index : index + 2]:  # a bucket may have two graphs
            if step.fits(host, len(wanted)):
                return step.replay(host, wanted, after_layer)
            assert not host.agreed_tokens, "the other attention ranks replay this graph"
        return None
