"""A worker's ranks in one process: their shards, and the stand-in model's pages spread over their pools."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

from msgspec.msgpack import Decoder

from ...common.distributed.ranks import Ranks
from ...common.net.reactor import Post, Reactor
from ...common.protocol.engine import encode
from ...transfer.rank_agent import Command, RankAgent, Result
from ...transfer.rank_coordinator import RankCoordinator
from ...transfer.reshard import pool_shapes
from ...transfer.transports.interface import Transport
from .lane import StandInLane
from .model import LAYOUT, PAGE_SIZE

Place = tuple[int, int]  # a layer and a head
Cell = tuple[Place, list[int]]

SPOILT = [-9] * PAGE_SIZE
_CELL_BYTES = LAYOUT.page_bytes // (LAYOUT.layers * LAYOUT.kv_heads)
_decode_command, _decode_result = Decoder[Command](Command).decode, Decoder(Result).decode


class RankPools:
    """A page that was written to is sound only once every rank has all its cells, alike and in place."""

    def __init__(self, lane: StandInLane, size: int, stages: int = 1) -> None:
        shapes = pool_shapes(LAYOUT, size, stages)
        self.size = size
        self.stages = stages
        self.page_bytes = [shape.layout.page_bytes for shape in shapes]  # by rank
        self._lane = lane
        self._places = [
            [(layer, head) for layer in shape.layout.held_layers for head in shape.heads] for shape in shapes
        ]
        self._starts = [0, *accumulate(map(len, self._places))]
        self._landed: dict[int, list[list[int]]] = {}  # each page's cells, rank after rank

    def read(self, rank: int, offset: int, size: int) -> list[Cell]:
        places, page_at_block, cells = self._places[rank], self._lane.page_at_block, []
        for cell in range(offset // _CELL_BYTES, (offset + size) // _CELL_BYTES):
            page, index = divmod(cell, len(places))
            cells.append((places[index], page_at_block(page, places[index][0]).copy()))
        return cells

    def write(self, rank: int, offset: int, cells: list[Cell]) -> None:
        places, first = self._places[rank], offset // _CELL_BYTES
        count = len(places)
        for page in range(first // count, (first + len(cells) - 1) // count + 1):
            landed = self._landed.setdefault(page, [SPOILT] * self._starts[-1])
            start = page * count - first
            for index in range(max(0, -start), min(count, len(cells) - start)):
                origin, tokens = cells[start + index]
                landed[self._starts[rank] + index] = tokens if origin == places[index] else SPOILT
            self._lane.memory[page][:] = landed[0] if landed.count(landed[0]) == len(landed) else SPOILT

    def checksum(self, pages: Sequence[int], place: int, blocks: Sequence[range], heads: range) -> int:
        total = 0
        for at, page in enumerate(pages, place):
            for (layer,) in blocks:
                total += hash((at, layer, *self._lane.page_at_block(page, layer))) * sum(
                    2 * head + 1 for head in heads
                )
        return total % 2**64


def shards_over(
    pools: RankPools, transports: Sequence[Transport], down: Post, up: Post, post: Post
) -> RankCoordinator:
    """`down` carries rank 0's commands, `up` the others' results and all checksums, and `post` reports."""
    shards: list[RankAgent] = []
    for rank, transport in enumerate(transports):
        ranks = _Ranks(rank, pools.size, shards, up if rank else down)
        shards.append(RankAgent(LAYOUT, ranks, pools.stages, transport, _Checksums(pools, up), post))
    return RankCoordinator(shards[0], cast(Reactor, None))


class _Ranks(Ranks):
    def __init__(self, rank: int, size: int, shards: list[RankAgent], carry: Post) -> None:
        super().__init__(rank, size)
        self._shards = shards
        self._carry = carry

    def send(self, topic: bytes, message: object) -> None:
        if self.rank:
            self._carry(partial(self._shards[0].answer, _decode_result(encode(message))))
        else:
            for shard in self._shards[1:]:
                self._carry(partial(shard.execute, _decode_command(encode(message))))

    def listen(self, reactor: Reactor, topic: bytes, kind: Any, receive: Callable[[Any], None]) -> None:
        """Results go to rank 0's `answer`, which is the same call."""


class _Checksums:
    def __init__(self, pools: RankPools, post: Post) -> None:
        self._pools = pools
        self._post = post

    def compute(
        self,
        pages: list[int],
        place: int,
        parts: Sequence[range],
        heads: range,
        done: Callable[[int], None],
    ) -> None:
        self._post(partial(done, self._pools.checksum(pages, place, parts, heads)))
