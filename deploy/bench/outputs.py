"""Checks and writes the output files of `bench` and `plan`."""

import importlib.util
import os
from pathlib import Path

import msgspec

from ...common.errors import SetupError


def check_outputs(json: str | None, plot: str | None) -> None:
    """Checks before a run that its outputs can be written, so that a long run is not wasted."""
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib; install the extra with `pip install 'twostroke[plot]'`")
    paths = [Path(name) for name in (json, plot) if name and name != "-"]
    if len({path.resolve() for path in paths}) < len(paths):
        raise SetupError("--json and --plot must name different files")
    for path in paths:
        check_writable(path)


def check_writable(path: Path) -> None:
    """Raises unless the file can be written.

    It leaves no empty file, which could be mistaken for a result.
    """
    try:
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def write_json(name: str | None, result: object) -> None:
    """Writes the result to the named file, or to stdout for `-`. Does nothing without a name."""
    if name:
        text = msgspec.json.format(msgspec.json.encode(result)).decode()
        if name == "-":
            print(text)
        else:
            Path(name).write_text(text + "\n")
