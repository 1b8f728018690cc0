"""Shortens the imports of the processes that tests start, which take much of the suite's CPU time.

- On import, transformers reads thousands of its own source files to list the names that they define. The
  first process saves that list in the test session's folder, and later ones read it.
- torch and transformers import modules for `torch.compile` and for loading transformers' own models. An
  engine on the CPU uses neither, so it runs each of those modules only when something reads a name from it.

A test that sets `PYTHONPATH` to the empty string starts its processes without these shortcuts.
"""

import os
import sys
from functools import partial
from importlib.machinery import PathFinder

# Each module has the functions that other modules import from it while an engine starts, but do not call.
_DEFERRED_IN_A_CPU_ENGINE = {
    "torch.export": (),
    "torch._higher_order_ops": ("cond", "while_loop"),
    "torch._meta_registrations": (),
    "transformers.conversion_mapping": (
        "get_checkpoint_conversion_mapping",
        "register_checkpoint_conversion_mapping",
    ),
    "transformers.integrations.accelerate": ("keep_accelerate_hooks",),
}
_deferred_runs = {}  # by the name of each module that was imported but has not run yet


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


def run_with_a_cached_scan(run_module, module):
    run_module(module)
    if scan := getattr(module, "define_import_structure", None):  # another release may do without
        module.define_import_structure = cached_on_disk(scan, os.environ["TEST_SCAN_CACHE"])


def run_on_first_use(run_module, module):
    """Leaves the module empty until one of its listed functions is called, or any other name is read."""
    functions = _DEFERRED_IN_A_CPU_ENGINE[module.__name__]

    def real(name):
        run_if_deferred(module.__name__)
        return getattr(module, name)

    def stand_in(name):
        if name.startswith("__"):  # the import system and `inspect` probe every module for such names
            raise AttributeError(name)
        if name in functions:
            return lambda *args, **options: real(name)(*args, **options)
        return real(name)

    def run():
        del module.__getattr__
        run_module(module)

    module.__getattr__ = stand_in
    _deferred_runs[module.__name__] = run


def run_if_deferred(name):
    if run := _deferred_runs.pop(name, None):
        run()


def run_and_enable_generators(run_module, torch):
    """Does the one thing that an engine needs of the deferred modules: `torch.Generator` gets a metaclass."""
    run_module(torch)
    if hasattr(torch._C, "_set_generator_metaclass"):  # another release may do without
        from torch._opaque_base import OpaqueBaseMeta

        torch._C._set_generator_metaclass(OpaqueBaseMeta)


def run_after_the_deferred_modules(run_module, module):
    """Restores the usual order of imports, on which the import cycles of `torch._dynamo` depend."""
    for name in list(_deferred_runs):
        run_if_deferred(name)
    run_module(module)


_SHORTCUTS = {"transformers.utils.import_utils": run_with_a_cached_scan}
if "twostroke.deploy.worker.main" in sys.orig_argv and not os.path.exists("/dev/nvidiactl"):
    _SHORTCUTS |= dict.fromkeys(_DEFERRED_IN_A_CPU_ENGINE, run_on_first_use)
    _SHORTCUTS |= {"torch": run_and_enable_generators, "torch._dynamo": run_after_the_deferred_modules}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _SHORTCUTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader.exec_module = partial(_SHORTCUTS[name], spec.loader.exec_module)
        return spec


sys.meta_path.insert(0, Finder)
