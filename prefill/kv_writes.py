"""The writes of one hand-off: what has left, what is under way, and the pages that this keeps."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, groupby

from ..engine.handoff import SchedulerInterface
from ..engine.kv_cache.specs import KvCacheSpecs
from ..engine.request import Request
from ..transfer.protocol import Reserve, Slots
from ..transfer.rank_agent import Pages
from ..transfer.rank_coordinator import CommandResult, RankCoordinator, in_rank_order
from .peers import DecodePeer

# Sending a step's pages block by block takes more ranges, and keeps the step out of the CUDA graphs.
_MIN_SECONDS_FOR_BLOCKS = 0.005


def fits(reserve: Reserve, prompt_length: int, specs: KvCacheSpecs) -> bool:
    """Whether the reservation asks, of each layer group in turn, for the last pages that the prompt holds."""
    held = [spec.held_positions(prompt_length) for spec in specs]
    asked = [(slots.group, slots.position + len(slots.pages)) for slots in reserve.slots]
    return asked == [(group, positions.stop) for group, positions in enumerate(held)] and all(
        slots.position >= held[slots.group].start for slots in reserve.slots
    )


class KvWrites:
    def __init__(
        self,
        request: Request,
        reserve: Reserve,
        peer: DecodePeer,
        checksum: bool,
        scheduler: SchedulerInterface,
        shards: RankCoordinator,
        failed: Callable[[str], None],
        settled: Callable[[], None],
    ) -> None:
        self.writes: list[list[int]] = []  # the pages that each write under way owns
        self.landed_bytes, self.busy_s = 0, 0.0
        self._request = request
        self._ticket = reserve.ticket
        self._slots = reserve.slots
        self._peer = peer
        self._checksums: Counter[int] | None = Counter() if checksum else None
        self._scheduler = scheduler
        self._shards = shards
        self._failed = failed
        self._on_settled = settled
        self._blocks = shards.layout.blocks
        self._sent = [0] * len(self._blocks)  # for each, the first position that has not left
        self._ahead = 0, 0

    @property
    def checksums(self) -> list[int] | None:
        return None if self._checksums is None else in_rank_order(self._checksums, self._peer.ranks)

    @property
    def is_slow(self) -> bool:
        """Whether it pays to send the first layers of a step while its later ones compute."""
        chunk = self._scheduler.allocator.pages_for(self._scheduler.config.chunk_tokens)
        pages = sum(min(len(slots.pages), chunk) for slots in self._slots)
        return self._peer.rate.seconds_for(pages * self._peer.page_bytes) >= _MIN_SECONDS_FOR_BLOCKS

    def owned_pages(self) -> Iterator[int]:
        return chain.from_iterable(self.writes)

    def note_blocks(self, tokens: int, blocks: int) -> None:
        """The step in flight has given this many leading blocks the KV of this many tokens."""
        self._ahead = tokens, blocks

    def write(self) -> None:
        """All that is complete and has not left yet."""
        (tokens, blocks), self._ahead = self._ahead, (0, 0)
        self._write_up_to(0, 0)  # first, so that pages from the cache leave whole
        if blocks:
            self._write_up_to(tokens, blocks)

    def _write_up_to(self, tokens: int, blocks: int) -> None:
        ready = [
            max(sent, self._complete_pages(tokens if block < blocks else self._request.num_computed_tokens))
            for block, sent in enumerate(self._sent)
        ]
        spans, self._sent = list(zip(self._sent, ready, strict=True)), ready
        for (first, end), members in groupby(range(len(spans)), spans.__getitem__):
            alike = list(members)
            for slots in self._slots:
                self._write_group(slots, max(first, slots.position), end, (alike[0], alike[-1] + 1))

    def _write_group(self, slots: Slots, first: int, end: int, blocks: tuple[int, int]) -> None:
        if first < end:
            sources = self._scheduler.allocator.group_pages(self._request, slots.group, first, end)
            targets = slots.pages[first - slots.position : end - slots.position]
            self._start(Pages(slots.place_of(first), sources, targets, blocks))

    def _complete_pages(self, tokens: int) -> int:
        whole = tokens >= self._request.prompt_length
        return (
            self._scheduler.allocator.pages_for(tokens)
            if whole
            else tokens // self._scheduler.config.page_size
        )

    def _start(self, pages: Pages) -> None:
        self._scheduler.pool.retain(pages.sources)
        self.writes.append(pages.sources)
        self._peer.rate.begin()
        checksum, settled = self._checksums is not None, partial(self._settled, pages)
        self._shards.write(self._peer.number, self._ticket, pages, checksum, settled, self._failed)

    def _settled(self, pages: Pages, tally: CommandResult) -> None:
        self.writes.remove(pages.sources)
        self._scheduler.pool.release(pages.sources)
        layers = sum(map(len, self._blocks[slice(*pages.blocks)]))
        size = len(pages.sources) * self._peer.page_bytes * layers // self._shards.layout.layers
        stats, landed_bytes = self._scheduler.stats, 0 if tally.error else size
        stats.kv_transfer_bytes_total += landed_bytes
        stats.kv_transfer_ranges_total += tally.ranges
        # A prompt of one token is a health check, whose time shows the link's latency and not its bandwidth.
        measured_bytes = landed_bytes if self._request.prompt_length > 1 else 0
        stats.kv_transfer_seconds_total += (busy_s := self._peer.rate.end(measured_bytes))
        self.landed_bytes += landed_bytes
        self.busy_s += busy_s
        if self._checksums is not None:
            self._checksums.update(tally.checksums)
        self._on_settled()
