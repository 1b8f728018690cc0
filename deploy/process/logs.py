"""Configures logging for every process, as text or as JSON.

A record's `fields` attribute becomes `name=value` pairs in text, and keys in JSON.
"""

import datetime
import json
import logging
import sys

from ...common.config.server import ServerSettings

_PACKAGE = __name__.partition(".")[0]


class _TextFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__(f"%(asctime)s.%(msecs)03d %(levelname)s [{name}] %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Appends the fields as JSON values, so that a request id from a client cannot forge a log line."""
        pairs = (f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(pairs)


class _JsonFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        line = _json_record(record.levelname.lower(), self._name, record.getMessage())
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(settings: ServerSettings, name: str) -> None:
    """Logs to stderr, labelling each line with `name`. Libraries log warnings only, except at level debug."""
    own_level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    is_json = settings.telemetry.log_format == "json"
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter(name) if is_json else _TextFormatter(name))
    level = logging.INFO if own_level == logging.DEBUG else max(own_level, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(is_json)
    # A module that is run with `python -m` logs under the name `__main__`.
    for logger in (_PACKAGE, "__main__"):
        logging.getLogger(logger).setLevel(own_level)


def relayed_as_json(server: str, text: str) -> str:
    """Adds a child's name to one of its JSON log lines. Plain text from a native library is wrapped first."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        line = None
    return json.dumps(
        (line if isinstance(line, dict) else _json_record("info", server, text)) | {"server": server}
    )


def _json_record(level: str, process: str, message: str) -> dict[str, object]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return {"time": now, "level": level, "process": process, "message": message}
