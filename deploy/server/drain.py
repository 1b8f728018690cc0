"""Graceful shutdown, shared by workers, the router and the `--mini-lb` proxy."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING

from ..process.signals import Signals

if TYPE_CHECKING:
    from ...common.api.http.drain import Drainer

_FLUSH_TIMEOUT_S = 0.5
_MIN_GRACE_S = 0.1  # This lets a worker tell its routers that the exit is intended.
_POLL_S = 0.02

log = logging.getLogger(__name__)


async def serve_then_drain(
    work: Coroutine[None, None, None],
    signals: Signals,
    drainer: "Drainer",
    unsent_bytes: Callable[[], int],
    grace_s: float,
) -> None:
    """Runs `work` until a signal asks for a drain, and then gives open requests `grace_s` to finish.

    However this ends, even by cancellation, the requests that remain get a well-formed error.
    """

    async def then_flush(shutdown: Coroutine[None, None, None]) -> None:
        await shutdown
        while unsent_bytes():
            await asyncio.sleep(_POLL_S)

    try:
        await signals.until_drain(work)
        log.info("draining, for at most %g s", grace_s)
        try:
            await asyncio.wait_for(then_flush(drainer.drain()), max(grace_s, _MIN_GRACE_S))
            log.info("drained")
        except TimeoutError:
            log.warning("not drained within --shutdown-grace-period-secs %g; stopping", grace_s)
    finally:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(then_flush(drainer.abort_requests()), _FLUSH_TIMEOUT_S)
