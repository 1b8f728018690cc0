"""A long-running process's event loop: how it starts, waits and ends."""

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

# From `up` to its servers. A service manager may have sent each a SIGTERM, and a second would stop it.
DRAIN_SIGNAL = signal.SIGUSR1


class Signals:
    """A signal stops the process at once, but for the first SIGTERM after `until_drain` was called."""

    def __init__(self) -> None:
        self._may_drain = self._had_sigterm = False
        self._drain = asyncio.Event()

    async def until_drain(self, work: Coroutine[None, None, None]) -> None:
        """Runs `work` until a drain is asked for, or it raises. If it returns, the wait goes on."""
        self._may_drain = True
        task, asked = asyncio.create_task(work), asyncio.create_task(self._drain.wait())
        try:
            await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            await asked
        finally:
            task.cancel()
            asked.cancel()

    def listen(self, main: asyncio.Task[None]) -> None:
        """Only once the loop runs, because uvloop loses a signal that it has caught before that."""
        numbers = [signal.SIGINT, signal.SIGTERM, DRAIN_SIGNAL]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._take, number, main)

    def _take(self, number: int, main: asyncio.Task[None]) -> None:
        is_gentle = number == DRAIN_SIGNAL or (number == signal.SIGTERM and not self._had_sigterm)
        self._had_sigterm |= number == signal.SIGTERM
        if is_gentle and self._may_drain:
            self._drain.set()
        elif not main.cancelling():  # a further signal must not interrupt the clean-up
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
    loop.call_soon(lambda: signals.listen(task))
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
    """The usual soft limit of 1,024 open files is fewer than the streams that one server holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Starts `work` on a thread of its own. It may block for ever, which would use up a pool's threads."""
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
    """Awaits all of them. The first `SetupError` cancels the rest, and is raised by itself."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for work in works:
                tasks.create_task(work)
    except* SetupError as errors:
        raise errors.exceptions[0] from None


async def first_of(*works: Coroutine[None, None, T]) -> T:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
