"""The interfaces between the engine and the code that moves KV pages into or out of it.

There are two kinds of such code. A `KvConnector` hands requests from one worker to another: it is the
exporter in `prefill/` or the importer in `decode/`. `CacheTiers`, in `engine/hicache/`, keeps pages in host
memory and in storage. The engine calls them through those two protocols. They call the scheduler only
through `SchedulerInterface`, so they never touch its queues.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ..common.protocol.engine import EngineStats, Failure, Logprobs, PackedLogprobs
from .kv_cache.allocator import KvAllocator
from .kv_cache.page_pool import PagePool
from .request import Request
from .scheduler.config import SchedulerConfig
from .scheduler.timing import StageTimer


class PrefillResult(NamedTuple):
    """Everything but KV pages that a decode worker needs from the worker that prefilled a request."""

    first_tokens: list[int]  # one for each sample
    logprobs: Sequence[Logprobs] = ()  # of the first tokens, if the request asks for them
    prompt_logprobs: Sequence[PackedLogprobs] = ()
    cached_tokens: int = 0  # the prompt tokens that were in the prefill worker's prefix cache
    draft_state: bytes = b""  # see `Request.draft_state`


class KvConnector(Protocol):
    """One end of a hand-off. It receives the requests that have a hand-off, before the scheduler does.

    `Exporter` in `prefill/exporter.py` and `Importer` in `decode/importer.py` implement it.
    A worker has no connector if it is not disaggregated, and has both once it has switched roles.
    """

    @property
    def is_idle(self) -> bool:
        """Whether this worker could stop now without failing a hand-off, here or on a peer."""

    def submit(self, request: Request, handoff: Any) -> None:
        """Starts the hand-off of a new request. `handoff` is the `Export` or `Import` of its `Submit`."""

    def refuse(self, handoff: Any, failure: Failure) -> None:
        """Tells the peer that this worker's API rejected the request. A room that is in use is unaffected."""

    def cancel(self, request: Request, failure: Failure | None) -> None:
        """Ends the request's hand-off, if it still has one here. The caller has aborted the request."""

    def admit(self) -> None:
        """Starts the hand-offs that can start. The event loop calls it when pages or rows may be free."""

    def tick(self) -> None:
        """Sends heartbeats, repeats messages and applies time-outs. The event loop calls it periodically."""

    def owned_pages(self) -> Iterator[int]:
        """Yields a page once for each reference that the connector holds, for the audit of the page pool."""


class CacheTiers(Protocol):
    """Keeps KV pages outside the page pool, and can load them back into the prefix cache.

    `HiCacheController` in `hicache/controller.py` implements it.
    """

    def delays_admission(self, request: Request, spare_pages: int) -> bool:
        """Returns whether the next waiting request must not start yet.

        The method may set the request aside with `wait_for_prefetch` while its prefix loads.
        """

    def record_step(self, duration_s: float) -> None:
        """Records how long a step took, to compare the cost of a prefetch with that of recomputing."""

    def discard(self, page_hashes: list[bytes]) -> None:
        """Removes these pages from every tier."""


class SchedulerInterface(Protocol):
    """The part of `Scheduler` that KV connectors and cache tiers may use."""

    @property
    def config(self) -> SchedulerConfig: ...

    @property
    def pool(self) -> PagePool: ...

    @property
    def allocator(self) -> KvAllocator: ...

    @property
    def stats(self) -> EngineStats: ...

    @property
    def stages(self) -> StageTimer: ...

    def add(self, request: Request) -> None:
        """Queues a request whose prompt this worker will prefill."""

    def add_prefilled(self, request: Request, result: PrefillResult) -> None:
        """Queues a request that another worker prefilled, and gives it back its detached pages."""

    def abort(self, request: Request, failure: Failure | None = None) -> None:
        """Ends all samples of a request, wherever they are. The client is told only if there is a failure."""

    def waiting_requests(self) -> list[Request]:
        """Returns the requests that wait for pages and a row. They hold neither."""

    def next_waiting(self) -> Request | None:
        """Returns the waiting request that the scheduler will admit next."""

    def admitted_requests(self) -> list[Request]:
        """Returns the requests that hold pages: those that run, and prefilled ones that wait for a row."""

    def precedes_waiting(self, request: Request) -> bool:
        """Whether a request in the importer's queue goes before the scheduler's waiting requests."""

    def set_blocked_import(self, request: Request | None) -> None:
        """Names the import that is next but does not fit yet, so that no later request takes its pages."""

    def attach_tiers(self, tiers: CacheTiers) -> None:
        """Makes the scheduler consult the cache tiers before it admits a request."""

    def wait_for_prefetch(self, request: Request) -> None:
        """Takes a request out of the waiting queue while the cache tiers load its prefix."""

    def finish_prefetch(self, request: Request, is_loaded: bool = False) -> None:
        """Requeues the request. If its pages are loaded it goes first, before a prefetch can evict them."""

    def num_waiting_for_prefetch(self) -> int: ...
