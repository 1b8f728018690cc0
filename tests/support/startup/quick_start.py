"""Runs first in the Python processes that a test starts, and saves them a second or two.

On import, transformers reads thousands of its own source files to list their names. The first process to do
so leaves the list in the test session's folder, for the hundreds that follow.

torch spends half of its import on tracing, export and training. An engine on the CPU gets those modules
empty, so any use of them fails. The tests of an installed copy run without this file.
"""

import os
import sys
from importlib.machinery import PathFinder

_SCANNER = "transformers.utils.import_utils"
_ON_CPU = "twostroke.deploy.worker.main" in sys.orig_argv and not os.path.exists("/dev/nvidiactl")
_UNUSED = (
    *("_higher_order_ops", "_higher_order_ops.invoke_subgraph", "_meta_registrations", "distributions"),
    *("export", "func", "masked", "nested", "optim", "quantization"),
)
_EMPTY = [f"torch.{name}" for name in _UNUSED if _ON_CPU]


def remembered(scan, folder):
    import pickle
    from hashlib import sha256
    from pathlib import Path

    def recall(*args, **options):
        kept = Path(folder, sha256(repr((args, options)).encode()).hexdigest())
        if not kept.exists():
            draft = kept.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(scan(*args, **options)))
            draft.rename(kept)
        return pickle.loads(kept.read_bytes())

    return recall


def exec_empty(module):
    """torch's own import takes a few names from them."""
    vars(module).update(dict.fromkeys(["cond", "vmap", "while_loop", "NestedCompileRegionOptions"], object))


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in (_SCANNER, *_EMPTY) or not (spec := PathFinder.find_spec(name, path)):
            return None

        def exec_scanner(module, real=spec.loader.exec_module):
            real(module)
            if scan := getattr(module, "define_import_structure", None):  # another release may do without
                module.define_import_structure = remembered(scan, os.environ["TEST_SCAN_CACHE"])

        spec.loader.exec_module = exec_scanner if name == _SCANNER else exec_empty
        return spec


sys.meta_path.insert(0, Finder)
