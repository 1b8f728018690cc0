"""Importing and configuring Mooncake and NIXL, which are optional and come in one build for each CUDA.

`cuda` is the major version of CUDA that torch was built for, or None for a pool on the CPU.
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


def is_installed(library: EngineName) -> bool:
    return any(map(importlib.util.find_spec, _PACKAGES[library]))


def require_loadable(library: EngineName, cuda: int | None) -> None:
    """Tries it in another process, so that this one can still configure the library."""
    command = [sys.executable, "-P", "-m", __name__, library, str(cuda or 0)]
    trial = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if trial.returncode:
        reason = trial.stderr.strip().rpartition("\n")[2]
        raise SetupError(reason or f"importing {library} ends the process with status {trial.returncode}")


def load(library: EngineName, cuda: int | None) -> ModuleType:
    """Comes after `configure`: Mooncake reads its settings when it is imported."""
    extra = f"{library}-{'cpu' if cuda is None else f'cu{cuda}'}"
    install = f'run pip install ".[{extra}]" in the Twostroke folder'
    packages = (f"nixl_cu{cuda}",) if library == "nixl" and cuda is not None else _PACKAGES[library]
    package = next(filter(importlib.util.find_spec, packages), None)
    if package is None:
        raise SetupError(f"the {library} backend needs the extra {extra}; {install}")
    try:
        module = importlib.import_module(f"{package}.{'engine' if library == 'mooncake' else '_bindings'}")
    except ImportError as error:
        system = "libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
        needs = f"install the system packages {system}, and " if library == "mooncake" else ""
        raise SetupError(
            f"{library} is installed but cannot be loaded ({error}); {needs}check that its build is that of "
            f"the extra {extra}"
        ) from None
    if library == "mooncake" and cuda is not None and not module.SUPPORT_CUDA:
        raise SetupError(
            "this build of mooncake cannot use GPUs; uninstall mooncake-transfer-engine-non-cuda, "
            f"then {install}"
        )
    return module


def configure(required: dict[str, str | None], defaults: dict[str, str]) -> None:
    """Both libraries read the environment, once. None unsets a variable; the user's value beats a default."""
    for name, value in required.items():
        if (given := os.environ.pop(name, None)) not in (None, value):
            log.warning("%s=%s is overridden, as the worker's flags decide it", name, given)
        if value is not None:
            os.environ[name] = value
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _try_loading(library: EngineName, cuda: int | None) -> None:
    try:
        load(library, cuda)
    except SetupError:
        if not is_installed(library):
            raise
        importlib.import_module("torch")  # slow, but Mooncake may need the CUDA runtime that it loads
        load(library, cuda)


if __name__ == "__main__":
    try:
        _try_loading(cast(EngineName, sys.argv[1]), int(sys.argv[2]) or None)
    except SetupError as refusal:
        sys.exit(str(refusal))
