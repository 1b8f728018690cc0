"""The stand-in model's pages, spread over ranks in cells of one layer and one head."""

from twostroke.common.kv_layout import KvLayout

from .stand_ins import BLOCKS, PAGE_SIZE

LAYOUT = KvLayout(BLOCKS, 2, PAGE_SIZE, 1, "float32")
_CELL_BYTES = LAYOUT.page_bytes // (LAYOUT.layers * LAYOUT.kv_heads)
_SPOILT = (-9,) * PAGE_SIZE


class RankPools:
    """A page that was written to is sound only once every rank has all its cells, alike and in place."""

    def __init__(self, lane, size):
        self._lane = lane
        self._places = [
            [(layer, head) for layer in range(LAYOUT.layers) for head in LAYOUT.heads_of(rank, size)]
            for rank in range(size)
        ]
        self._landed = {}

    def read(self, rank, offset, size):
        cells = []
        for page, place in self._cells(rank, offset, size // _CELL_BYTES):
            cells.append((place, tuple(self._lane.page_at_block(page, place[0]))))
        return cells

    def write(self, rank, offset, cells):
        for (page, place), (origin, tokens) in zip(self._cells(rank, offset, len(cells)), cells, strict=True):
            self._landed[rank, page, place] = tokens if origin == place else _SPOILT
            versions = {
                self._landed.get((each, page, at), _SPOILT)
                for each, places in enumerate(self._places)
                for at in places
            }
            self._lane.memory[page][:] = versions.pop() if len(versions) == 1 else _SPOILT

    def checksum(self, rank, pages, position, blocks, heads):
        return (
            sum(
                hash((at, layer, head, *self._lane.page_at_block(page, layer)))
                for at, page in enumerate(pages, position)
                for (layer,) in blocks
                for head in heads
            )
            % 2**64
        )

    def _cells(self, rank, offset, count):
        places = self._places[rank]
        for cell in range(offset // _CELL_BYTES, offset // _CELL_BYTES + count):
            yield cell // len(places), places[cell % len(places)]
