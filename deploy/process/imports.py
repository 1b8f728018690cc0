"""Makes the large imports of start-up quicker."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace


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


def keep_model_code_out() -> None:
    """Lets transformers read a Llama's config without importing sympy and most of `torch.distributed`.

    Its validators take those in with its table of activations, and accept an empty one. The engine checks the
    activation itself.
    """
    name = "transformers.activations"
    if name in sys.modules:
        return
    sys.modules[name] = SimpleNamespace(ACT2FN={})  # type: ignore[assignment]
    try:
        with contextlib.suppress(ImportError):  # another release may be laid out otherwise
            importlib.import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[name]
