"""The event loop of a long-running process: its signal handling, its exit, and helpers for awaiting tasks."""

import asyncio
import concurrent.futures
import contextlib
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import NoReturn, TypeVar

import uvloop

from ...common.errors import SetupError

T = TypeVar("T")

# `up` drains its servers with this signal. SIGTERM would not do: a service manager may already have sent one
# to every process, and a second SIGTERM stops a server at once.
DRAIN_SIGNAL = signal.SIGUSR1


class Signals:
    """Turns signals into either a drain or a cancellation of the main task.

    Once `until_drain` has been called, the first SIGTERM and any `DRAIN_SIGNAL` start a drain. Every other
    signal cancels the main task.
    """

    def __init__(self) -> None:
        self._may_drain = self._had_sigterm = False
        self._drain = asyncio.Event()

    async def until_drain(self, work: Coroutine[None, None, None]) -> None:
        """Runs `work`, and returns when a drain is requested.

        Raises if `work` raises, and waits on if it returns.
        """
        self._may_drain = True
        task, requested = asyncio.create_task(work), asyncio.create_task(self._drain.wait())
        try:
            await asyncio.wait([task, requested], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            await requested
        finally:
            task.cancel()
            requested.cancel()

    def install_handlers(self, main: asyncio.Task[None]) -> None:
        """Installs the handlers.

        The loop must be running, because uvloop loses a signal caught before that.
        """
        numbers = [signal.SIGINT, signal.SIGTERM, DRAIN_SIGNAL]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number, main)

    def _on_signal(self, number: int, main: asyncio.Task[None]) -> None:
        asks_for_drain = number == DRAIN_SIGNAL or (number == signal.SIGTERM and not self._had_sigterm)
        self._had_sigterm |= number == signal.SIGTERM
        if asks_for_drain and self._may_drain:
            self._drain.set()
        elif not main.cancelling():  # A further signal must not interrupt the clean-up.
            main.cancel()


def run_and_exit(
    main: Callable[[Signals], Coroutine[None, None, None]], fail: Callable[[str], None]
) -> NoReturn:
    """Runs `main` until it returns or a signal cancels it (status 0), or it raises (status 1).

    `fail` gets the message of a `SetupError`. `main` has cleaned up by then, and the exit skips the
    interpreter's own shutdown, which would wait for threads that are still loading a tokenizer.
    """
    allow_many_connections()
    loop, signals = uvloop.new_event_loop(), Signals()
    loop.call_soon(lambda: signals.install_handlers(task))
    task = loop.create_task(main(signals))
    status = 1
    try:
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        status = 0
    except SetupError as error:
        fail(str(error))
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def allow_many_connections() -> None:
    """Raises the limit on open files, because a busy server needs more than the usual 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `work` on a new daemon thread. It may block forever, which would exhaust a thread pool."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def until_one_fails(*works: Coroutine[None, None, None]) -> None:
    """Runs the coroutines concurrently.

    The first `SetupError` cancels the others, and is raised ungrouped.
    """
    try:
        async with asyncio.TaskGroup() as tasks:
            for work in works:
                tasks.create_task(work)
    except ExceptionGroup as group:  # Before Python 3.11.4, `except*` would put the error in a group again.
        if all(isinstance(error, SetupError) for error in group.exceptions):
            raise group.exceptions[0] from None
        raise


async def first_of(*works: Coroutine[None, None, T]) -> T:
    """Returns or raises the outcome of the first coroutine to finish, and cancels the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
