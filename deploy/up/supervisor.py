"""Supervises one server of `up`, and restarts it at the same address whenever it exits or freezes."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Sequence

from ...common.config.server import ServerSettings
from ...common.errors import SetupError
from ..process.child import STOP_TIMEOUT_S, Child
from ..process.parent import Serving
from ..process.signals import first_of
from ..server.http import serving, still_loading
from ..server.listener import local_url
from .display import UpDisplay
from .probes import until_frozen

INITIAL_BACKOFF_S = 0.25
MAX_BACKOFF_S = 30.0
STABLE_AFTER_S = 60.0  # A server that has been ready for this long has its crash count reset.
MAX_CONSECUTIVE_CRASHES = 5


class RestartBackoff:
    """Counts a server's consecutive crashes, and derives an exponential delay before its next start."""

    def __init__(self) -> None:
        self.crashes = 0
        self._ready_at: float | None = None

    def on_ready(self) -> None:
        self._ready_at = time.monotonic()

    def on_exit(self, *, was_requested: bool) -> float:
        """Returns the seconds to wait before the next start. A requested exit does not count as a crash."""
        if self._ready_at is not None and time.monotonic() - self._ready_at > STABLE_AFTER_S:
            self.crashes = 0
        self.crashes += not was_requested
        self._ready_at = None
        return min(INITIAL_BACKOFF_S * 2.0 ** min(max(0, self.crashes - 1), 16), MAX_BACKOFF_S)


class SupervisedServer:
    """A router or a worker that runs as a child process. The constructor starts it.

    This object keeps the listening socket open, so no other program can take the port during a restart.
    """

    def __init__(
        self,
        name: str,
        settings: ServerSettings,
        listener: socket.socket,
        note: str,
        display: UpDisplay,
        extra_sockets: Sequence[socket.socket] = (),
    ) -> None:
        self.name, self.url = name, local_url(settings, listener)
        self._settings, self._listener, self._note, self._display = settings, listener, note, display
        self._sockets = [listener, *extra_sockets]
        display.step(name, "starting")
        self.child = self._spawn()
        self.first_exit = asyncio.create_task(self.child.ended())

    @property
    def ready_text(self) -> str:
        return f"ready at {self.url} ({self._note}pid {self.child.pid})"

    async def keep_alive(self, frozen_after_s: float) -> None:
        """Restarts the server, which must be ready, whenever it exits or freezes.

        It never returns, and raises `SetupError` after `MAX_CONSECUTIVE_CRASHES` crashes.
        """
        backoff, exited = RestartBackoff(), self.first_exit
        backoff.on_ready()

        async def ended() -> tuple[str, bool]:
            return await asyncio.shield(exited), False

        async def frozen() -> tuple[str, bool]:
            return await until_frozen(self.name, self.url, frozen_after_s), True

        while True:
            cause, is_frozen = await first_of(ended(), frozen())
            await self.stop()
            delay_s = backoff.on_exit(was_requested=not (is_frozen or self.child.status))
            if backoff.crashes == MAX_CONSECUTIVE_CRASHES:
                raise SetupError(
                    f"giving up on {self.name}, which has died {backoff.crashes} times in a row, each within "
                    f"{STABLE_AFTER_S:g} s of being ready or before; the last time, {cause}"
                )
            self._display.log("up", f"{cause}; restarting it in {delay_s:g} s")
            async with serving(still_loading, self._listener, self._settings, drain=True):
                await asyncio.sleep(delay_s)
            self.child = self._spawn()
            self._display.log("up", f"{self.name}: starting again (pid {self.child.pid})")
            with contextlib.suppress(SetupError):
                await self.child.ready(Serving)
                backoff.on_ready()
                self._display.log("up", f"{self.name}: {self.ready_text}")
            exited = asyncio.create_task(self.child.ended())

    async def drain(self) -> None:
        self._listener.close()
        await self.child.drain()

    async def stop(self) -> None:
        await self.child.stop(STOP_TIMEOUT_S)

    def _spawn(self) -> Child:
        return Child(
            self.name,
            "server.main",
            self._settings,
            on_progress=functools.partial(self._display.step, self.name),
            on_output=functools.partial(self._display.log, self.name),
            sockets=self._sockets,
        )
