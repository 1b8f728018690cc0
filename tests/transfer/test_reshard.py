"""Resharding between any two TP and PP sizes: the bytes that arrive, the ranges, and the checksums."""

import itertools
import queue
import random

import pytest
import torch

from twostroke.common.distributed.ranks import RankPosition
from twostroke.common.kv_layout import KvLayout
from twostroke.engine.kv_cache.tensors import allocate, layers_of
from twostroke.transfer.checksum import Checksums
from twostroke.transfer.reshard import PoolShape, flows_between, part_ranges, pool_shapes

LAYOUT = KvLayout(6, 4, 2, 8, "bfloat16")
PAGES = 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WHOLE = PoolShape.of(LAYOUT, RankPosition())
# The ranks and pipeline stages of each side. Three stages end within slices, and four are uneven.
UNSTAGED = list(itertools.product([(1, 1), (2, 1), (4, 1), (8, 1)], repeat=2))
STAGED = [*itertools.permutations([(2, 1), (2, 2), (3, 3), (16, 2), (8, 4)], 2), ((6, 6), (1, 1))]


def pools(shapes, device, whole=None):
    """Returns a pool for each rank, filled with its part of `whole` ([layers, pages, heads, ...])."""
    made = [allocate(shape.layout, PAGES, torch.device(device)) for shape in shapes]
    for shape, pool in zip(shapes, made, strict=True) if whole is not None else []:
        for layer, view in zip(shape.layout.held_layers, layers_of(pool, shape.layout), strict=True):
            view.copy_(whole[layer][:, list(shape.heads)])
    return made


def checksum(pool, shape, pages, position, parts, heads):
    results = queue.SimpleQueue()
    if pool.is_cuda:
        torch.cuda.synchronize()
    Checksums(pool, lambda call: call()).compute(shape, pages, position, parts, heads, results.put)
    return results.get(timeout=30)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ours", "theirs"), UNSTAGED + STAGED)
def test_every_rank_gets_its_layers_and_heads_with_a_matching_checksum(ours, theirs, device):
    rng, whole = random.Random(str(ours + theirs)), torch.randn(6, PAGES, 4, 2, 2, 8, dtype=torch.bfloat16)
    senders, receivers = pool_shapes(LAYOUT, *ours), pool_shapes(LAYOUT, *theirs)
    sources, targets, sent = pools(senders, device, whole), pools(receivers, device), [0] * len(receivers)
    from_pages, to_pages = rng.sample(range(PAGES), 7), rng.sample(range(PAGES), 7)
    for flow, slices, (first, end) in itertools.product(
        flows_between(senders, receivers),
        (LAYOUT.layer_slices[:1], LAYOUT.layer_slices[1:]),
        ((0, 3), (3, 7)),
    ):
        source, target, _, heads = flow
        if not (parts := flow.parts_of(slices)):
            continue
        shapes = senders[source], receivers[target]
        ranges = part_ranges(from_pages[first:end], to_pages[first:end], *shapes, parts, heads)
        if (ours, theirs) in UNSTAGED and shapes[0].layout != shapes[1].layout:
            assert len(ranges) == (end - first) * len(slices)
        elif shapes[0].layout == shapes[1].layout:
            assert len(ranges) <= end - first
        here, there = (pool.view(-1).view(torch.uint8) for pool in (sources[source], targets[target]))
        for start, landing, size in ranges:
            assert not there[landing : landing + size].any(), "it was sent twice"
            there[landing : landing + size] = here[start : start + size]
        sent[target] += checksum(sources[source], shapes[0], from_pages[first:end], 5 + first, parts, heads)
    filled = pools(receivers, device, whole)
    for shape, pool, expected, total in zip(receivers, targets, filled, sent, strict=True):
        assert torch.equal(pool[to_pages], expected[from_pages])
        assert checksum(pool, shape, to_pages, 5, shape.slices, shape.heads) == total % 2**64


def test_ranks_that_replicate_a_head_share_the_sending():
    shapes = pool_shapes(LAYOUT, 8, 1)
    assert [flow.source for flow in flows_between(shapes, shapes)] == list(range(8))


@pytest.mark.parametrize("stages", [2, 4])
def test_a_stage_that_ends_on_a_slice_boundary_sends_one_range_per_page(stages):
    for shape in pool_shapes(LAYOUT, stages, stages):
        assert len(part_ranges([3, 7], [5, 1], shape, WHOLE, shape.slices, shape.heads)) == 2


def test_whole_pages_take_one_range_each_and_adjacent_pages_merge():
    shape, page = WHOLE, LAYOUT.page_bytes
    ranges = part_ranges([3, 4, 5, 9, 10], [0, 1, 2, 3, 7], shape, shape, LAYOUT.layer_slices, range(4))
    assert [[n // page for n in each] for each in ranges] == [[3, 0, 3], [9, 3, 1], [10, 7, 1]]


def test_a_checksum_detects_one_flipped_bit_and_any_misplaced_data():
    whole = torch.randn(6, PAGES, 4, 2, 2, 8, dtype=torch.bfloat16)

    def of(contents, pages=(0, 1, 2), position=0, flip=None):
        (pool,) = pools([WHOLE], "cpu", contents)
        if flip is not None:
            pool.view(-1).view(torch.uint8)[flip // 8] ^= 1 << flip % 8
        return checksum(pool, WHOLE, pages, position, LAYOUT.layer_slices, range(4))

    flips = random.Random(0).sample(range(3 * 8 * LAYOUT.page_bytes), 40)
    sums = [of(whole), of(whole, (1, 0, 2)), of(whole, position=1), *(of(whole, flip=bit) for bit in flips)]
    sums += [of(whole.flip(dimension)) for dimension in (0, 2, 3, 4)]
    assert len(set(sums)) == len(sums)
