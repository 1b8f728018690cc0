"""One attention layer with the inputs of a few whole requests, of which a test may compute any spans."""

import math
from typing import NamedTuple

import numpy as np
import torch

from support.gpu.kernel_cases import DEVICE, random, row_errors
from twostroke.engine.kernels.attention.interface import ForwardBatch, Rope, Sequences
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.kernels.invariant.gpu import InvariantTritonKernels
from twostroke.engine.kernels.mla.interface import IndexerRope, MlaRope, MlaWeights
from twostroke.engine.kernels.reference.attention import ReferenceMhaBackend
from twostroke.engine.kernels.reference.backend import TorchKernels


class Step(NamedTuple):
    """The spans of a step, each as its request, its start and its length, and how the step runs."""

    spans: list[tuple[int, int, int]]
    num_speculative: int = 0
    slack: int = 0  # how far the host's bound of a speculative span's start lies above the truth
    padding: int | None = None  # the padding tokens of a CUDA graph, or None for an eager step
    num_sms: int | None = None


class Requests:
    """The part that MHA and MLA share. `inputs` has a row for each token of each request."""

    window = None

    def __init__(self, lengths, width, page_bytes, page_size, dtype):
        torch.manual_seed(0)
        self.lengths, self.page_bytes, self.page_size, self.dtype = lengths, page_bytes, page_size, dtype
        self.inputs = random(len(lengths), max(lengths), width, dtype=dtype)
        self.last_visible = torch.arange(max(lengths), dtype=torch.int32, device=DEVICE)
        self.kernels = InvariantTritonKernels(DEVICE, dtype)

    def check(self, steps, tolerance):
        """Checks whole prompts against the reference, and then that every step gives the same bits."""
        whole = Step([(row, 0, length) for row, length in enumerate(self.lengths)])
        outputs, pages = self.run(whole, self.kernels)
        expected, _ = self.run(whole, TorchKernels())
        assert row_errors(torch.cat(outputs), torch.cat(expected).float()).max() < tolerance
        for step in steps:
            for (row, start, count), out, own in zip(step.spans, *self.run(step, self.kernels), strict=True):
                assert torch.equal(out, outputs[row][start : start + count]), f"{row, start, count} of {step}"
                full = slice(self._first_page(start), (start + count) // self.page_size)
                assert torch.equal(own[full], pages[row][full]), f"the KV of {row, start, count} of {step}"

    def run(self, step, kernels):
        """Returns each span's attention and its request's pages. They are shuffled, and NaN where unused."""
        row_pages = -(-(max(self.lengths) + step.slack) // self.page_size)
        table = torch.randperm((len(self.lengths) + 1) * row_pages).view(-1, row_pages).int().to(DEVICE)
        pool = torch.full((table.numel(), self.page_bytes), 255, dtype=torch.uint8, device=DEVICE)
        backend = self.backend(kernels)
        if contexts := [(row, 0, start) for row, start, _ in step.spans if start]:
            self.attend(backend, *self._batch(backend, Step(contexts), table), pool)
        for row, start, _ in step.spans:
            pool[table[row, : self._first_page(start)]] = 255
        if step.num_sms:
            kernels = InvariantTritonKernels(DEVICE, self.dtype)
            kernels.num_sms = step.num_sms
            backend = self.backend(kernels)
        out = self.attend(backend, *self._batch(backend, step, table), pool)
        counts = [count for _, _, count in step.spans]
        return out[: sum(counts)].split(counts), [pool[table[row]] for row, _, _ in step.spans]

    def _first_page(self, start):
        return max(0, start + 1 - self.window) // self.page_size if self.window else 0

    def _batch(self, backend, step, table):
        rows, starts, counts = np.array(step.spans, np.int32).T
        bounds = starts + step.slack * (np.arange(len(rows)) < step.num_speculative).astype(np.int32)
        longest = int(counts[: step.num_speculative].max(initial=0))
        firsts = counts.cumsum(dtype=np.int32) - counts
        sequences = Sequences(firsts, rows, bounds, counts, step.num_speculative, longest)
        tables, padding = backend.build_metadata(sequences), step.padding or 0
        if step.padding is not None:
            decodes = int(sequences.is_decode.sum())
            shapes = backend.graph_table_shapes(counts.sum() + padding, decodes, len(rows) - decodes, longest)
            tables = [
                np.pad(own.ravel(), (0, math.prod(shape) - own.size)).reshape(shape)
                for own, shape in zip(tables, shapes, strict=True)
            ]
            sequences = Sequences.empty(longest)
        places = [(row, start + offset) for row, start, count in step.spans for offset in range(count)]
        places += [(len(table) - 1, 0)] * padding
        rows, positions = (
            torch.tensor(own, dtype=torch.int32, device=DEVICE) for own in zip(*places, strict=True)
        )
        metadata = {backend: [torch.tensor(own, device=DEVICE).contiguous() for own in tables]}
        batch = ForwardBatch(rows, positions, rows, metadata, table, sequences, self.last_visible[positions])
        inputs = self.inputs[rows % len(self.lengths), positions]
        inputs[len(inputs) - padding :] = torch.nan
        return inputs, batch


class MhaRequests(Requests):
    """An MHA or GQA layer with QK norms. `image` is the first and last position of one in every request."""

    def __init__(self, spec, lengths, dtype, page_size=16, window=None, has_sinks=False, image=None):
        self.spec, self.window, self.stored = spec, window, FP8 if spec.has_fp8_cache else dtype
        size, kv_heads = spec.head_size, spec.num_kv_heads
        width = (spec.num_heads * (1 + spec.is_gated) + 2 * kv_heads) * size
        super().__init__(
            lengths, width, kv_heads * 2 * page_size * size * self.stored.itemsize, page_size, dtype
        )
        self.rope = Rope(random(max(lengths), size).sin(), *(1 + random(2, size, dtype=dtype) / 8), 1e-6)
        self.scales = 0.5 + torch.rand(2, kv_heads, device=DEVICE) if spec.has_fp8_cache else None
        self.sinks = 3 + 3 * random(spec.num_heads) if has_sinks else None
        if image:
            self.last_visible[image[0] : image[1]] = image[1]

    def backend(self, kernels):
        return kernels.attention.for_mha(self.spec)

    def attend(self, backend, inputs, batch, pool):
        size = self.spec.head_size
        kv = pool.view(self.stored).view(len(pool), -1, 2, self.page_size, size)
        qkv = inputs.view(len(inputs), -1, size)
        if self.scales is not None and isinstance(backend, ReferenceMhaBackend):
            # A rounding error can tip a key to the next FP8 number, so the reference reads our cache.
            self.backend(self.kernels).rope_and_store(qkv, kv, batch, self.rope, self.scales)
            return backend.attend(qkv.float(), kv, batch, self.scales, self.window, self.sinks)
        return backend.store_and_attend(qkv, kv, batch, self.rope, self.scales, self.window, self.sinks)


class MlaRequests(Requests):
    """A dense or a sparse MLA layer."""

    def __init__(self, shape, lengths, dtype, page_size=16, is_fp8=False):
        self.shape, self.stored = shape, FP8 if is_fp8 else dtype
        heads, rank = shape.num_heads, shape.kv_lora_rank
        index_heads, index_size, _ = shape.indexer or (0, 0, 0)
        self.widths = [heads * (shape.nope_size + shape.rope_size), rank + shape.rope_size]
        self.widths += [index_heads * index_size, index_size, index_heads]
        self.sizes = [shape.entry_size(dtype.itemsize // self.stored.itemsize), index_size]
        super().__init__(
            lengths, sum(self.widths), page_size * sum(self.sizes) * self.stored.itemsize, page_size, dtype
        )
        cos_sin = random(max(lengths), shape.rope_size).sin()
        self.rope = MlaRope(cos_sin, 1 + random(rank, dtype=dtype) / 8, 1e-6, True)
        self.index_rope = IndexerRope(cos_sin, random(index_size), random(index_size), 1e-6, True)
        kv_up = random(heads * (shape.nope_size + shape.value_size), rank) / rank**0.5
        self.weights = MlaWeights(kv_up.to(dtype), 0.07 if is_fp8 else 1.0)

    def backend(self, kernels):
        return (kernels.sparse_mla if self.shape.indexer else kernels.mla)(self.shape)

    def attend(self, backend, inputs, batch, pool):
        parts = pool.view(self.stored).split([self.page_size * size for size in self.sizes], 1)
        entries, keys = (
            part.unflatten(1, (self.page_size, size)) for part, size in zip(parts, self.sizes, strict=True)
        )
        queries, latent, index_queries, key, weights = inputs.split(self.widths, 1)
        if self.shape.indexer:
            index_queries = index_queries.unflatten(1, self.shape.indexer[:2])
            backend.select_tokens(index_queries, key, weights, keys, batch, self.index_rope)
        return backend.attend(queries, latent, entries, batch, self.rope, self.weights)
