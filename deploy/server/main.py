"""The entry point of the HTTP process: a router, or a worker's API server, whose engines are child processes.

The command line calls `run_server`. `up` instead starts this module as a `Child`, with the arguments `NAME
LISTENER_FD [START_FD [LINK_FD]] REPORT_FD`. A router with a start socket answers 503 until `up` has tested
the hand-off and closed the other end. The link socket connects the router of `up --ray` to its launcher.
"""

import asyncio
import functools
import gc
import importlib
import logging
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from ...common.api.text.tokenizer_path import refuse_absent_folder
from ...common.config.api import read_api_options
from ...common.config.router import RouterSettings
from ...common.config.server import WorkerSettings
from ...common.net.address import PortRange
from ...common.net.http_client import Origin
from ...common.orphans import signal_when_orphaned
from ...common.protocol.registration import stay_registered
from ...common.protocol.worker_info import WorkerInfo
from ..process.child import unless_one_exits
from ..process.environment import read_cluster_keys
from ..process.imports import importing
from ..process.logs import configure_logging
from ..process.parent import Fatal, Parent, Progress, Report, Serving
from ..process.signals import Signals, in_thread, run_and_exit
from ..up.probes import wait_until_ready
from .drain import serve_then_drain
from .http import serving, still_loading
from .listener import local_host, local_url
from .replicas import EngineProcesses

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

Reporter = Callable[[Report], None]


def run_server(
    settings: WorkerSettings | RouterSettings,
    listener: socket.socket,
    fail: Callable[[str], None],
    report: Reporter = lambda _: None,
    start_socket: socket.socket | None = None,
    link: socket.socket | None = None,
) -> NoReturn:
    """Runs the server that the settings describe, and exits the process when it stops.

    `fail` receives the message of a `SetupError`, and `report` receives start-up progress for the parent.
    """
    port = listener.getsockname()[1]
    settings = replace(settings, port=PortRange(port, port))
    if isinstance(settings, RouterSettings):
        configure_logging(settings, "router")
        run = _run_proxy if settings.mini_lb else functools.partial(_run_router, start_socket, link)
        run_and_exit(functools.partial(run, settings, listener, report), fail)
    mode = settings.disaggregation_mode
    configure_logging(settings, "serve" if mode == "null" else mode)
    if settings.engine.node_rank:
        from .follower_host import run_follower_host

        run_and_exit(functools.partial(run_follower_host, settings, listener), fail)
    run_and_exit(functools.partial(_run_worker, settings, listener, report), fail)


async def _run_router(
    start_socket: socket.socket | None,
    link: socket.socket | None,
    settings: RouterSettings,
    listener: socket.socket,
    report: Reporter,
    signals: Signals,
) -> None:
    from ...common.api.text.tokenizer import keep_torch_out

    keep_torch_out()
    from ...router.app import create_router_app

    app = create_router_app(settings, read_cluster_keys(), link)
    async with serving(still_loading, listener, settings, drain=True):
        # The first worker names the tokenizer, but the slow import for it can happen now.
        with importing():
            await in_thread(lambda: importlib.import_module("transformers.models.auto.tokenization_auto"))
        if start_socket:
            await in_thread(lambda: start_socket.recv(1))
    async with serving(app, listener, settings) as unsent:
        work = _report_serving("listening", local_url(settings, listener), report)
        await serve_then_drain(work, signals, app.state.drainer, unsent, settings.shutdown_grace_period_secs)


async def _run_proxy(
    settings: RouterSettings, listener: socket.socket, report: Reporter, signals: Signals
) -> None:
    """Runs `router --mini-lb`."""
    from ...router.mini_lb.app import DRAINER, create_proxy_app
    from .mini_lb import serving_proxy

    app = create_proxy_app(settings, read_cluster_keys())
    async with serving_proxy(app, listener, settings) as unsent:
        work = _report_serving("listening", local_url(settings, listener), report)
        await serve_then_drain(work, signals, app[DRAINER], unsent, settings.shutdown_grace_period_secs)


