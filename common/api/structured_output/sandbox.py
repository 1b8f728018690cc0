"""Checks and converts clients' grammars in subprocesses that have limits on CPU time and memory.

A small grammar can take llguidance minutes or gigabytes to compile, and a thread cannot be stopped. So
`grammar.py` sends every new grammar to a sandbox process (`sandbox_process.py`) before an engine sees it.

A task first runs in the fast pool, with a short time limit. The few tasks that exceed it run again in the
slow pool, so they delay only each other. Results are cached.
"""

import atexit
import contextlib
import hashlib
import queue
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator

import msgspec
import psutil

from ..errors import ApiError
from .sandbox_messages import CheckRequest, CheckResult, Task

FAST_CPU_S = 0.2
MAX_CPU_S = 2.0
MAX_SLOW_CHECKS = 16  # running or waiting; a further one gets a 429
_FAST_PROCESSES = 4
_SLOW_PROCESSES = 2
_MAX_SILENCE_S = 60  # a process that has not replied by then is killed
_CACHE_CHARS = 2**23
_ENTRY_CHARS = 256  # the typical size of a cache entry besides its converted text

_thread_state = threading.local()


def sandbox_cpu_s() -> float:
    """Returns the CPU time of all the tasks that this thread has run. Callers budget a request with it."""
    return getattr(_thread_state, "cpu_s", 0.0)


def _forks_cpu_s(pid: int) -> float:
    """Returns the CPU time of a sandbox process's finished forks, in which its tasks ran."""
    times = psutil.Process(pid).cpu_times()
    return times.children_user + times.children_system


class _Process:
    """One sandbox process. It starts when it is first needed, and again if it has died."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, request: CheckRequest) -> CheckResult:
        if self._child and self._child.poll() is not None:
            self.close()
        try:
            return self._exchange(msgspec.json.encode(request) + b"\n")
        except (OSError, psutil.Error, msgspec.DecodeError) as error:
            self.close()
            raise ApiError(503, f"the process that checks grammars failed ({error}); try again") from None

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()

    def _exchange(self, line: bytes) -> CheckResult:
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.sandbox_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert child.stdin and child.stdout
        cpu_before_s = _forks_cpu_s(child.pid)
        watchdog = threading.Timer(_MAX_SILENCE_S, child.kill)
        watchdog.start()
        try:
            child.stdin.write(line)
            child.stdin.flush()
            reply = child.stdout.readline()
        finally:
            watchdog.cancel()
        if not reply:
            raise OSError("it gave no answer")
        _thread_state.cpu_s = sandbox_cpu_s() + _forks_cpu_s(child.pid) - cpu_before_s
        return msgspec.json.decode(reply, type=CheckResult)


class _Pool:
    """Sandbox processes that give each task the same limit on CPU time."""

    def __init__(self, size: int, cpu_s: float) -> None:
        self.cpu_s = cpu_s
        self.processes = [_Process() for _ in range(size)]
        self._idle = queue.LifoQueue[_Process]()  # so a second process starts only when the first is busy
        for process in self.processes:
            self._idle.put(process)

    @contextlib.contextmanager
    def acquire(self) -> Iterator[_Process]:
        process = self._idle.get()
        try:
            yield process
        finally:
            self._idle.put(process)


class GrammarSandbox:
    """Compiles and checks grammars in separate processes, so that a costly one cannot stall the server.

    It has two pools of processes and an LRU cache of their results, and is safe to use from several threads.
    """

    def __init__(self) -> None:
        self._fast = _Pool(_FAST_PROCESSES, FAST_CPU_S)
        self._slow = _Pool(_SLOW_PROCESSES, MAX_CPU_S)
        self._slow_slots = threading.Semaphore(MAX_SLOW_CHECKS)
        self._lock = threading.Lock()
        self._cache: OrderedDict[bytes, CheckResult] = OrderedDict()
        self._cached_chars = 0

    def run(self, task: Task, field: str) -> CheckResult:
        """Blocks until the task has a result. Raises a 429 if the slow pool's queue is full."""
        key = hashlib.sha256(msgspec.json.encode(task)).digest()
        if cached := self._lookup(key):
            return cached
        if not (result := self._run_in(self._fast, task, key)).timed_out:
            return result
        if not self._slow_slots.acquire(blocking=False):
            message = f"`{field}` is slow to compile, and {MAX_SLOW_CHECKS} such grammars wait; try later"
            raise ApiError(429, message, field)
        try:
            return self._run_in(self._slow, task, key)
        finally:
            self._slow_slots.release()

    def close(self) -> None:
        for process in self._fast.processes + self._slow.processes:
            process.close()

    def _run_in(self, pool: _Pool, task: Task, key: bytes) -> CheckResult:
        with pool.acquire() as process:
            # Another request may have run the same task while this one waited.
            result = self._lookup(key) or process.run(CheckRequest(task, pool.cpu_s))
            if pool is self._slow or not result.timed_out:
                self._store(key, result)
            return result

    def _lookup(self, key: bytes) -> CheckResult | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _store(self, key: bytes, result: CheckResult) -> None:
        with self._lock:
            if key not in self._cache:
                self._cache[key] = result
                self._cached_chars += _ENTRY_CHARS + len(result.text)
            while self._cached_chars > _CACHE_CHARS:
                self._cached_chars -= _ENTRY_CHARS + len(self._cache.popitem(last=False)[1].text)


SANDBOX = GrammarSandbox()
atexit.register(SANDBOX.close)
