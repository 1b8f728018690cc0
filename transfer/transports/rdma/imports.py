"""Imports and configures Mooncake and NIXL, which are optional packages with one build for each CUDA version.

The `cuda` arguments are the major CUDA version that torch was built for, or None for a pool on the CPU. Run
as a script, this module tries one import for `require_loadable`.
"""

import importlib
import importlib.util
import logging
import os
import subprocess
import sys
from types import ModuleType
from typing import Literal, cast

from ....common.errors import SetupError

log = logging.getLogger(__name__)

EngineName = Literal["mooncake", "nixl"]
_PACKAGES = {"mooncake": ("mooncake",), "nixl": ("nixl_cu13", "nixl_cu12")}


def is_installed(engine: EngineName) -> bool:
    return any(map(importlib.util.find_spec, _PACKAGES[engine]))


def require_loadable(engine: EngineName, cuda: int | None) -> None:
    """Raises `SetupError` if the library cannot be imported.

    It imports the library in a child process, so that this process can still `configure` it.
    """
    command = [sys.executable, "-P", "-m", __name__, engine, str(cuda or 0)]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if run.returncode:
        reason = run.stderr.strip().rpartition("\n")[2]
        raise SetupError(reason or f"importing {engine} ends the process with status {run.returncode}")


def load(engine: EngineName, cuda: int | None) -> ModuleType:
    """Imports the library's extension module, or raises a `SetupError` that says what to install.

    Call `configure` first, because Mooncake reads its settings when it is imported.
    """
    extra = f"{engine}-{'cpu' if cuda is None else f'cu{cuda}'}"
    install = f'run pip install ".[{extra}]" in the Twostroke folder'
    packages = (f"nixl_cu{cuda}",) if engine == "nixl" and cuda is not None else _PACKAGES[engine]
    package = next(filter(importlib.util.find_spec, packages), None)
    if package is None:
        raise SetupError(f"the {engine} backend needs the extra {extra}; {install}")
    try:
        module = importlib.import_module(f"{package}.{'engine' if engine == 'mooncake' else '_bindings'}")
    except ImportError as error:
        system = "libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
        needs = f"install the system packages {system}, and " if engine == "mooncake" else ""
        raise SetupError(
            f"{engine} is installed but cannot be loaded ({error}); {needs}check that its build is that of "
            f"the extra {extra}"
        ) from None
    if engine == "mooncake" and cuda is not None and not module.SUPPORT_CUDA:
        raise SetupError(
            "this build of mooncake cannot use GPUs; uninstall mooncake-transfer-engine-non-cuda, "
            f"then {install}"
        )
    return module


def configure(required: dict[str, str | None], defaults: dict[str, str]) -> None:
    """Sets the environment variables that a library reads once at start-up.

    A `required` value overrides the user's, and None unsets the variable. A value in `defaults` applies only
    if the user has set none.
    """
    for name, value in required.items():
        if (given := os.environ.pop(name, None)) not in (None, value):
            log.warning("%s=%s is ignored, because the worker's flags determine that setting", name, given)
        if value is not None:
            os.environ[name] = value
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _try_loading(engine: EngineName, cuda: int | None) -> None:
    try:
        load(engine, cuda)
    except SetupError:
        if not is_installed(engine):
            raise
        importlib.import_module("torch")  # Mooncake may need the CUDA runtime that torch loads
        load(engine, cuda)


if __name__ == "__main__":
    try:
        _try_loading(cast(EngineName, sys.argv[1]), int(sys.argv[2]) or None)
    except SetupError as refusal:
        sys.exit(str(refusal))
