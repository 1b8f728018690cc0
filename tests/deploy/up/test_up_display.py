"""The start-up display and the relayed log of `up`."""

import io
import sys

import pytest
from rich.text import Text

from twostroke.deploy.up.display import UpDisplay


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_a_narrow_terminal_truncates_no_column(columns, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with UpDisplay() as display:
        text = "ready at http://127.0.0.1:41219 (1 CPU thread(s), 17% of memory, tcp, pid 14338)"
        display.step("prefill-0", text, done=True)
    shown = Text.from_ansi(terminal.getvalue()).plain
    for part in ("✓ prefill-0 0:00:0", "http://127.0.0.1:41219", "14338)"):
        assert part in shown


def test_a_worker_that_starts_later_is_shown_on_a_terminal_too(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with UpDisplay() as display:
        display.step("decode-0", "ready", done=True)
    display.step("decode-1", "ready", done=True)
    assert terminal.getvalue().endswith("decode-1: ready\n")


def test_mute_drops_a_line_that_is_logged_while_the_last_line_is_written(monkeypatch):
    class Interrupted(io.StringIO):
        def write(self, text):
            super().write(text)
            if text.startswith("up"):
                display.log("router", "a worker has gone")

    monkeypatch.setattr(sys, "stderr", stderr := Interrupted())
    (display := UpDisplay()).mute("draining")
    assert stderr.getvalue() == "up | draining\n"
