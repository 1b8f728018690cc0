"""Checks `--tokenizer-path` at start-up, before the seconds that importing transformers takes.

This module is apart from `tokenizer.py` because it must import no library.
"""

import os

from ...errors import SetupError


def tokenizer_load_error(path: str, cause: str) -> SetupError:
    return SetupError(f"cannot load a tokenizer from {path!r} (see --tokenizer-path): {cause}")


def refuse_absent_folder(path: str) -> None:
    """Raises `SetupError` if the path names a local folder, not a Hugging Face model, and it is missing."""
    if path.startswith(("/", ".")) and not os.path.isdir(path):
        raise tokenizer_load_error(path, "there is no such folder")
