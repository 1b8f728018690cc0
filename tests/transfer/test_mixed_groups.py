"""Hand-offs of KV cache groups that differ in shape, between workers of random TP and PP sizes.

The coordinators, the rank agents, the pools and the checksums are real. The transport copies bytes in memory.
"""

import random
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from support.simulation.ranks import InProcessRanks
from twostroke.common.distributed.ranks import RankPosition
from twostroke.common.kv_layout import DRAFT_HEAD, GroupShape, KvLayout
from twostroke.engine.kv_cache.tensors import allocate, layers_of
from twostroke.transfer.checksum import Checksums
from twostroke.transfer.protocol import Endpoint, Slots
from twostroke.transfer.rank_agent import TOPIC, Command, Pages, RankAgent
from twostroke.transfer.rank_coordinator import RankCoordinator
from twostroke.transfer.reshard import PoolShape
from twostroke.transfer.transports.interface import WriteResult

PAGES, PAGES_OF_A_GROUP = 10, 3


def random_layout(rng, has_draft_head):
    """Returns a layout with two attention groups and a state group. Any of them may be the largest."""
    layers, heads = rng.randint(1, 7), lambda: rng.choice([1, 2, 4, 8])
    plain = KvLayout(layers, 1, 2, 8, "bfloat16", rng.choice(["auto", "fp8_e4m3"]))
    attention = [plain.attention_shape(heads(), rng.choice([8, 16, 24])) for _ in range(2)]
    state = GroupShape(heads(), rng.choice([64, 128]), PAGES_OF_A_GROUP)
    head = plain.attention_shape(heads(), rng.choice([8, 40])) if has_draft_head else None
    return replace(plain, groups=(*attention, state), draft_head=head)


class Worker:
    """All ranks of a worker. If it has a `peer`, it writes to that worker's pools."""

    def __init__(self, rng, layout, events, peer=None):
        self.layout, self.peer, self.sent_bytes = layout, peer, 0
        self.stages = 1 if layout.draft_head else rng.randint(1, min(3, layout.layers))
        size = self.stages * rng.choice([1, 2, 4, 8])
        self.places = [RankPosition.of(rank, size, self.stages) for rank in range(size)]
        shapes = [PoolShape.of(layout, place) for place in self.places]
        self.pools = [allocate(shape.layout, PAGES, torch.device("cpu")) for shape in shapes]
        links = []
        links += (InProcessRanks(n, size, links, lambda *call: events.put(call[-1])) for n in range(size))
        leader, *followers = (
            RankAgent(
                layout, link, self.stages, self._transport(pool), Checksums(pool, events.put), events.put
            )
            for link, pool in zip(links, self.pools, strict=True)
        )
        for follower in followers:
            follower.ranks.listen(None, TOPIC, Command, follower.execute)
        self.coordinator = RankCoordinator(leader, None)

    def views(self, group):
        """Yields the layer, the heads and the bytes, [pages, heads, ...], of each view that a rank has."""
        for place, pool in zip(self.places, self.pools, strict=True):
            shape = PoolShape.of(self.layout, place, group)
            for layer, view in zip(shape.layers, layers_of(pool, shape.layout, group), strict=True):
                yield layer, list(shape.heads), view.flatten(2).view(torch.uint8)

    def _transport(self, pool):
        def open_channel(endpoint):
            def write(ticket, ranges, report):
                for source, target, size in ranges:
                    there[target : target + size] = here[source : source + size]
                    self.sent_bytes += size
                report(WriteResult())

            pools = pool, self.peer.pools[endpoint.details[0]]
            here, there = (each.view(torch.uint8).view(-1).numpy() for each in pools)
            return SimpleNamespace(write=write)

        return SimpleNamespace(open=open_channel)


@pytest.mark.parametrize("seed", range(18))
def test_each_group_arrives_resharded_and_only_its_own_bytes_are_sent(seed):
    rng, events, generator = random.Random(seed), SimpleQueue(), torch.Generator().manual_seed(seed)
    layout = random_layout(rng, has_draft_head=seed >= 12)
    decode = Worker(rng, layout, events)
    prefill = Worker(rng, layout, events, decode)
    endpoints = [Endpoint(pool.nbytes, details=bytes([rank])) for rank, pool in enumerate(decode.pools)]
    peer = prefill.coordinator.open(endpoints, decode.stages)
    sources, targets = (rng.sample(range(PAGES), PAGES) for _ in range(2))
    reserved, contents, writes, sums = [], {}, [], []
    cut = rng.randrange(num_slices := len(layout.layer_slices))  # the slices before it are sent early
    early_and_late = [(0, cut), (cut, num_slices)] if cut else [(0, num_slices)]
    for group in range(len(layout.groups)):
        own = slice(group * PAGES_OF_A_GROUP, (group + 1) * PAGES_OF_A_GROUP)
        for index in layout.contents_of(group):
            shape, layers = layout.shape_of(index), 1 if index == DRAFT_HEAD else layout.layers
            sizes = layers, PAGES_OF_A_GROUP, shape.heads, shape.head_bytes
            contents[index] = torch.randint(1, 256, sizes, generator=generator, dtype=torch.uint8)
            for layer, heads, view in prefill.views(index):
                view[sources[own]] = contents[index][layer][:, heads]
        reserved.append(slots := Slots(group, 0, targets[own]))
        for slices in early_and_late:
            pages = Pages(group, slots.place_of(0), sources[own], slots.pages, slices)
            prefill.coordinator.write(peer, 1, pages, True, writes.append, pytest.fail)
    while len(writes) < len(reserved) * len(early_and_late):
        events.get(timeout=60)()
    decode.coordinator.checksum(reserved, sums.append)
    while not sums:
        events.get(timeout=60)()

    for slots in reserved:
        for index in layout.contents_of(slots.group):
            for layer, heads, view in decode.views(index):
                assert torch.equal(view[slots.pages], contents[index][layer][:, heads])
    landed_bytes = sum(int(pool.view(torch.uint8).count_nonzero()) for pool in decode.pools)
    assert prefill.sent_bytes == landed_bytes == decode.coordinator.received_bytes(reserved)
    for rank in range(len(decode.pools)):
        assert sum(write.checksums[rank] for write in writes) % 2**64 == sums[0].checksums[rank] % 2**64
