"""Each log record is exactly one line, whatever it contains."""

import json
import sys

from support.servers.processes import run
from twostroke.deploy.process.logs import relayed_as_json

SCRIPT = """
import logging, sys, warnings
from twostroke.common.config.server import ServerSettings
from twostroke.common.config.telemetry import TelemetrySettings
from twostroke.deploy.process.logs import configure_logging
for form in ("text", "json"):
    configure_logging(ServerSettings(telemetry=TelemetrySettings(log_format=form)), "router")
    logging.getLogger("twostroke.a").info("ended", extra={"fields": {"request_id": "a\\nb"}})
logging.getLogger("library").error("failed", exc_info=KeyError("k"))
warnings.warn("old")
"""


def test_fields_tracebacks_and_warnings_stay_on_their_lines():
    text, *lines = run(command=(sys.executable, "-c", SCRIPT)).stderr.splitlines()
    ended, failed, warned = map(json.loads, lines)
    assert text.endswith(' INFO [router] ended request_id="a\\nb"') and ended["request_id"] == "a\nb"
    assert (failed["level"], failed["exception"]) == ("error", "KeyError: 'k'") and "old" in warned["message"]


def test_up_wraps_a_line_that_is_not_json():
    for text in ("W0105 transfer_engine.cpp:12] no NIC", "5", ""):
        assert (
            json.loads(relayed_as_json("decode-0", text)).items()
            >= {"server": "decode-0", "message": text}.items()
        )
