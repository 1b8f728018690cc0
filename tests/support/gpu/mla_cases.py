"""One step of one MLA layer with random inputs, for the tests of the dense and the sparse back ends."""

import torch

from support.gpu.kernel_cases import DEVICE, TOLERANCE, host_batch, padded_batch, random
from twostroke.engine.kernels.attention.interface import Sequences
from twostroke.engine.kernels.interface import FP8
from twostroke.engine.kernels.mla.interface import IndexerRope, MlaRope, MlaWeights
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.input_batch import BatchShape

KV_SCALE = 0.07
PADDING_TOKENS = 3


class MlaStep:
    """The inputs of a step. Its contexts lie on shuffled pages, and the rest of the pool is NaN.

    `spans` are (start, count) pairs. With `exact`, the indexer's inputs are small integers. Its scores then
    have no rounding error in any dtype, and many of them tie.
    """

    def __init__(self, shape, spans, dtype, page_size=16, fp8=False, interleaved=True, exact=False):
        torch.manual_seed(0)
        self.shape, self.spans, self.dtype, self.page_size = shape, spans, dtype, page_size
        rank, heads, length = shape.kv_lora_rank, shape.num_heads, max(map(sum, spans))
        index_heads, index_size, _ = shape.indexer or (0, 0, 0)
        self.sizes = [shape.entry_size(dtype.itemsize if fp8 else 1), index_size]
        self.table = torch.randperm((len(spans) + 1) * -(-length // page_size)).view(len(spans) + 1, -1)
        self.table, stored = self.table.int().to(DEVICE), FP8 if fp8 else dtype
        page_bytes = page_size * sum(self.sizes) * stored.itemsize
        self.pool = torch.full((self.table.numel(), 2, page_bytes), 255, dtype=torch.uint8, device=DEVICE)
        self.pool = self.pool.view(stored)

        def values(*size):
            return (random(*size).round() if exact else random(*size)).to(dtype)

        entries, keys = (cache.view(torch.uint8) for cache in self.caches(self.pool))
        for row, (start, _) in enumerate(spans):
            at = torch.arange(start, device=DEVICE)
            places = self.table[row, at // page_size], at % page_size
            parts = (
                (random(start, rank) / (KV_SCALE if fp8 else 1)).to(stored),
                random(start, shape.rope_size).to(dtype),
            )
            if start:
                entries[places] = torch.cat([part.view(torch.uint8) for part in parts], 1)
            if start and shape.indexer:
                keys[places] = values(start, index_size).to(stored).view(torch.uint8)
        self.num_tokens = sum(count for _, count in spans)
        self.widths = [heads * (shape.nope_size + shape.rope_size), rank + shape.rope_size]
        self.projected = random(self.num_tokens, sum(self.widths), dtype=dtype)
        self.rope = MlaRope(
            random(length, shape.rope_size).sin(), 1 + random(rank, dtype=dtype) / 8, 1e-6, interleaved
        )
        kv_up = random(heads * (shape.nope_size + shape.value_size), rank) / rank**0.5
        self.weights = MlaWeights(kv_up.to(dtype), KV_SCALE if fp8 else 1.0)
        self.index_widths = [index_heads * index_size, index_size, index_heads]
        self.index_inputs = values(self.num_tokens, sum(self.index_widths))
        norm = random(index_size) * (not exact), values(index_size).float()
        self.index_rope = IndexerRope(values(length, shape.rope_size).float(), *norm, 1e-6, interleaved)

    def caches(self, pool):
        """Returns the second layer's entries and indexer keys, each [pages, page size, items]."""
        parts = pool[:, 1].split([self.page_size * size for size in self.sizes], 1)
        return [
            part.unflatten(1, (self.page_size, size)) for part, size in zip(parts, self.sizes, strict=True)
        ]

    def batch(self, kernels, as_graph):
        """Returns the back end and its batch. `as_graph` pads the batch as a CUDA graph's would be."""
        backend = (kernels.sparse_mla if self.shape.indexer else kernels.mla)(self.shape)
        host = host_batch(kernels, self.spans)
        if not as_graph:
            return backend, host.to_device(self.table)
        size = self.num_tokens + PADDING_TOKENS
        tables = backend.graph_table_shapes(size, 1, len(self.spans) if host.has_prefill else 0)
        shape = BatchShape(size, host.has_prefill, {backend: tables})
        assert host.fits(shape)
        batch = padded_batch(host, shape, self.table)
        batch.sequences = Sequences.empty(host.sequences.max_decode_len)
        return backend, batch

    def run(self, kernels, as_graph=False):
        """Returns the attention of the step's tokens, and the bytes of the requests' pages afterwards."""
        (backend, batch), pool = self.batch(kernels, as_graph), self.pool.clone()
        entries, keys = self.caches(pool)

        def padded(tensor):
            padding = tensor.new_full((len(batch.tokens) - len(tensor), tensor.shape[1]), torch.nan)
            return torch.cat((tensor, padding))

        # No other kernel may come between the two calls, or it would hide a missing PDL wait.
        inputs = padded(self.projected).split(self.widths, 1)
        if self.shape.indexer:
            queries, key, weights = padded(self.index_inputs).split(self.index_widths, 1)
            queries = queries.unflatten(1, self.shape.indexer[:2])
            backend.select_tokens(queries, key, weights, keys, batch, self.index_rope)
        attended = backend.attend(*inputs, entries, batch, self.rope, self.weights)
        return attended[: self.num_tokens], pool.view(torch.uint8)[self.table[:-1].flatten()]

    def assert_matches_reference(self, as_graph=False):
        """Checks the Triton back end's attention and every value of the requests' pages."""
        kernels, tolerance = TritonKernels(DEVICE, self.dtype), TOLERANCE[self.dtype]
        (actual, pages), (expected, expected_pages) = self.run(kernels, as_graph), self.run(TorchKernels())
        errors = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
        assert errors.max() < tolerance
        assert torch.equal(pages[:, 0], expected_pages[:, 0]), "another layer's cache has changed"
        for ours, theirs in zip(self._values(pages), self._values(expected_pages), strict=True):
            # In 16 bits, a rounding error can tip a value to the next FP8 number.
            step = 0.125 if ours.dtype == FP8 and self.dtype != torch.float32 else tolerance
            torch.testing.assert_close(
                ours.float(), theirs.float(), atol=tolerance, rtol=step, equal_nan=True
            )

    def _values(self, pages):
        """Returns the latents, the RoPE keys and the indexer's keys in the bytes of some pages."""
        (entries, keys), rank = self.caches(pages.view(self.pool.dtype)), self.shape.kv_lora_rank
        return entries[..., :rank], entries[..., rank:].view(self.dtype), keys
