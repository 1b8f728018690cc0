"""`python compile_in_forks.py` makes the warm-up's dry run twice without a GPU, on three tiny kernels.

It prints what each run saw, as JSON. A launch would fail, because the driver here cannot load a kernel.
Finally it kills itself while two forks are stuck in their work.
"""

import contextlib
import json
import os
import signal
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from twostroke.engine.kernels.launch import without_wgmma
from twostroke.engine.runner.parallel_compile import compile_in_parallel

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: None,
    )
)
runs, forks, parent_pid = [], [], os.getpid()
os.register_at_fork(before=lambda: forks.append(None))


@triton.jit
def _fill(out_ptr, VALUE: tl.constexpr):
    tl.static_assert(VALUE >= 0)
    tl.store(out_ptr, VALUE)


def dry_run():
    torch.full([64], 99)  # leaves its values in memory that the next tensor may get
    indices, found = torch.empty(64, dtype=torch.int64), []
    for value in (-1, 1, 2):
        with without_wgmma() if value == 2 else contextlib.nullcontext():
            found.append(_fill[(1,)](indices, value) is not None)
    runs.append({"is_cached": found, "largest_index": int(indices.abs().max()), "earlier_forks": len(forks)})


for _ in range(2):
    compile_in_parallel(dry_run, num_cores=2, ranks_on_host=1)
print(json.dumps({"runs": runs, "forks": len(forks)}), flush=True)


def have_the_parent_killed_and_hang(*_):
    if os.getppid() == parent_pid:
        os.kill(parent_pid, signal.SIGKILL)
    signal.pause()


triton.runtime.driver.active.launcher_cls = have_the_parent_killed_and_hang
compile_in_parallel(lambda: [_fill[(1,)](torch.empty(1), value) for value in (3, 4)], 2, 1)
