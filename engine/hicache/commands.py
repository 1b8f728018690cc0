"""The copy commands that the HiCache controller on rank 0 sends to every rank, and their results.

A *page* is in the device's KV pool and a *slot* is in host memory. All ranks use the same page and slot
numbers, and each rank's `CopyWorker` moves that rank's own KV heads.
"""

from collections.abc import Callable
from itertools import count
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common.distributed.ranks import Ranks
from ...common.net.reactor import Reactor

NUM_READERS = 4  # storage reads that can be in flight at once
NUM_WRITERS = 2  # the same for writes and removals
_TOPIC = b"tiers"


class CopyCommand(Struct, frozen=True):
    """A batch of pages to move.

    `offload` copies from the device to host memory, and `load` copies back. `write` copies from host memory
    to storage, `read` copies back, and `remove` deletes from storage.
    """

    kind: Literal["offload", "load", "read", "write", "remove"]
    slots: list[int]
    pages: list[int] = []
    hashes: list[bytes] = []  # the names of the pages in storage
    serial: int = 0


class CopyResult(Struct, frozen=True):
    """How a command ended. Nothing touches its pages or slots any more."""

    num_pages: int  # how many of the leading pages were moved
    error: str = ""  # a failure of the storage back end as a whole
    is_damaged: bool = False  # the next page was damaged, and has been removed from storage


OnCopied = Callable[[CopyResult], None]  # is called later, on the event loop's thread
StartCopy = Callable[[CopyCommand, OnCopied], None]


class CopyBroadcaster:
    """Runs each command on all ranks, from rank 0, and merges their results.

    A command has ended when it has ended on every rank, and a page counts as moved only if all have moved it.
    """

    def __init__(self, start_local: StartCopy, ranks: Ranks, reactor: Reactor) -> None:
        self._start_local = start_local
        self._ranks = ranks
        self._serials = count()
        self._in_flight: dict[int, tuple[OnCopied, list[CopyResult]]] = {}
        ranks.listen(reactor, _TOPIC, tuple[int, CopyResult], lambda reply: self._on_result(*reply))

    def start(self, command: CopyCommand, on_copied: OnCopied) -> None:
        command = replace(command, serial=next(self._serials))
        self._in_flight[command.serial] = on_copied, []
        self._ranks.send(_TOPIC, command)
        self._start_local(command, lambda result: self._on_result(command.serial, result))

    def _on_result(self, serial: int, result: CopyResult) -> None:
        on_copied, results = self._in_flight[serial]
        results.append(result)
        if len(results) == self._ranks.size:
            del self._in_flight[serial]
            num_pages, error = min(each.num_pages for each in results), max(each.error for each in results)
            on_copied(CopyResult(num_pages, error, any(each.is_damaged for each in results)))


def follow_commands(start_local: StartCopy, ranks: Ranks, reactor: Reactor) -> None:
    """Makes a rank other than 0 run the commands that it receives, and send their results back."""

    def on_command(command: CopyCommand) -> None:
        start_local(command, lambda result: ranks.send(_TOPIC, (command.serial, result)))

    ranks.listen(reactor, _TOPIC, CopyCommand, on_command)
