"""A checksum of KV pages that is computed where they lie, and in any division into ranks and writes.

Each 32-bit word is multiplied by an odd number that depends on its place in the prompt, and the products
are added modulo 2**64. So the sums of parts add up to the sum of the whole, one wrong word always shows, and
so, almost surely, do pages in the wrong order. It finds faults; it does not stop a forger.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..common.reactor import Post
from .ranges import PoolShape
from .side_stream import SideStream

_BYTES_AT_ONCE = 8 * 2**20


def _odd_numbers(places: Tensor) -> Tensor:
    mixed = (places + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 31)) * 0x5851F42D4C957F2D
    return (mixed ^ (mixed >> 29)) | 1


class Checksums:
    """Works on a thread and a stream of its own, beside the engine's steps."""

    def __init__(self, pool: Tensor, shape: PoolShape, post: Post) -> None:
        self._words = pool.view(torch.int32)
        self._shape = shape
        self._post = post
        self._stream = SideStream(pool.device)
        self._thread = ThreadPoolExecutor(1, "checksum", torch.set_num_threads, (1,))

    def compute(
        self,
        pages: Sequence[int],
        position: int,
        blocks: Sequence[range],
        heads: range,
        done: Callable[[int], None],
    ) -> None:
        """`position` is the first page's index within the prompt. `done` is posted."""
        future = self._thread.submit(self._sum, pages, position, blocks, heads)
        future.add_done_callback(lambda _: self._post(lambda: done(future.result())))

    def _sum(self, pages: Sequence[int], position: int, blocks: Sequence[range], heads: range) -> int:
        device, total = self._words.device, 0
        with self._stream.running():
            numbers = torch.tensor(pages, dtype=torch.int64, device=device)
            positions = torch.arange(position, position + len(pages), device=device)[:, None]
            places = ((positions + 1) << 32) + torch.arange(heads.start, heads.stop, device=device)
            for block in blocks:
                offset, size = self._shape.extent(block, heads)
                words = self._words[:, offset // 4 : (offset + size) // 4]
                within = _odd_numbers(torch.arange(size // 4 // len(heads), device=device))
                between, step = _odd_numbers(places + (block.start << 16)), max(1, _BYTES_AT_ONCE // size)
                for first in range(0, len(pages), step):
                    part = words[numbers[first : first + step]].view(-1, len(heads), len(within))
                    total += int(((part * within).sum(-1) * between[first : first + step]).sum())
        return total % 2**64
