"""A child process stops when its parent closes the pipe to it."""

import asyncio
import signal
import socket

from twostroke.common.config.router import RouterSettings
from twostroke.deploy.process.child import Child
from twostroke.deploy.process.parent import Serving


def test_a_server_stops_when_its_pipe_closes_although_its_parent_blocks_sigint_as_ray_does():
    async def status_after_stop():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            settings = RouterSettings(mini_lb=True)
            child = Child("router", "server.main", settings, on_progress=print, sockets=[listener])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            await child.ready(Serving)
        finally:
            await child.stop(30)
        return child.status

    assert asyncio.run(status_after_stop()) == 0
