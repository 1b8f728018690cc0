"""`up` replaces a server that has frozen, and none that is only slow."""

import asyncio
import itertools
import os
import signal
import socket
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.router import RouterSettings, WorkerUrl
from twostroke.deploy.process.parent import Serving
from twostroke.deploy.up.launcher import _router_settings
from twostroke.deploy.up.probes import until_frozen
from twostroke.deploy.up.settings import UpSettings
from twostroke.deploy.up.supervisor import SupervisedServer

LIMIT_S = 0.5


async def failing():
    return 503


async def passing():
    return 200


async def silent():
    await asyncio.Event().wait()


async def late():
    await asyncio.sleep(LIMIT_S / 5)
    return 200


async def after_we_were_stopped():
    time.sleep(2 * LIMIT_S)  # the watcher is on this loop too
    return 503


@pytest.mark.parametrize(
    ("survived", "last"),
    [
        ([], silent),
        ([failing, failing, passing] * 6 + [late, after_we_were_stopped, passing], failing),
    ],
)
def test_a_server_is_frozen_only_after_the_whole_limit_without_a_passing_probe(survived, last):
    answers, given = itertools.chain(survived, itertools.repeat(last)), []

    async def health(_):
        given.append(next(answers))
        return web.Response(status=await given[-1]())

    async def watch():
        (app := web.Application()).router.add_get("/health", health)
        async with Server(app, handler_cancellation=True) as server:
            return await until_frozen("it", str(server.make_url("")), LIMIT_S)

    assert asyncio.run(watch()) == "it is frozen: its /health has not passed for 0.5 s"
    assert given[: len(survived)] == survived


def test_a_frozen_server_is_killed_and_its_replacement_is_not_probed_while_it_loads(monkeypatch):
    monkeypatch.setattr("twostroke.deploy.up.supervisor.STOP_TIMEOUT_S", 0.1)
    lines = asyncio.Queue()
    display = SimpleNamespace(step=print, log=lambda name, line: name == "up" and lines.put_nowait(line))

    async def freeze():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = SupervisedServer("router", RouterSettings(mini_lb=True), listener, "", display)
            await (first := server.child).ready(Serving)
            os.kill(first.pid, signal.SIGSTOP)
            keeping = asyncio.create_task(server.keep_alive(0.05))  # far less than a start takes
            try:
                return [await lines.get() for _ in range(3)], first.status
            finally:
                keeping.cancel()
                await server.stop()

    (ended, started, ready), status = asyncio.run(freeze())
    assert ended == "router is frozen: its /health has not passed for 0.05 s; restarting it in 0.25 s"
    assert "starting again" in started and "ready at" in ready and status == -signal.SIGKILL


def test_the_router_is_told_when_a_frozen_worker_is_restarted():
    settings = UpSettings(engine=EngineSettings(model_path="m"), watchdog_timeout=77)
    urls = {"prefill": [], "null": [WorkerUrl(url="http://127.0.0.1:1")]}
    assert _router_settings(settings, urls).frozen_after_s == 77


def test_the_freeze_limit_is_the_longer_of_the_watchdog_and_health_check_timeouts():
    def limit_s(**flags):
        return UpSettings(engine=EngineSettings(model_path="m"), **flags).frozen_after_s

    assert [limit_s(), limit_s(watchdog_timeout=1), limit_s(health_check_timeout_secs=400)] == [300, 5, 400]