async def _run_worker(
    settings: WorkerSettings, listener: socket.socket, report: Reporter, signals: Signals
) -> None:
    """Runs a worker's API server. It answers 503 while the engines load, and stops if one of them exits."""

    def on_progress(text: str) -> None:
        logger.info("%s", text)
        report(Progress(text))

    if settings.pdlb_url:
        Origin.parse(settings.pdlb_url, "--pdlb-url")  # A bad URL fails before the model loads.
    engines, url = EngineProcesses(on_progress), local_url(settings, listener)

    async def serve(info: WorkerInfo) -> None:
        await wait_until_ready(url, settings)
        await _report_serving("ready", url, report)
        if settings.pdlb_url:
            await stay_registered(settings, info, read_cluster_keys())
        await asyncio.Event().wait()

    try:
        async with serving(still_loading, listener, settings, drain=True):
            app, infos = await _load_worker(settings, engines)
        async with serving(app, listener, settings) as unsent:
            work = unless_one_exits(engines.exits, serve(infos[0]))
            grace_s = settings.shutdown_grace_period_secs
            await serve_then_drain(work, signals, app.state.drainer, unsent, grace_s)
        for exited in engines.exits:
            if exited.done():
                logger.warning("during the drain, %s", exited.result())
    finally:
        await engines.stop()


async def _load_worker(
    settings: WorkerSettings, engines: EngineProcesses
) -> "tuple[FastAPI, list[WorkerInfo]]":
    """Starts the engines, loads the API and the tokenizer meanwhile, and returns the app and engine infos."""
    if settings.tokenizer_path:
        refuse_absent_folder(settings.tokenizer_path)
    await engines.start(settings)
    folder = await in_thread(lambda: _find_model(settings.engine.model_path))
    ports = settings.disaggregation_bootstrap_port
    options = await in_thread(lambda: read_api_options(settings.api, folder, ports))
    api = in_thread(lambda: _load_api(settings))
    started = asyncio.ensure_future(engines.ready())
    try:
        # A folder without a model fails both the engine and the tokenizer, and the engine's error is clearer.
        # So the engine is awaited first, unless the tokenizer has its own path.
        await (asyncio.gather(started, api) if settings.tokenizer_path else started)
        infos = [msgspec.structs.replace(info, api=options) for info in started.result()]
        return (await api)(infos, local_host(settings.host)), infos
    finally:
        # Cancelling also keeps asyncio from logging the failure that was not reported.
        started.cancel()
        api.cancel()


def _find_model(name: str) -> Path:
    """Returns the model's folder. This reports a wrong name seconds before the engine has imported torch."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from ...engine.loader.hub import model_folder

    disable_progress_bars()
    return model_folder(name, with_weights=False)


@importing()
def _load_api(settings: WorkerSettings) -> "Callable[[list[WorkerInfo], str], FastAPI]":
    """Imports the API and loads the tokenizer. Returns a function that creates the app."""
    from ...common.api.text.tokenizer import keep_torch_out, load_tokenizer

    keep_torch_out()
    from ...common.api.worker.app import create_worker_app

    tokenizer = load_tokenizer(settings.tokenizer_path or settings.engine.model_path)
    keys = read_cluster_keys()
    return functools.partial(create_worker_app, tokenizer=tokenizer, cluster_keys=keys, settings=settings)


async def _report_serving(state: str, url: str, report: Reporter) -> None:
    gc.freeze()  # A full collection over all imported modules would cause an ITL spike in every request.
    logger.info("%s at %s", state, url)
    report(Serving())


def main() -> None:
    name, *socket_fds, report_fd = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to clean up yet.
    signal_when_orphaned(signal.SIGCONT)  # A suspended orphan must resume to see its stdin close.
    parent = Parent(int(report_fd), signal.SIGINT)
    kind: type[RouterSettings | WorkerSettings] = RouterSettings if name == "router" else WorkerSettings
    settings = msgspec.json.decode(parent.settings_json, type=kind)
    listener, *others = (socket.socket(fileno=int(fd)) for fd in socket_fds)
    run_server(settings, listener, lambda message: parent.report(Fatal(message)), parent.report, *others)


if __name__ == "__main__":
    main()
