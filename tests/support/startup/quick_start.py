"""Runs first in the Python processes that a test starts, and saves them about a second.

On import, transformers reads thousands of its own source files to list their names. The first process to do
so leaves the list in the test session's folder, for the hundreds that follow.
"""

import os
import sys
from importlib.machinery import PathFinder

_SCANNER = "transformers.utils.import_utils"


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


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _SCANNER or not (spec := PathFinder.find_spec(name, path)):
            return None

        def exec_scanner(module, real=spec.loader.exec_module):
            real(module)
            if scan := getattr(module, "define_import_structure", None):  # another release may do without
                module.define_import_structure = remembered(scan, os.environ["TEST_SCAN_CACHE"])

        spec.loader.exec_module = exec_scanner
        return spec


sys.meta_path.insert(0, Finder)
