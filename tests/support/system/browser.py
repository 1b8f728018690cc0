"""Drives headless Chromium over its DevTools pipe. Start it inside a private network namespace."""

import base64
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import tempfile

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-extensions --disable-dev-shm-usage --hide-scrollbars
    --remote-debugging-pipe""".split()  # noqa: SIM905


class Page:
    """One browser tab. `events` holds the DevTools events since the last `open`."""

    def __init__(self, pipe):
        self.events = []
        self._pipe, self._unread, self._serials, self._session = pipe, b"", itertools.count(1), {}
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": next(self._serials), "method": method, "params": params} | self._session
        self._pipe.sendall(json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != message["id"]:
            pass
        assert "result" in reply, reply
        return reply["result"]

    def open(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        while not self.seen("Page.loadEventFired") or self.evaluate("location.href") != url:
            self._read()

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """Returns the text of each visible element that matches the CSS selector."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter((it) => it.checkVisibility()).map((it) => it.innerText)")

    def enter(self, selector, text):
        """Types into a field, and presses Enter."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def resize(self, width, height):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def seen(self, method):
        """Returns the parameters of each event of this kind."""
        return [event["params"] for event in self.events if event["method"] == method]

    def _read(self):
        while b"\0" not in self._unread:
            data = self._pipe.recv(2**16)
            assert data, "Chromium has ended"
            self._unread += data
        frame, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(frame)):
            self.events.append(message)
        return message


@contextlib.contextmanager
def chromium():
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and writes to 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4<&0 </dev/null', "sh", *flags]
        process = subprocess.Popen(command, stdin=theirs, start_new_session=True)
        theirs.close()
        try:
            yield Page(ours)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
