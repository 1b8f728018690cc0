"""Compiles every kernel, since the interpreter accepts code that the compiler refuses and skips Hopper's."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import gpu
from twostroke.engine import kernels

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCRIPT = Path(gpu.__file__).with_name("compile_kernels.py")
# Line numbers take time to compile, and only a profiler reads them.
ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
# Ampere launches neither these kernels nor any that has "hopper" in its name.
NOT_ON_AMPERE = {
    "_widen_pages",
    "_gemv",
    "_router_gemv",
    "_gate_up_gemv",
    "_down_gemv",
    "_mla_latent_attention_wide",
}
# On Hopper, the script reaches the Gluon kernels that replace these.
NOT_ON_HOPPER = {
    "_delta_net_recur",
    "_invariant_attention",
    "_invariant_mla",
    "_mla_expanded_attention",
    "_mla_latent_attention",
    "_packed_gemm",
    "_unpack_rows",
}


def kernels_in_the_source():
    """Returns the names of the private JIT functions that no JIT function of the same module uses."""
    names = set()
    for path in Path(kernels.__file__).parent.rglob("*.py"):
        functions = [
            node
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.FunctionDef)
            for decorator in node.decorator_list
            if ast.unparse(decorator).lstrip("_").startswith(("kernel", "function"))
        ]
        used = {node.id for each in functions for node in ast.walk(each) if isinstance(node, ast.Name)}
        names |= {each.name for each in functions if each.name.startswith("_")} - used
    return names


@pytest.mark.parametrize(("capability", "shared_kib"), [(86, 99), (90, 227)])
def test_every_kernel_compiles_and_fits_the_shared_memory(capability, shared_kib):
    command, env = [sys.executable, "-P", SCRIPT, str(capability)], os.environ | ENVIRONMENT
    compiled = [line.split() for line in subprocess.check_output(command, env=env, text=True).splitlines()]
    names = kernels_in_the_source()
    not_on_ampere = NOT_ON_AMPERE | {name for name in names if "hopper" in name}
    assert not not_on_ampere & NOT_ON_HOPPER
    assert {name for name, _ in compiled} == names - (NOT_ON_HOPPER if capability == 90 else not_on_ampere)
    assert max(int(size) for _, size in compiled) <= shared_kib * 1024
