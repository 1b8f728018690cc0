"""The process that launches kernels. A worker runs `python -m twostroke.deploy.engine_process REPORT_FD`."""

import gc
import logging
import os
import signal
import sys

import msgspec

from ..common.errors import SetupError
from ..common.settings import WorkerSettings
from .cluster_key import read_trust
from .lifetime import allow_many_connections
from .logs import configure_logging
from .parent import Parent
from .reports import EngineReady, Fatal, Progress

log = logging.getLogger(__name__)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Parent(int(sys.argv[1]))
    settings = msgspec.json.decode(parent.settings_json, type=WorkerSettings)
    mode = settings.disaggregation_mode
    configure_logging(settings.log_level, "engine" if mode == "null" else f"{mode} engine")
    allow_many_connections()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from .engine_wiring import assemble  # slow, and the parent may end meanwhile

        loop, info = assemble(settings, read_trust(), lambda text: parent.report(Progress(text)))
        gc.freeze()  # a full collection over all that was imported would show as a gap in every stream
        parent.report(EngineReady(info))
        loop.run()
    except SetupError as error:
        parent.report(Fatal(str(error)))
    except Exception:
        log.exception("the engine failed")
    os._exit(1)  # a normal exit would wait for the step that is running


if __name__ == "__main__":
    main()
