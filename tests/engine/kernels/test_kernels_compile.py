"""Compiles every kernel, since the interpreter accepts code that the compiler refuses and skips Hopper's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import gpu

pytestmark = pytest.mark.slow

SCRIPT = Path(gpu.__file__).with_name("compile_kernels.py")


@pytest.mark.parametrize(("capability", "shared_kib", "kernels"), [(86, 99, 37), (90, 227, 48)])
def test_every_kernel_compiles_and_fits_the_shared_memory(capability, shared_kib, kernels):
    command, env = [sys.executable, "-P", SCRIPT, str(capability)], os.environ | {"TRITON_INTERPRET": "0"}
    compiled = [line.split() for line in subprocess.check_output(command, env=env, text=True).splitlines()]
    assert len({name for name, _ in compiled}) == kernels
    assert max(int(size) for _, size in compiled) <= shared_kib * 1024
