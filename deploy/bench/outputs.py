"""The files that `bench` and `plan` write."""

import importlib.util
import os
from pathlib import Path

import msgspec

from ...common.errors import SetupError


def check_outputs(json: str | None, plot: str | None) -> None:
    """Before the work, which must not be lost to a file that cannot be written."""
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib; install the extra with `pip install 'twostroke[plot]'`")
    paths = [Path(name) for name in (json, plot) if name and name != "-"]
    if len({path.resolve() for path in paths}) < len(paths):
        raise SetupError("--json and --plot must name different files")
    for path in paths:
        check_writable(path)


def check_writable(path: Path) -> None:
    """Leaves no empty file, which would pass for the result of a run that never began."""
    try:
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def write_json(name: str | None, result: object) -> None:
    """`-` prints it."""
    if name:
        text = msgspec.json.format(msgspec.json.encode(result)).decode()
        if name == "-":
            print(text)
        else:
            Path(name).write_text(text + "\n")
