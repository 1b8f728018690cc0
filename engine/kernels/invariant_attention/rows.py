"""What the rows of a tile see, and where their results go, for every attention kernel of this package.

A program's rows are its tile's tokens times the query heads of its group. All tensors that describe rows are
[rows]. The functions work in Gluon too.
"""

import triton.language as tl

from ..launch import kernel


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
def store_values(
    target_ptr: tl.tensor,
    first: tl.tensor,
    rows: "tl.tuple",
    features: tl.tensor,
    values: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Stores some `features` of the rows in [tokens or slots, heads, head size], from index `first` on."""
    offsets, heads, exists, _ = rows
    targets = (target_ptr + ((first + offsets) * JOB.heads + heads) * JOB.head_size)[:, None]
    # In an MMA's layout the second term is a constant of each register, so a row needs only one address.
    targets = targets + features % 8 + features // 8 * 8
    tl.store(targets, values.to(target_ptr.dtype.element_ty), exists[:, None] & (features < JOB.head_size))


@kernel
def store_statistics(
    partials: "tl.tuple",
    slot: tl.tensor,
    rows: "tl.tuple",
    row_max: tl.tensor,
    row_sum: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Stores the maxima and the sums of the rows' partial softmaxes in the slots from `slot` on."""
    offsets, heads, exists, _ = rows
    tl.store(partials[1] + (slot + offsets) * JOB.heads + heads, row_max, exists)
    tl.store(partials[2] + (slot + offsets) * JOB.heads + heads, row_sum, exists)
