"""What the tiers ask of every rank. Each rank moves its own heads, between pages and slots of one number."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common.distributed.ranks import Ranks
from ...common.net.reactor import Reactor

READERS = 4
WRITERS = 2
_TOPIC = b"tiers"


class CopyCommand(Struct, frozen=True):
    # The first two copy between the device and host memory, and the others use storage.
    kind: Literal["offload", "load", "read", "write", "remove"]
    slots: list[int]  # in host memory
    pages: list[int] = []  # on the device
    hashes: list[bytes] = []  # which name them in storage
    serial: int = 0


class Result(Struct, frozen=True):
    """Nothing touches the order's pages or slots any more."""

    pages: int  # the leading ones that were moved
    error: str = ""  # of the store as a whole
    is_damaged: bool = False  # the next page was, and it has been removed


Start = Callable[
    [CopyCommand, Callable[[Result], None]], None
]  # the result comes later, on the loop's thread


@dataclass
class _Open:
    done: Callable[[Result], None]
    results: list[Result] = field(default_factory=list)


class AllRanks:
    """On rank 0. An order has ended when it has on every rank, and got as far as the least."""

    def __init__(self, own: Start, ranks: Ranks, reactor: Reactor) -> None:
        self._own = own
        self._ranks = ranks
        self._serials = count()
        self._open: dict[int, _Open] = {}
        ranks.listen(reactor, _TOPIC, tuple[int, Result], lambda answer: self._take(*answer))

    def start(self, order: CopyCommand, done: Callable[[Result], None]) -> None:
        order = replace(order, serial=next(self._serials))
        self._open[order.serial] = _Open(done)
        self._ranks.send(_TOPIC, order)
        self._own(order, lambda result: self._take(order.serial, result))

    def _take(self, serial: int, result: Result) -> None:
        results = self._open[serial].results
        results.append(result)
        if len(results) == self._ranks.size:
            pages, error = min(each.pages for each in results), max(each.error for each in results)
            self._open.pop(serial).done(Result(pages, error, any(each.is_damaged for each in results)))


def follow_orders(own: Start, ranks: Ranks, reactor: Reactor) -> None:
    def take(order: CopyCommand) -> None:
        own(order, lambda result: ranks.send(_TOPIC, (order.serial, result)))

    ranks.listen(reactor, _TOPIC, CopyCommand, take)
