"""What the rows of a tile see, and where their results go, for every attention kernel of this package.

A program's rows are its tile's tokens times the query heads of its group. All tensors that describe rows are
[rows]. The functions work in Gluon too.
"""

import triton.language as tl

from ..launch import kernel
from .softmax import normaliser


@kernel
def describe_rows(
    members: tl.tensor, group: tl.tensor, tile: "tl.tuple", last_visible_ptr: tl.tensor, JOB: tl.constexpr
) -> "tl.tuple":
    """Returns each row's token within the tile, its head, whether it exists, and the last key that it sees.

    `members` numbers the rows. A row that does not exist repeats a token and a head that do.
    """
    first, _, start, count, _ = tile
    offsets, heads = members // JOB.group, group * JOB.group + members % JOB.group
    exists = (offsets < count) & (heads < JOB.heads)
    offsets = tl.minimum(offsets, count - 1)
    last_visible = start + offsets
    if last_visible_ptr is not None:
        last_visible = tl.load(last_visible_ptr + first + offsets)
    return offsets, tl.minimum(heads, JOB.heads - 1), exists, last_visible


@kernel
def mask_scores(
    scores: tl.tensor,
    keys: tl.tensor,
    block: tl.tensor,
    tile: "tl.tuple",
    rows: "tl.tuple",
    JOB: tl.constexpr,
) -> tl.tensor:
    """Hides the keys of a block that a row does not see. `keys`, [1, keys], numbers the block's keys."""
    _, _, start, count, _ = tile
    offsets, _, _, last_visible = rows
    first_key = block * JOB.keys
    needs_mask = first_key + JOB.keys > start + 1
    if JOB.window is not None:
        needs_mask |= first_key < start + count - JOB.window
    if needs_mask:
        is_seen = keys <= (last_visible - first_key)[:, None]
        if JOB.window is not None:
            is_seen &= keys > (offsets + (start - first_key - JOB.window))[:, None]
        scores = tl.where(is_seen, scores, float("-inf"))
    return scores


@kernel
def _store_values(
    target_ptr: tl.tensor,
    places: tl.tensor,
    rows: "tl.tuple",
    features: tl.tensor,
    values: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Stores `values` in [places, heads, head size]."""
    targets = (target_ptr + (places * JOB.heads + rows[1]) * JOB.head_size)[:, None]
    # In WGMMA's layout the second term is a constant of each register, so a row needs only one address.
    targets = targets + features % 8 + features // 8 * 8
    tl.store(targets, values.to(target_ptr.dtype.element_ty), rows[2][:, None] & (features < JOB.head_size))


@kernel
def store_partial(
    softmax: "tl.tuple",
    features: tl.tensor,
    partials: "tl.tuple",
    slots: "tl.tuple",
    rows: "tl.tuple",
    JOB: tl.constexpr,
) -> None:
    """Stores some `features`, [1, features], of a softmax: its maxima, its sums and its weighted sums."""
    row_max, row_sum, acc = softmax
    offsets, heads, exists, _ = rows
    places = slots[0] + offsets * slots[1]
    _store_values(partials[0], places, rows, features, acc, JOB)
    tl.store(partials[1] + places * JOB.heads + heads, row_max, exists)
    tl.store(partials[2] + places * JOB.heads + heads, row_sum, exists)


@kernel
def store_result(
    softmax: "tl.tuple",
    features: tl.tensor,
    targets: "tl.tuple",
    first: tl.tensor,
    slots: "tl.tuple",
    rows: "tl.tuple",
    JOB: tl.constexpr,
) -> None:
    """Stores a softmax as the output of the tokens from `first` on, or as a partial one if it has `slots`.

    `targets` are the output and the `Partials`.
    """
    if slots[0] < 0:
        result = softmax[2] * normaliser(softmax[1])[:, None]
        _store_values(targets[0], first + rows[0], rows, features, result, JOB)
    else:
        store_partial(softmax, features, targets[1], slots, rows, JOB)
