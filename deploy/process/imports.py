"""Speeds up the large imports at start-up."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, and then freezes the new objects, which are never freed anyway.

    Otherwise the collector's repeated passes over the growing heap take a quarter of the import time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
