"""Pages arrive whole, in few ranges, between any two sizes, and their checksums say whether they did."""

import itertools
import queue
import random

import pytest
import torch

from twostroke.common.kv_layout import KvLayout
from twostroke.engine.kv_pool import allocate, layers_of
from twostroke.transfer.checksum import Checksums
from twostroke.transfer.ranges import PoolShape, flows_between, part_ranges

LAYOUT = KvLayout(6, 4, 2, 8, "bfloat16")
PAGES = 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pools(size, device, whole=None):
    """One for each rank. With `whole`, [layers, pages, heads, ...], they hold their parts of it."""
    made = [allocate(LAYOUT.per_rank(size), PAGES, torch.device(device)) for _ in range(size)]
    for rank, pool in enumerate(made if whole is not None else []):
        for layer, view in enumerate(layers_of(pool, LAYOUT.per_rank(size))):
            view.copy_(whole[layer][:, list(LAYOUT.heads_of(rank, size))])
    return made


def checksum(pool, rank, size, pages, position, blocks, heads):
    results = queue.SimpleQueue()
    if pool.is_cuda:
        torch.cuda.synchronize()
    sums = Checksums(pool, PoolShape.of(LAYOUT, rank, size), lambda call: call())
    sums.compute(pages, position, blocks, heads, results.put)
    return results.get(timeout=30)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product([1, 2, 4, 8], repeat=2)))
def test_every_rank_gets_its_heads_and_the_sum_of_what_was_sent(ours, theirs, device):
    rng, whole = random.Random(ours * theirs), torch.randn(6, PAGES, 4, 2, 2, 8, dtype=torch.bfloat16)
    sources, targets = pools(ours, device, whole), pools(theirs, device)
    from_pages, to_pages, sent = rng.sample(range(PAGES), 7), rng.sample(range(PAGES), 7), [0] * theirs
    for (source, target, heads), blocks, (first, end) in itertools.product(
        flows_between(LAYOUT, ours, theirs), (LAYOUT.blocks[:1], LAYOUT.blocks[1:]), ((0, 3), (3, 7))
    ):
        shapes = PoolShape.of(LAYOUT, source, ours), PoolShape.of(LAYOUT, target, theirs)
        ranges = part_ranges(from_pages[first:end], to_pages[first:end], *shapes, blocks, heads)
        alike = shapes[0].layout == shapes[1].layout
        assert len(ranges) == (end - first) * (1 if alike else len(blocks))
        here, there = (pool.view(-1).view(torch.uint8) for pool in (sources[source], targets[target]))
        for start, landing, size in ranges:
            assert not there[landing : landing + size].any(), "it was sent twice"
            there[landing : landing + size] = here[start : start + size]
        sent[target] += checksum(
            sources[source], source, ours, from_pages[first:end], 5 + first, blocks, heads
        )
    for rank, (pool, expected) in enumerate(zip(targets, pools(theirs, device, whole), strict=True)):
        assert torch.equal(pool[to_pages], expected[from_pages])
        heads = LAYOUT.heads_of(rank, theirs)
        assert checksum(pool, rank, theirs, to_pages, 5, LAYOUT.blocks, heads) == sent[rank] % 2**64


def test_ranks_that_hold_copies_of_a_head_share_the_sending():
    assert [flow.source for flow in flows_between(LAYOUT, 8, 8)] == list(range(8))


def test_whole_pages_are_one_range_each_and_neighbours_merge():
    shape, page = PoolShape.of(LAYOUT, 0, 1), LAYOUT.page_bytes
    ranges = part_ranges([3, 4, 5, 9, 10], [0, 1, 2, 3, 7], shape, shape, LAYOUT.blocks, range(4))
    assert [[n // page for n in each] for each in ranges] == [[3, 0, 3], [9, 3, 1], [10, 7, 1]]


def test_a_checksum_shows_one_wrong_bit_and_anything_out_of_place():
    whole = torch.randn(6, PAGES, 4, 2, 2, 8, dtype=torch.bfloat16)

    def of(contents, pages=(0, 1, 2), position=0, flip=None):
        (pool,) = pools(1, "cpu", contents)
        if flip is not None:
            pool.view(-1).view(torch.uint8)[flip // 8] ^= 1 << flip % 8
        return checksum(pool, 0, 1, pages, position, LAYOUT.blocks, range(4))

    flips = random.Random(0).sample(range(3 * 8 * LAYOUT.page_bytes), 40)
    sums = [of(whole), of(whole, (1, 0, 2)), of(whole, position=1), *(of(whole, flip=bit) for bit in flips)]
    sums += [of(whole.flip(dimension)) for dimension in (0, 2, 3, 4)]
    assert len(set(sums)) == len(sums)
