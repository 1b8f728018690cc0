"""The one log format of every process."""

import logging
import sys

_PACKAGE = __name__.partition(".")[0]


def configure_logging(level: str, name: str) -> None:
    """Logs to stderr. `name` says which process wrote a line; libraries stay at warnings unless debugging."""
    ours = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(
        stream=sys.stderr,
        format=f"%(asctime)s.%(msecs)03d %(levelname)s [{name}] %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.INFO if ours == logging.DEBUG else max(ours, logging.WARNING),
        force=True,
    )
    # A module that is run with `python -m` logs under the name `__main__`.
    for logger in (_PACKAGE, "__main__"):
        logging.getLogger(logger).setLevel(ours)
