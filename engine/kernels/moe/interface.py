"""The interface between the routing of an MoE layer and its grouped GEMMs, one for each weight format.

A "pair" is a token with one of its top-k experts, and has the number `token * top_k + choice`. Routing adds
each pair to its expert's list in any order, which changes no result. Every launch's size depends only on the
number of tokens, so a CUDA graph can hold it. In the kernels, `LOCAL` is the number of this rank's experts,
and `rows` is the number of tokens, which is also the capacity of a list.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..activation import gelu_sigmoid_input
from ..interface import AllReduceMax
from ..launch import kernel


class ExpertLists(NamedTuple):
    """The pairs of each of this rank's experts. A kernel may read the tensors only after `pdl_wait`."""

    counts: Tensor  # int32 [local experts]: the length of each list
    pairs: Tensor  # int32 [local experts, tokens]; the entries past a list's end are undefined
    next_job: Tensor  # int32 [1]: a persistent GEMM's job counter, which is 0 before and after each GEMM
    tokens: int
    top_k: int
    mean_count: float  # the expected length of a list, from which a GEMM picks its tiling

    def max_tiles(self, block_m: int) -> int:
        """Returns the most tiles that there can be, if each list is cut into tiles of `block_m` pairs."""
        pairs, experts = self.tokens * self.top_k, len(self.counts)
        return min(min(experts, pairs) + pairs // block_m, experts * -(-self.tokens // block_m))

    def max_across_ranks(self, all_reduce_max: AllReduceMax, by_row: Tensor) -> Tensor:
        """Maps a magnitude for each row of the sorted activations, [pairs, 1], to its maximum on any rank.

        Every rank sorts its rows differently, so the ranks compare them in the order of the pairs' numbers.
        """
        count, ends = self.tokens * self.top_k, self.counts.cumsum(0)
        rows = torch.arange(count, device=ends.device)
        experts = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
        positions = (rows - (ends - self.counts)[experts]).clamp_(max=self.tokens - 1)
        # The rows past the last list are undefined, so they all go to one spare entry.
        pairs = torch.where(rows < ends[-1], self.pairs[experts, positions].long(), count)
        return all_reduce_max(by_row.new_zeros(count + 1, 1).index_copy_(0, pairs, by_row))[pairs]


class GroupedGemm(ABC):
    """The gate-up GEMM or the down GEMM of all of a rank's experts, bound to their weights.

    The activations between the two are sorted by expert: they have a row for each entry of the first list,
    then for each entry of the second, and so on without gaps. Pairs on other ranks get no row.
    """

    is_repacked = False  # whether the GEMM reads its own copy of the weights, not the tensors it was given

    @abstractmethod
    def forward(self, x: Tensor, lists: ExpertLists) -> Tensor:
        """Runs the GEMM and adds its bias. The input and the output have the model's dtype.

        A gate-up GEMM maps [tokens, hidden] to the sorted activations, [pairs, intermediate], with `activate`
        as its epilogue. A down GEMM maps those to [pairs, hidden], in the order of the pairs' numbers.
        """


@kernel
def find_tile(
    counts_ptr: tl.tensor,
    tile: tl.tensor,
    LOCAL: tl.constexpr,
    LOCAL_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locates a tile, if each list is cut into tiles of `BLOCK_M` pairs. `LOCAL_BLOCK` is a power of two.

    It returns the expert, the tile's first position in that expert's list, its first row of the sorted
    activations, and the number of pairs from there to the list's end. Past the last tile, that is at most 0.
    """
    expert, position, row, left = find_tile_among(tl.arange(0, LOCAL_BLOCK), counts_ptr, tile, LOCAL, BLOCK_M)
    return expert, position, row, left


@kernel
def find_tile_among(
    experts: tl.tensor, counts_ptr: tl.tensor, tile: tl.tensor, LOCAL: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Does the work of `find_tile` on the range `experts`, so that a Gluon kernel can choose its layout."""
    counts = tl.load(counts_ptr + experts, experts < LOCAL, other=0)
    tiles = tl.cdiv(counts, BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    position = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M
    row = tl.sum(tl.where(is_earlier, counts, 0)) + position
    return expert, position, row, tl.sum(tl.where(experts == expert, counts, 0)) - position


@kernel
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Applies an `ExpertActivation`. The clamps use `tl.where`, which lets a NaN through."""
    if KIND == "clamped_swiglu":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        sigmoid_input = ALPHA * gate
    elif KIND == "gelu":
        sigmoid_input = gelu_sigmoid_input(gate)
    else:
        sigmoid_input = gate
    return gate * (tl.sigmoid(sigmoid_input) * up)
