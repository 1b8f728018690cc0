"""Triton kernels that sample tokens without sorting, as engine/sampling/seeding.py defines sampling.

A draw is one token to sample, with its sampling parameters. If any draw uses top-k, top-p or min-p, a first
kernel finds each draw's threshold logit by bisection. The Gumbel argmax then takes two kernels: one over
blocks of the vocabulary, and one over the blocks' winners.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..sampling import seeding as columns
from .launch import kernel, pdl_launch_and_wait, pdl_options, power_of_two

_ROW, _TEMPERATURE = tl.constexpr(columns.ROW), tl.constexpr(columns.TEMPERATURE)
_TOP_K, _TOP_P, _MIN_P = tl.constexpr(columns.TOP_K), tl.constexpr(columns.TOP_P), tl.constexpr(columns.MIN_P)
_KEY_LOW, _KEY_HIGH = tl.constexpr(columns.KEY_LOW), tl.constexpr(columns.KEY_HIGH)
_COLUMNS, _MIX_A, _MIX_B = (tl.constexpr(n) for n in (columns.DRAW_COLUMNS, columns.MIX_A, columns.MIX_B))
_LOGITS_ROW, _NO_TOKEN = tl.constexpr(columns.LOGITS_ROW), tl.constexpr(columns.NO_TOKEN)
_BLOCK = 2048
_SEARCH_BLOCK = 8192
_MAX_GROUPS = 4096


@kernel
def _load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@kernel
def load_logits(row_ptr: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = first + tl.arange(0, BLOCK)
    return tl.load(row_ptr + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)


@kernel
def sum_weights(weights: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Sums unnormalised probabilities, whose total lies between 1 and the size of the vocabulary.

    An `EXACT` sum is taken in fixed point. It is then the same however the compiler lays the block out, and
    that layout differs between 16-bit and float32 logits.
    """
    return tl.sum((weights * 2.0**40).to(tl.int64)).to(tl.float32) * 2.0**-40 if EXACT else tl.sum(weights)


@kernel
def _weigh(
    row_ptr: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the total weight of the logits >= `pivot`, the lowest of them, and the highest of the rest.

    A logit's weight is its unnormalised probability. With an `inverse_temperature` of 0 every weight is 1, so
    the total is a count, as top-k needs.
    """
    weight = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        logits = load_logits(row_ptr, first, VOCAB, BLOCK)
        kept = logits >= pivot
        weight += tl.where(kept, tl.exp((tl.maximum(logits, pivot) - best) * inverse_temperature), 0.0)
        above = tl.where(kept, tl.minimum(above, logits), above)
        below = tl.where(kept, below, tl.maximum(below, logits))
    return sum_weights(weight, EXACT), tl.min(above), tl.max(below)


@kernel
def _find_threshold(
    row_ptr: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Returns the highest logit >= `low` such that the logits from it upwards weigh at least `wanted`.

    Both ends of the bisection move to values that occur in the row, so it terminates with an exact result.
    """
    high = best
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _weigh(row_ptr, pivot, best, inverse_temperature, VOCAB, BLOCK, EXACT)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@kernel
def _least_kept(
    logits_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    least_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Stores, for one draw per program, the lowest logit that passes its top-k, top-p and min-p."""
    draw = draws_ptr + tl.program_id(0) * _COLUMNS
    row_ptr = logits_ptr + tl.load(draw + _LOGITS_ROW).to(tl.int64) * VOCAB
    top_k, top_p, min_p = tl.load(draw + _TOP_K), _load_float(draw + _TOP_P), _load_float(draw + _MIN_P)
    least = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        temperature = _load_float(draw + _TEMPERATURE)
        highest = tl.full((BLOCK,), float("-inf"), tl.float32)
        lowest = tl.full((BLOCK,), float("inf"), tl.float32)
        for first in range(0, VOCAB, BLOCK):
            logits = load_logits(row_ptr, first, VOCAB, BLOCK)
            highest = tl.maximum(highest, logits)
            lowest = tl.where(logits > float("-inf"), tl.minimum(lowest, logits), lowest)
        best, least = tl.max(highest), tl.min(lowest)
        if top_k > 0:
            least = _find_threshold(row_ptr, least, best, 0.0, top_k.to(tl.float32), VOCAB, BLOCK, EXACT)
        if top_p < 1:
            mass, _, _ = _weigh(row_ptr, least, best, 1 / temperature, VOCAB, BLOCK, EXACT)
            least = _find_threshold(row_ptr, least, best, 1 / temperature, top_p * mass, VOCAB, BLOCK, EXACT)
        if min_p > 0:
            least = tl.maximum(least, best + temperature * tl.log(min_p))
    tl.store(least_ptr + tl.program_id(0), least)


@kernel
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 15)) * _MIX_B
    return x ^ (x >> 15)


@kernel
def _log(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Returns the natural logarithm. If `FAST`, it takes two instructions instead of about twenty."""
    if FAST:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        result = log2 * 0.6931471805599453
    else:
        result = tl.log(x)
    return result


@kernel
def _gumbel(draw: tl.tensor, tokens: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    low, high = tl.load(draw + _KEY_LOW).to(tl.uint32), tl.load(draw + _KEY_HIGH).to(tl.uint32)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ low) ^ high)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u). Small values make the winners, and there the subtraction would lose their digits.
    exponential = tl.where(u < 0.03, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -_log(1 - u, FAST))
    return -_log(exponential, FAST)


