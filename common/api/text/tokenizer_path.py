"""What can be said of a tokenizer's path before any library is imported."""

import os

from ...errors import SetupError


def unloadable(path: str, cause: str) -> SetupError:
    return SetupError(f"cannot load a tokenizer from {path!r} (see --tokenizer-path): {cause}")


def refuse_absent_folder(path: str) -> None:
    if path.startswith(("/", ".")) and not os.path.isdir(path):
        raise unloadable(path, "there is no such folder")
