"""The output of `up`: each process's start-up status, its relayed log lines, and the final ready message."""

import json
import shlex
import sys
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from ...common.config.server import API_KEY_VARIABLE
from ..process.logs import relayed_as_json


class UpDisplay:
    """Shows a live row for each process on a terminal, and plain lines elsewhere. Any thread may call it."""

    def __init__(self, *, logs_json: bool = False) -> None:
        self._logs_json = logs_json
        console = Console()
        self._is_live = console.is_interactive and sys.stdout.isatty()
        self._rows: dict[str, TaskID] = {}
        self._is_muted = False
        self._progress = Progress(
            SpinnerColumn(finished_text="[green]✓", table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", style="bold"),
            TimeElapsedColumn(table_column=Column(no_wrap=True)),
            # Only this column may wrap, so that a narrow terminal cuts nothing off the others.
            TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="fold")),
            console=console,
            redirect_stderr=sys.stderr.isatty(),  # This keeps log lines above the rows.
        )

    def __enter__(self) -> Self:
        if self._is_live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._progress.stop()
            self._is_live = False  # Workers that start later get plain lines.

    def step(self, name: str, text: str, *, done: bool = False) -> None:
        """Shows the current start-up step of the process with this name."""
        if self._is_live:
            if name not in self._rows:
                self._rows[name] = self._progress.add_task(name, total=1, text=text)
            self._progress.update(self._rows[name], text=text, completed=int(done))
        elif not self._is_muted:
            sys.stdout.write(f"{name}: {text}\n")
            sys.stdout.flush()

    def log(self, name: str, line: str) -> None:
        """Writes one log line to stderr, labelled with the name of its process."""
        if not self._is_muted:
            self._write(name, line)

    def mute(self, last_line: str | None = None) -> None:
        """Drops all further log lines, because processes that are stopping report each other's loss."""
        self._is_muted = True  # This comes first, because other threads can log during the write.
        if last_line:
            self._write("up", last_line)

    def _write(self, name: str, line: str) -> None:
        sys.stderr.write((relayed_as_json(name, line) if self._logs_json else f"{name} | {line}") + "\n")


def ready_message(url: str, model: str, *, needs_key: bool = False) -> str:
    """Returns the router's address, and a curl command that the user can paste."""
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = f'  -H "Authorization: Bearer ${API_KEY_VARIABLE}" \\\n' if needs_key else ""
    return (
        f"\nServing {model} at {url}\n"
        f"Watch it at {url}/status\n"
        "Ctrl-C stops the cluster. Try it:\n\n"
        # Without -g, curl takes the brackets of an IPv6 address for a glob.
        f"curl {'-g ' if '[' in url else ''}{shlex.quote(f'{url}/v1/chat/completions')} \\\n"
        "  -H 'Content-Type: application/json' \\\n"
        f"{key}  -d {shlex.quote(json.dumps(body))}\n"
    )
