"""The entry point of an engine process: `python -m twostroke.deploy.worker.main REPORT_FD [RANK]`.

The worker's API process starts it for the first rank of a host, and that rank starts the others with `RANK`.
It reads its settings from stdin, and reports progress and errors to the API process on `REPORT_FD`.
"""

import gc
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

import msgspec

from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ...common.orphans import signal_when_orphaned
from ...common.protocol.engine import GRAMMAR_STACK_BYTES
from ...common.protocol.worker_info import WorkerInfo
from ..process.environment import read_cluster_keys
from ..process.imports import importing
from ..process.logs import configure_logging
from ..process.parent import EngineReady, Fatal, Following, Parent, Progress
from ..process.signals import allow_many_connections
from .ranks import first_rank, meet_ranks

log = logging.getLogger(__name__)


def main() -> None:
    # A service manager signals every process, but only the parent knows when the worker has drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal_when_orphaned(signal.SIGKILL)  # SIGKILL also ends an orphan that is stopped or stuck.
    report_fd, *given_rank = map(int, sys.argv[1:])
    parent = Parent(report_fd)
    settings = msgspec.json.decode(parent.settings_json, type=WorkerSettings)
    mode, rank = settings.disaggregation_mode, given_rank[0] if given_rank else first_rank(settings)
    name = f"rank {rank}" if rank else "engine"
    configure_logging(settings, name if mode == "null" else f"{mode} {name}")
    allow_many_connections()
    threading.stack_size(GRAMMAR_STACK_BYTES)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    def progress(text: str) -> None:
        if not given_rank:
            parent.report(Progress(text))

    def fail(message: str) -> NoReturn:
        parent.report(Fatal(message))
        os._exit(1)  # A normal exit would wait for the running step.

    try:
        cluster_keys = read_cluster_keys()
        ranks = meet_ranks(settings, rank, report_fd, cluster_keys, fail, progress)
        with importing():
            from .start_rank import start_rank  # This slow import must follow the orphan watch.

        run, info = start_rank(settings, ranks, cluster_keys, progress, fail)
        gc.freeze()  # A full collection over all imported objects would be an ITL spike for every request.
        # This is also a barrier, which makes `EngineReady` mean that all ranks are ready.
        infos = [each for each in ranks.worker.gather(info, WorkerInfo | None) if each]
        if not given_rank:
            parent.report(Following() if rank else EngineReady(infos))
        run()
    except SetupError as error:
        fail(str(error))
    except Exception:
        log.exception("the engine failed")
    os._exit(1)


if __name__ == "__main__":
    main()
