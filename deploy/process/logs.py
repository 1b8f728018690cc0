"""The log of every process, as text or as JSON. A record's `fields` become keys, or `name=value` pairs."""

import datetime
import json
import logging
import sys

from ...common.config.server import ServerSettings

_PACKAGE = __name__.partition(".")[0]


class _Text(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__(f"%(asctime)s.%(msecs)03d %(levelname)s [{name}] %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Values are quoted, so that a client's own id cannot forge a line."""
        pairs = (f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        line = _line(record.levelname.lower(), self._name, record.getMessage())
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(settings: ServerSettings, name: str) -> None:
    """Logs to stderr. `name` says which process wrote a line; libraries stay at warnings unless debugging."""
    ours = logging.getLevelNamesMapping()[settings.log_level.upper()]
    is_json = settings.telemetry.log_format == "json"
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(name) if is_json else _Text(name))
    level = logging.INFO if ours == logging.DEBUG else max(ours, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(is_json)
    # A module that is run with `python -m` logs under the name `__main__`.
    for logger in (_PACKAGE, "__main__"):
        logging.getLogger(logger).setLevel(ours)


def relayed_as_json(server: str, text: str) -> str:
    """A child's line, with the child's name. Native libraries write plain text, which is wrapped."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        line = None
    return json.dumps((line if isinstance(line, dict) else _line("info", server, text)) | {"server": server})


def _line(level: str, process: str, message: str) -> dict[str, object]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return {"time": now, "level": level, "process": process, "message": message}
