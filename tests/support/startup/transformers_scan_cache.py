"""Caches transformers' import scan, which saves each process that a test starts about a second.

On import, transformers reads thousands of its own source files to list the names that they define. The first
process saves that list in the test session's folder, and later ones read it. No behaviour changes.
"""

import os
import sys
from importlib.machinery import PathFinder

_SCANNER = "transformers.utils.import_utils"


def cached_on_disk(scan, folder):
    import pickle
    from hashlib import sha256
    from pathlib import Path

    def cached_scan(*args, **options):
        cache_file = Path(folder, sha256(repr((args, options)).encode()).hexdigest())
        if not cache_file.exists():
            partial_file = cache_file.with_suffix(f".{os.getpid()}")
            partial_file.write_bytes(pickle.dumps(scan(*args, **options)))
            partial_file.rename(cache_file)
        return pickle.loads(cache_file.read_bytes())

    return cached_scan


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _SCANNER or not (spec := PathFinder.find_spec(name, path)):
            return None

        def exec_scanner(module, real=spec.loader.exec_module):
            real(module)
            if scan := getattr(module, "define_import_structure", None):  # another release may do without
                module.define_import_structure = cached_on_disk(scan, os.environ["TEST_SCAN_CACHE"])

        spec.loader.exec_module = exec_scanner
        return spec


sys.meta_path.insert(0, Finder)
