"""What `up` shows: a live row for each process on a terminal, plain lines elsewhere, and then the address."""

import json
import shlex
import sys
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from ...common.config.server import API_KEY_VARIABLE
from ..process.logs import relayed_as_json


class UpDisplay:
    """Safe to call from any thread."""

    def __init__(self, *, logs_json: bool = False) -> None:
        self._logs_json = logs_json
        console = Console()
        self._live = console.is_interactive and sys.stdout.isatty()
        self._rows: dict[str, TaskID] = {}
        self._muted = False
        self._progress = Progress(
            SpinnerColumn(finished_text="[green]✓", table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", style="bold"),
            TimeElapsedColumn(table_column=Column(no_wrap=True)),
            # Only this column may wrap, so that a narrow terminal cuts nothing off the others.
            TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="fold")),
            console=console,
            redirect_stderr=sys.stderr.isatty(),  # keeps log lines above the rows
        )

    def __enter__(self) -> Self:
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._live:
            self._progress.stop()
            self._live = False  # workers that start later get plain lines

    def step(self, name: str, text: str, *, done: bool = False) -> None:
        if self._live:
            if name not in self._rows:
                self._rows[name] = self._progress.add_task(name, total=1, text=text)
            self._progress.update(self._rows[name], text=text, completed=int(done))
        elif not self._muted:
            sys.stdout.write(f"{name}: {text}\n")
            sys.stdout.flush()

    def log(self, name: str, line: str) -> None:
        if not self._muted:
            self._write(name, line)

    def mute(self, last_line: str | None = None) -> None:
        """While the cluster stops, its processes complain that their peers have gone."""
        self._muted = True  # first, since other threads run during a write
        if last_line:
            self._write("up", last_line)

    def _write(self, name: str, line: str) -> None:
        sys.stderr.write((relayed_as_json(name, line) if self._logs_json else f"{name} | {line}") + "\n")


def invitation(url: str, model: str, *, needs_key: bool = False) -> str:
    """The address, and a request that a shell can run as it stands."""
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = f'  -H "Authorization: Bearer ${API_KEY_VARIABLE}" \\\n' if needs_key else ""
    return (
        f"\nServing {model} at {url}\n"
        f"Watch it at {url}/status\n"
        "Ctrl-C stops the cluster. Try it:\n\n"
        # Without -g, curl takes the brackets of an IPv6 address for a pattern.
        f"curl {'-g ' if '[' in url else ''}{shlex.quote(f'{url}/v1/chat/completions')} \\\n"
        "  -H 'Content-Type: application/json' \\\n"
        f"{key}  -d {shlex.quote(json.dumps(body))}\n"
    )
