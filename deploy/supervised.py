"""One of `up`'s servers, which is started again at the same address whenever it ends."""

import asyncio
import contextlib
import functools
import socket
import time

from ..common.errors import SetupError
from ..common.settings import ServerSettings
from .child import Child
from .http_server import serving, still_loading
from .listener import local_url
from .reports import Serving
from .up_display import UpDisplay

FIRST_PAUSE_S = 0.25
QUICK_DEATH_S = 60.0  # a server that has served for longer starts with a clean record
MAX_QUICK_DEATHS = 5
_STOP_TIMEOUT_S = 5.0  # longer than a server takes to end its answers and its engine


class Supervised:
    """It keeps a copy of the listener, so that nobody can take the port between two lives."""

    def __init__(
        self, name: str, settings: ServerSettings, listener: socket.socket, note: str, display: UpDisplay
    ) -> None:
        self.name, self.url = name, local_url(settings, listener)
        self._settings, self._listener, self._note, self._display = settings, listener, note, display
        display.step(name, "starting")
        self.child = self._spawn()

    @property
    def whereabouts(self) -> str:
        return f"ready at {self.url} ({self._note}pid {self.child.pid})"

    async def keep_alive(self, ending: asyncio.Task[str]) -> None:
        """For a server that is ready, with its child's `ended`. Returns only by raising, when it gives up."""
        deaths, ready_at = 0, time.monotonic()
        while True:
            cause, has_lasted = await ending, time.monotonic() - ready_at > QUICK_DEATH_S
            await self.child.stop(_STOP_TIMEOUT_S)
            if self.child.status:  # otherwise somebody has asked it to stop
                deaths = 1 if has_lasted else deaths + 1
            elif has_lasted:
                deaths = 0
            if deaths == MAX_QUICK_DEATHS:
                raise SetupError(
                    f"giving up on {self.name}, which has died {deaths} times in a row, each within "
                    f"{QUICK_DEATH_S:g} s of being ready or before; the last time, {cause}"
                )
            pause_s = FIRST_PAUSE_S * 2 ** max(0, deaths - 1)
            self._display.log("up", f"{cause}; restarting it in {pause_s:g} s")
            async with serving(still_loading, self._listener, self._settings, drain=True):
                await asyncio.sleep(pause_s)
            self.child = self._spawn()
            self._display.log("up", f"{self.name}: starting again (pid {self.child.pid})")
            with contextlib.suppress(SetupError):
                await self.child.ready(Serving)
                self._display.log("up", f"{self.name}: {self.whereabouts}")
            ending, ready_at = asyncio.create_task(self.child.ended()), time.monotonic()

    async def drain(self) -> None:
        self._listener.close()
        await self.child.drain()

    async def stop(self) -> None:
        await self.child.stop(_STOP_TIMEOUT_S)

    def _spawn(self) -> Child:
        return Child(
            self.name,
            "server_process",
            self._settings,
            on_progress=functools.partial(self._display.step, self.name),
            on_output=functools.partial(self._display.log, self.name),
            listener=self._listener,
        )
