"""Gluon's decorators with types, and the Gluon functions that Triton has renamed between releases.

Triton 3.6 and 3.7, which torch 2.11 to 2.13 bring, have only the older names. An untested release may have
neither, so a module that imports this one is itself imported only if `triton_is_tested`.
"""

from collections.abc import Callable
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

function: Callable[..., Any] = gluon.jit  # typed as `launch.kernel` is
function_for_any_rows: Callable[..., Any] = gluon.jit(do_not_specialize=["rows"])
constexpr_function: Callable[..., Any] = gluon.constexpr_function
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
