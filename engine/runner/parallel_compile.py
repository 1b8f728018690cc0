"""Compiles Triton kernels on several cores at once. The warm-up in `warmup.py` uses it.

Triton compiles a kernel at its first launch, so a plain warm-up compiles one kernel after another. Instead,
the warm-up first makes a dry run through a few of the model's layers. It launches no Triton kernel, and
notes those that Triton's disk cache lacks. Forked processes then compile these into that cache, where the
real warm-up finds them.

Threads would gain little, because a quarter of a compilation is Python code that holds the GIL. A fork also
needs no imports and no copy of a kernel's arguments. It never calls CUDA.

This module only saves time. If a process fails, the real warm-up compiles that kernel and reports any error.
"""

import contextlib
import gc
import logging
import os
import random
import signal
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.nvidia.compiler import CUDABackend

from ...common.cgroups import host_memory
from ...common.orphans import signal_when_orphaned
from ..kernels.selection import triton_is_tested

log = logging.getLogger(__name__)

_MAX_PROCESSES = 16
_PROCESS_BYTES = 2**30  # This is several times a process's need, since other workers may be starting too.
_KERNEL_TIMEOUT_S = 120
_INDEX_BYTES = 2  # of a kernel's number in the pipe from which the processes take their work
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}


class _MissingKernel(NamedTuple):
    """A variant of a kernel that is not in Triton's disk cache."""

    compile: Callable[[], Any]
    environment: dict[str, str]  # at the time of the launch, since `without_wgmma` changes it


class _CacheMiss(Exception):
    """Stops a compilation as soon as Triton has found that the kernel is not in its disk cache."""


class _ZeroedIndices(TorchFunctionMode):
    """Fills new integer tensors with zeros, since torch may index with one that a skipped kernel writes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in _ALLOCATORS and not result.is_floating_point() else result


def compile_in_parallel(dry_run: Callable[[], None], num_cores: int, ranks_on_host: int) -> None:
    """Calls `dry_run` without launching its Triton kernels, and then compiles them on at most `num_cores`.

    Torch's operations and the collectives do run, on meaningless values, so all ranks must call this
    together. Nothing that `dry_run` computes may be kept. The `ranks_on_host` share the host's free memory.
    """
    if not triton_is_tested():  # The dry run depends on a private method of Triton's.
        return
    missing = _find_missing_kernels(dry_run)
    affordable = host_memory()[0] // (ranks_on_host * _PROCESS_BYTES)
    num_processes = min(len(missing), num_cores, affordable, _MAX_PROCESSES)
    if num_processes > 1:
        started_s = time.monotonic()
        _compile_in_forks(missing, num_processes)
        duration_s = time.monotonic() - started_s
        log.info("%d processes compiled %d kernels in %.0f s", num_processes, len(missing), duration_s)


def _find_missing_kernels(dry_run: Callable[[], None]) -> list[_MissingKernel]:
    """Calls `dry_run`. Kernels that are in the disk cache are read from it, and the others are returned."""
    missing: dict[Hashable, _MissingKernel] = {}
    run, do_compile = triton.JITFunction.run, triton.JITFunction._do_compile

    def skip_launch(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return run(kernel, *args, warmup=True, **options)

    def read_cache_or_note(kernel: Any, key: str, *args: Any) -> Any:
        if (kernel, key) in missing:
            return None
        try:
            return do_compile(kernel, key, *args)
        except _CacheMiss:
            missing[kernel, key] = _MissingKernel(partial(do_compile, kernel, key, *args), dict(os.environ))
            return None

    def raise_cache_miss(*_: Any) -> NoReturn:
        raise _CacheMiss

    with (
        _replaced(triton.JITFunction, "run", skip_launch),
        _replaced(triton.JITFunction, "_do_compile", read_cache_or_note),
        _replaced(CUDABackend, "add_stages", raise_cache_miss),
        _ZeroedIndices(),
    ):
        dry_run()
    return list(missing.values())


@contextlib.contextmanager
def _replaced(owner: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _compile_in_forks(kernels: Sequence[_MissingKernel], num_processes: int) -> None:
    """Compiles the kernels into the disk cache, and returns when all the processes have ended.

    The order is random. The ranks of a host need the same kernels and share the cache, so each of them then
    finds that the others have done most of its work.
    """
    order = random.Random().sample(range(len(kernels)), len(kernels))
    target, parent_pid, pids = triton.runtime.driver.active.get_current_target(), os.getpid(), []
    queue_fd, write_fd = os.pipe()
    os.write(write_fd, b"".join(index.to_bytes(_INDEX_BYTES) for index in order))
    os.close(write_fd)
    # If the system refuses another process, those that have started do the work.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), contextlib.suppress(OSError):
        for _ in range(num_processes):
            if not (pid := os.fork()):
                _compile_from_queue(kernels, queue_fd, target, parent_pid)
            pids.append(pid)
    os.close(queue_fd)
    for pid in pids:
        os.waitpid(pid, 0)


def _compile_from_queue(
    kernels: Sequence[_MissingKernel], queue_fd: int, target: object, parent_pid: int
) -> NoReturn:
    """Runs in a fork, and exits when the queue is empty or the parent has died."""
    try:
        gc.disable()  # A collection could free one of the parent's CUDA objects.
        # A fork holds the worker's open files, and with them its GPU memory, which a restarted worker needs.
        signal_when_orphaned(signal.SIGKILL)
        # The alarm ends a process that waits for a lock which another of the parent's threads held.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        driver = triton.runtime.driver.active
        driver.get_current_target = lambda: target  # The real method asks CUDA.
        while os.getppid() == parent_pid and (index := os.read(queue_fd, _INDEX_BYTES)):
            signal.alarm(_KERNEL_TIMEOUT_S)
            kernel = kernels[int.from_bytes(index)]
            os.environ.update(kernel.environment)
            with contextlib.suppress(Exception):
                compiled = kernel.compile()
                driver.launcher_cls(compiled.src, compiled.metadata)  # Triton 3.6 builds this with gcc.
    finally:
        os._exit(0)
