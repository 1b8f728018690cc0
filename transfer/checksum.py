"""Computes checksums of KV pages on the device, for `--disaggregation-enable-kv-checksum`.

Each 32-bit word is multiplied by an odd number that depends on its position in the prompt, and the results
are added modulo 2**64. So the checksums of parts add up to that of the whole, however it is divided into
ranks and writes. One wrong word always changes the sum, and pages in the wrong order almost surely do. The
checksum detects faults, and does not protect against tampering.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..common.kv_layout import DRAFT_HEAD
from ..common.net.reactor import Post
from .reshard import PoolShape
from .side_stream import SideStream

_BATCH_BYTES = 8 * 2**20


def _odd_numbers(places: Tensor) -> Tensor:
    """Hashes each integer to an odd 64-bit multiplier."""
    mixed = (places + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 31)) * 0x5851F42D4C957F2D
    return (mixed ^ (mixed >> 29)) | 1


class Checksums:
    """Computes checksums on its own thread and CUDA stream, so they overlap the engine's steps."""

    def __init__(self, pool: Tensor, post: Post) -> None:
        self._words = pool.view(torch.int32)
        self._post = post
        self._stream = SideStream(pool.device)
        self._thread = ThreadPoolExecutor(1, "checksum", torch.set_num_threads, (1,))

    def compute(
        self,
        shape: PoolShape,
        pages: Sequence[int],
        place: int,
        parts: Sequence[range],
        heads: range,
        done: Callable[[int], None],
    ) -> None:
        """Sums these layers and heads of the pages, and posts `done` with the result.

        Each range in `parts` lies within one layer slice. `place` is `Slots.place_of` for the first page.
        """
        future = self._thread.submit(self._sum, shape, pages, place, parts, heads)
        future.add_done_callback(lambda _: self._post(lambda: done(future.result())))

    def _sum(
        self, shape: PoolShape, pages: Sequence[int], place: int, parts: Sequence[range], heads: range
    ) -> int:
        device, total = self._words.device, 0
        with self._stream.running():
            page_ids = torch.tensor(pages, dtype=torch.int64, device=device)
            positions = torch.arange(place, place + len(pages), device=device)[:, None]
            places = ((positions + 1) << 32) + torch.arange(heads.start, heads.stop, device=device)
            for layers in parts:
                words, word_factors, first_layer = self._words_of(shape, layers, heads)
                head_factors = _odd_numbers(places + (first_layer << 16))
                step = max(1, _BATCH_BYTES // words[0].nbytes)
                for first in range(0, len(pages), step):
                    batch = words[page_ids[first : first + step]]
                    total += int(((batch * word_factors).sum(-1) * head_factors[first : first + step]).sum())
        return total % 2**64

    def _words_of(self, shape: PoolShape, layers: range, heads: range) -> tuple[Tensor, Tensor, int]:
        """Returns a [pages, heads, words] view, each word's multiplier, and the slice's first layer."""
        held = shape.slice_around(layers)
        start = next(
            layer_slice.start
            for layer_slice in shape.layout.model_layer_slices
            if layers.start in layer_slice
        )
        offset, size = shape.extent(held, heads)
        words = self._words[:, offset // 4 : (offset + size) // 4]
        words = torch.unflatten(words, 1, (len(heads), len(held), -1))
        words = words[:, :, layers.start - held.start : layers.stop - held.start]
        ends = ((layer - start) * words.shape[-1] for layer in (layers.start, layers.stop))
        first_layer = shape.layout.layers if shape.group == DRAFT_HEAD else start
        return words.flatten(2), _odd_numbers(torch.arange(*ends, device=words.device)), first_layer
