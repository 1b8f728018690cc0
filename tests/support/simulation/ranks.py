"""Runs all ranks of a worker in one process, and shards the stand-in model's KV pages over them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain

from msgspec.msgpack import decode

from twostroke.common.distributed.ranks import Ranks
from twostroke.common.kv_layout import DRAFT_HEAD
from twostroke.common.net.reactor import Post
from twostroke.common.protocol.engine import encode
from twostroke.deploy.simulator.model import LAYOUT, PAGE_SIZE
from twostroke.transfer.rank_agent import TOPIC, Command, RankAgent
from twostroke.transfer.rank_coordinator import RankCoordinator
from twostroke.transfer.reshard import pool_shapes
from twostroke.transfer.transports.interface import Transport

from .executor import StandInExecutor

# A cell is the part of a page that belongs to one layer and one KV head: ((layer, head), tokens).
Cell = tuple[tuple[int, int], list[int]]
# It takes the sender's rank, the topic and the call that delivers the message, and decides when to make it.
Carry = Callable[[int, bytes, Callable[[], None]], None]

CORRUPT = [-9] * PAGE_SIZE
_CELL_BYTES = LAYOUT.page_bytes // (LAYOUT.layers * LAYOUT.kv_heads)


class RankPools:
    """Presents an executor's pages as one byte-addressed KV pool for each rank.

    A page that was written to reads as `CORRUPT` until every rank has all its cells, each in the right place
    and all with the same tokens. A draft head's cells, whose layer is `DRAFT_HEAD`, count apart from those.
    """

    def __init__(self, executor: StandInExecutor, size: int, stages: int = 1) -> None:
        self.layout = executor.layout if executor.head_memory else LAYOUT
        shapes = pool_shapes(self.layout, size, stages)
        self.size = size
        self.stages = stages
        self.page_bytes = [shape.layout.page_bytes for shape in shapes]  # by rank
        self._executor = executor
        self._places = [
            [(layer, head) for layer in shape.layout.held_layers for head in shape.heads] for shape in shapes
        ]
        if executor.head_memory:
            for places, shape in zip(
                self._places, pool_shapes(self.layout, size, 1, DRAFT_HEAD), strict=True
            ):
                places += [(DRAFT_HEAD, head) for head in shape.heads]
        self._starts = [0, *accumulate(map(len, self._places))]
        self._landed: dict[int, list[list[int]]] = {}  # the cells of each page, rank after rank

    def read(self, rank: int, offset: int, size: int) -> list[Cell]:
        places, page_at, cells = self._places[rank], self._page_at, []
        for cell in range(offset // _CELL_BYTES, (offset + size) // _CELL_BYTES):
            page, index = divmod(cell, len(places))
            cells.append((places[index], page_at(page, places[index][0]).copy()))
        return cells

    def write(self, rank: int, offset: int, cells: list[Cell]) -> None:
        places, first = self._places[rank], offset // _CELL_BYTES
        count = len(places)
        for page in range(first // count, (first + len(cells) - 1) // count + 1):
            landed = self._landed.setdefault(page, [CORRUPT] * self._starts[-1])
            start = page * count - first
            for index in range(max(0, -start), min(count, len(cells) - start)):
                origin, tokens = cells[start + index]
                landed[self._starts[rank] + index] = tokens if origin == places[index] else CORRUPT
            if self._executor.head_memory:
                by_layer = list(zip(chain(*self._places), landed, strict=True))
                of_head = [tokens for (layer, _), tokens in by_layer if layer == DRAFT_HEAD]
                self._executor.head_memory[page][:] = _if_all_equal(of_head)
                landed = [tokens for (layer, _), tokens in by_layer if layer != DRAFT_HEAD]
            self._executor.memory[page][:] = _if_all_equal(landed)

    def checksum(self, pages: Sequence[int], place: int, slices: Sequence[range], heads: range) -> int:
        total, weight = 0, sum(2 * head + 1 for head in heads)
        for at, page in enumerate(pages, place):
            for (layer,) in slices:
                total += hash((at, layer, *self._page_at(page, layer))) * weight
        return total % 2**64

    def _page_at(self, page: int, layer: int) -> list[int]:
        executor = self._executor
        return executor.head_memory[page] if layer == DRAFT_HEAD else executor.page_at_slice(page, layer)


def _if_all_equal(cells: list[list[int]]) -> list[int]:
    return cells[0] if cells.count(cells[0]) == len(cells) else CORRUPT


def create_rank_agents(
    pools: RankPools, transports: Sequence[Transport], carry: Carry, post_checksum: Post, post: Post
) -> list[RankAgent]:
    """Returns an agent for each rank. `carry` links them, and `post` delivers their write results."""
    group: list[InProcessRanks] = []
    group += (InProcessRanks(rank, pools.size, group, carry) for rank in range(pools.size))
    checksums = _Checksums(pools, post_checksum)
    return [
        RankAgent(pools.layout, ranks, pools.stages, transport, checksums, post)
        for ranks, transport in zip(group, transports, strict=True)
    ]


def create_coordinator(pools: RankPools, transports: Sequence[Transport], queue: Post) -> RankCoordinator:
    """Links the ranks of a worker that a test steps by hand. Their messages and checksums go to `queue`."""
    leader, *followers = create_rank_agents(
        pools, transports, lambda rank, topic, deliver: queue(deliver), queue, lambda call: call()
    )
    for follower in followers:
        follower.ranks.listen(None, TOPIC, Command, follower.execute)
    return RankCoordinator(leader, None)


class InProcessRanks(Ranks):
    """The link between rank 0 and the other ranks. It encodes each message, as the real one does."""

    def __init__(self, rank: int, size: int, group: list["InProcessRanks"], carry: Carry) -> None:
        super().__init__(rank, size)
        self._group = group
        self._carry = carry
        self._gathered: list[bytes] = []

    def send(self, topic: bytes, message: object) -> None:
        if receivers := self._group[:1] if self.rank else self._group[1:]:
            self._carry(self.rank, topic, partial(_deliver, receivers, topic, encode(message)))

    def gather(self, value, kind):
        """Returns the values of this rank and the higher ones, which must call first as it cannot wait."""
        index = len(self._gathered)
        self._gathered.append(encode(value))
        return [decode(ranks._gathered[index], type=kind) for ranks in self._group[self.rank :]]


def _deliver(receivers: list[InProcessRanks], topic: bytes, payload: bytes) -> None:
    for ranks in receivers:
        ranks._readers[topic](payload)


class _Checksums:
    def __init__(self, pools: RankPools, post: Post) -> None:
        self._pools = pools
        self._post = post

    def compute(self, shape, pages, place, parts, heads, done) -> None:
        layers = [[DRAFT_HEAD]] if shape.group == DRAFT_HEAD else parts
        self._post(partial(done, self._pools.checksum(pages, place, layers, heads)))
