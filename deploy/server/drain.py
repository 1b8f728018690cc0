"""How a server that has begun to take requests comes to its end."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING

from ..process.signals import Signals

if TYPE_CHECKING:
    from ...common.api.http.drain import Drainer

LAST_WRITES_S = 0.5
_NOTICE_S = 0.1  # even with no grace period, a worker's routers hear that its end is no fault
_POLL_S = 0.02

log = logging.getLogger(__name__)


async def serve_then_drain(
    work: Coroutine[None, None, None],
    signals: Signals,
    drainer: "Drainer",
    unsent_bytes: Callable[[], int],
    grace_s: float,
) -> None:
    """Runs `work` until a drain is asked for. However this ends, open requests get a well-formed error."""

    async def with_last_writes(ending: Coroutine[None, None, None]) -> None:
        await ending
        while unsent_bytes():
            await asyncio.sleep(_POLL_S)

    try:
        await signals.until_drain(work)
        log.info("draining, for at most %g s", grace_s)
        try:
            await asyncio.wait_for(with_last_writes(drainer.drain()), max(grace_s, _NOTICE_S))
            log.info("drained")
        except TimeoutError:
            log.warning("not drained within --shutdown-grace-period-secs %g; stopping", grace_s)
    finally:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(with_last_writes(drainer.abort_requests()), LAST_WRITES_S)