@kernel
def _best_of_block(
    logits_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    least_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    RAW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Stores the best noisy score and its token for one block of one draw. Both are [draws, blocks]."""
    pdl_launch_and_wait(PDL)
    row, first = tl.program_id(1), tl.program_id(0) * BLOCK
    draw = draws_ptr + row * _COLUMNS
    scores = load_logits(logits_ptr + tl.load(draw + _LOGITS_ROW).to(tl.int64) * VOCAB, first, VOCAB, BLOCK)
    is_nan = scores != scores  # a GPU's maximum ignores NaN
    is_infinite = (tl.abs(scores) == float("inf")) & (first + tl.arange(0, BLOCK) < VOCAB)
    scores = tl.where(is_nan, float("-inf"), scores)
    temperature = _load_float(draw + _TEMPERATURE)
    if temperature > 0:
        if least_ptr is not None:
            scores = tl.where(scores >= tl.load(least_ptr + row), scores, float("-inf"))
        scores += temperature * _gumbel(draw, first + tl.arange(0, BLOCK), PDL)
    score, index = tl.max(scores, 0, return_indices=True)
    winner = tl.minimum(first + index, VOCAB - 1)
    if RAW:
        winner = tl.where(tl.max((is_nan | is_infinite).to(tl.int32), 0) > 0, _NO_TOKEN, winner)
    slot = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(scores_ptr + slot, score)
    tl.store(winners_ptr + slot, winner)


@kernel
def _best_of_row(
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    draws_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    last_sampled_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Picks one draw's token. `last_sampled` never gets `NO_TOKEN`, because the next step embeds it."""
    pdl_launch_and_wait(PDL)
    row = tl.program_id(0)
    block = tl.argmax(load_logits(scores_ptr + row * BLOCKS, 0, BLOCKS, PADDED), 0)
    token = tl.load(winners_ptr + row * BLOCKS + tl.minimum(block, BLOCKS - 1))
    blocks = tl.arange(0, PADDED)
    least = tl.min(tl.load(winners_ptr + row * BLOCKS + blocks, blocks < BLOCKS, other=0), 0)
    tl.store(tokens_ptr + row, tl.where(least == _NO_TOKEN, least, token))
    tl.store(last_sampled_ptr + tl.load(draws_ptr + row * _COLUMNS + _ROW), tl.maximum(token, 0))


def _maxima_of_groups(logits: Tensor) -> Tensor:
    """Returns a few thousand logits for each row, in which a draft's filters find their threshold.

    The bisection reads a whole row some twenty times, which takes up to 0.3 ms. Each result here is the
    highest of a group of tokens whose ids lie far apart, so the likely tokens seldom share a group.
    """
    vocab_size = logits.shape[1]
    group_size = math.gcd(vocab_size, power_of_two(-(-vocab_size // _MAX_GROUPS)))
    return logits.view(len(logits), group_size, -1).amax(1)


def sample(
    logits: Tensor,
    draws: Tensor,
    last_sampled: Tensor,
    filtered: bool,
    raw: bool,
    exact_sums: bool = False,
    is_draft: bool = False,
) -> Tensor:
    """Implements `Kernels.sample`.

    `logits` is contiguous [any, vocabulary], `draws` [rows, DRAW_COLUMNS], and the result int32 [rows].
    With `exact_sums`, a draw gives the same token from 16-bit logits as from their float32 copy.
    """
    rows, vocab_size = len(draws), logits.shape[1]
    blocks, least = -(-vocab_size // _BLOCK), None
    if filtered:
        least = logits.new_empty(rows, dtype=torch.float32)
        searched = _maxima_of_groups(logits) if is_draft else logits
        block = min(_SEARCH_BLOCK, power_of_two(searched.shape[1])) if is_draft else _SEARCH_BLOCK
        _least_kept[(rows,)](searched, draws, least, searched.shape[1], block, exact_sums, num_warps=16)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    winners, tokens = draws.new_empty(rows, blocks), draws.new_empty(rows)
    early = pdl_options(logits.device)
    _best_of_block[(blocks, rows)](logits, draws, least, scores, winners, vocab_size, _BLOCK, raw, **early)
    _best_of_row[(rows,)](scores, winners, draws, tokens, last_sampled, blocks, power_of_two(blocks), **early)
    return tokens
