"""Makes the large imports of start-up quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What is made inside lasts as long as the process, so the garbage collector never looks at it.

    Its repeated passes over a growing heap are otherwise a quarter of the time that imports take.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
