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

from ..common.errors import SetupError

T = TypeVar("T")


def run_and_exit(main: Coroutine[None, None, None], fail: Callable[[str], None]) -> NoReturn:
    """Runs `main` until a signal cancels it (status 0), or it raises (status 1).

    `fail` gets the message of a `SetupError`. `main` has cleaned up by then, and the exit skips the
    interpreter's own shutdown, which would wait for threads that are still loading a tokenizer.
    """
    allow_many_connections()
    loop = uvloop.new_event_loop()
    task = loop.create_task(main)

    def stop() -> None:
        if not task.cancelling():  # a second signal must not interrupt the clean-up
            task.cancel()

    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        loop.add_signal_handler(signal.SIGHUP, stop)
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
