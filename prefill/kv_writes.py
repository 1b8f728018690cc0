"""Writes one request's KV pages to the decode worker, as the prefill produces them.

The exporter makes a `KvWrites` for each hand-off and calls `write` after each of the request's steps. On a
slow link it also calls during a step, so that the first layer slices are sent while the later ones run.

Every step overwrites a recurrent state, so its pages are sent only after the prompt's last token. The request
computes nothing further on this worker.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

from ..engine.handoff import SchedulerInterface
from ..engine.kv_cache.specs import KvCacheSpecs
from ..engine.request import Request
from ..transfer.protocol import Reserve, Slots
from ..transfer.rank_agent import Pages
from ..transfer.rank_coordinator import CommandResult, RankCoordinator, in_rank_order
from ..transfer.reshard import contents_of_write
from .peers import DecodePeer

# Sending slice by slice takes more byte ranges, and keeps the step out of the CUDA graphs. It is worth that
# only if sending one prefill chunk takes at least this long.
_MIN_SECONDS_FOR_SLICES = 0.005


def is_valid_reservation(reserve: Reserve, prompt_length: int, specs: KvCacheSpecs) -> bool:
    """Whether the reservation asks, of each layer group in turn, for the last pages that the prompt holds.

    It must ask for the whole of a recurrent state.
    """
    held = [spec.held_positions(prompt_length) for spec in specs]
    asked = [(slots.group, slots.position + len(slots.pages)) for slots in reserve.slots]
    return (
        asked == [(group, positions.stop) for group, positions in enumerate(held)]
        and all(slots.position >= held[slots.group].start for slots in reserve.slots)
        and not any(reserve.slots[group].position for group in specs.state_groups)
    )


@dataclass(eq=False)
class KvWrites:
    """The writes of one hand-off.

    Each write holds a reference to its source pages until it has settled, which means that it is no longer in
    flight, whether it succeeded or failed.
    """

    request: Request
    reserve: Reserve
    peer: DecodePeer
    has_checksums: bool
    scheduler: SchedulerInterface
    ranks: RankCoordinator
    on_failed: Callable[[str], None]
    on_settled: Callable[[], None]  # is called after each write, whether or not it succeeded

    def __post_init__(self) -> None:
        self.writes: list[list[int]] = []  # the source pages of each write in flight
        self.landed_bytes, self.busy_s = 0, 0.0
        self._checksums: Counter[int] = Counter()  # by decode rank
        self._slices = self.ranks.layout.layer_slices
        self._num_sent = [0] * len(self._slices)  # for each slice, the first position that is still unsent
        self._step_progress = 0, 0

    @property
    def checksums(self) -> list[int] | None:
        """The checksum of what each decode rank has been sent, if the hand-off uses checksums."""
        return in_rank_order(self._checksums, self.peer.ranks) if self.has_checksums else None

    @property
    def is_slow(self) -> bool:
        """Whether the link is slow enough to send a step's first layers while its later ones run."""
        chunk = self.scheduler.allocator.pages_for(self.scheduler.config.chunk_tokens)
        size = sum(self._bytes_of(slots.group, min(len(slots.pages), chunk)) for slots in self.reserve.slots)
        return self.peer.rate.seconds_for(size) >= _MIN_SECONDS_FOR_SLICES

    def owned_pages(self) -> Iterator[int]:
        return chain.from_iterable(self.writes)

    def on_layer_slices(self, tokens: int, slices: int) -> None:
        """Records that the running step has written the KV of `tokens` in the first `slices` slices."""
        self._step_progress = tokens, slices

    def write(self) -> None:
        """Starts writing all the KV that is complete and has not been sent yet."""
        (tokens, slices), self._step_progress = self._step_progress, (0, 0)
        self._write_up_to(0, 0)  # This goes first, so that pages from the prefix cache are sent whole.
        if slices:
            self._write_up_to(tokens, slices)

    def _write_up_to(self, tokens: int, slices: int) -> None:
        """Sends the first `slices` slices up to `tokens`, and the others up to the computed tokens."""
        ready = [
            max(
                sent,
                self._complete_pages(tokens if layer_slice < slices else self.request.num_computed_tokens),
            )
            for layer_slice, sent in enumerate(self._num_sent)
        ]
        spans, self._num_sent = list(zip(self._num_sent, ready, strict=True)), ready
        state_groups = self.scheduler.config.kv_specs.state_groups
        prompt_end = self._complete_pages(self.request.prompt_length)
        # Neighbouring slices that need the same positions share one write.
        for (first, end), members in groupby(range(len(spans)), spans.__getitem__):
            alike = list(members)
            for slots in self.reserve.slots:
                if slots.group in state_groups:
                    if first < end == prompt_end:
                        self._start_write(slots, 0, len(slots.pages), (alike[0], alike[-1] + 1))
                elif (start := max(first, slots.position)) < end:
                    self._start_write(slots, start, end, (alike[0], alike[-1] + 1))

    def _complete_pages(self, tokens: int) -> int:
        """A partly full page is complete only at the end of the prompt."""
        size = self.scheduler.config.page_size
        return -(-tokens // size) if tokens >= self.request.prompt_length else tokens // size

    def _bytes_of(self, group: int, num_pages: int) -> int:
        """Returns the bytes that so many of a group's pages bring to all of the peer's ranks."""
        return num_pages * self.ranks.layout.used_bytes(group, self.peer.tp_size)

    def _start_write(self, slots: Slots, first: int, end: int, slices: tuple[int, int]) -> None:
        sources = self.scheduler.allocator.group_pages(self.request, slots.group, first, end)
        targets = slots.pages[first - slots.position : end - slots.position]
        pages = Pages(slots.group, slots.place_of(first), sources, targets, slices)
        self.scheduler.pool.retain(sources)
        self.writes.append(sources)
        self.peer.rate.begin()
        ticket, on_settled = self.reserve.ticket, partial(self._on_write_settled, pages)
        self.ranks.write(self.peer.number, ticket, pages, self.has_checksums, on_settled, self.on_failed)

    def _on_write_settled(self, pages: Pages, result: CommandResult) -> None:
        self.writes.remove(pages.sources)
        self.scheduler.pool.release(pages.sources)
        size = len(pages.sources) * sum(
            sum(map(len, slices)) * self.ranks.layout.layer_bytes(index, self.peer.tp_size)
            for index, slices in contents_of_write(self.ranks.layout, pages.group, pages.slices)
        )
        stats, landed_bytes = self.scheduler.stats, 0 if result.error else size
        stats.kv_transfer_bytes_total += landed_bytes
        stats.kv_transfer_ranges_total += result.ranges
        # A prompt of one token is a health check, whose time shows the link's latency and not its bandwidth.
        measured_bytes = landed_bytes if self.request.prompt_length > 1 else 0
        stats.kv_transfer_seconds_total += (busy_s := self.peer.rate.end(measured_bytes))
        self.landed_bytes += landed_bytes
        self.busy_s += busy_s
        self._checksums.update(result.checksums)
        self.on_settled()
