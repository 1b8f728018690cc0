"""Runs one call of the vision tower in slices, so that a large image is encoded over several steps.

The tower is transformers' code, which has no way to stop halfway. So the call runs on a thread of its own,
which serves as a coroutine: it runs only while `SlicedCall.advance` waits for it. The tower's GEMMs and its
attention report their arithmetic to `spend`, which is where the call pauses.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

_this_thread = threading.local()


class _Cancelled(BaseException):
    """Unwinds a paused call whose result nobody needs any more."""


def spend(flops: int) -> None:
    """Pauses the sliced call on this thread, if there is one, until it may do this much more arithmetic."""
    if call := getattr(_this_thread, "call", None):
        call.spend(flops)


def is_sliced() -> bool:
    """Whether `spend` may pause on this thread."""
    return hasattr(_this_thread, "call")


class SlicedCall:
    """A call that proceeds as far as `advance` allows, with the caller's CUDA stream and CPU threads."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self._device = device
        self._allowed = self._spent = 0.0
        self._is_cancelled = False
        self._stream: torch.cuda.Stream | None = None
        self._cpu_threads = 1
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._result: Future[Tensor] = Future()
        threading.Thread(target=self._run, args=(function,), name="vision-tower", daemon=True).start()

    def advance(self, total_flops: float) -> None:
        """Runs the call until it has ended, or has done about `total_flops` since its start."""
        if not self._result.done():
            self._allowed, self._cpu_threads = total_flops, torch.get_num_threads()
            self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            self._may_run.release()
            self._has_stopped.acquire()

    def finish(self) -> Tensor:
        """Runs the call to its end, and returns its result or raises its error."""
        self.advance(math.inf)
        return self._result.result()

    def cancel(self) -> None:
        self._is_cancelled = True
        self.advance(math.inf)

    def spend(self, flops: int) -> None:
        """An operation runs in the slice that allows at least half of it."""
        while self._spent + flops / 2 > self._allowed:
            self._has_stopped.release()
            self._wait_for_turn()
        self._spent += flops

    def _wait_for_turn(self) -> None:
        self._may_run.acquire()
        if self._is_cancelled:
            raise _Cancelled
        if self._stream:
            torch.cuda.set_stream(self._stream)
        if torch.get_num_threads() != self._cpu_threads:
            torch.set_num_threads(self._cpu_threads)

    def _run(self, function: Callable[[], Tensor]) -> None:
        _this_thread.call = self
        with contextlib.suppress(_Cancelled), torch.inference_mode():
            try:
                self._wait_for_turn()
                self._result.set_result(function())
            except Exception as error:  # `finish` raises it on the caller's thread
                self._result.set_exception(error)
        self._result.cancel()
        self._has_stopped.release()
