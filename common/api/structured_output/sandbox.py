"""Verdicts on clients' grammars, from processes that can afford to meet a bad one.

Every grammar first gets a short trial. The few that need longer queue apart, so they delay only each other.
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
from .sandbox_messages import Task, Trial, Verdict

SHORT_CPU_S = 0.2
MAX_CPU_S = 2.0
MAX_SLOW_CHECKS = 16  # under way or waiting
_SHORT_PROCESSES = 4
_LONG_PROCESSES = 2
_MAX_SILENCE_S = 60
_CACHE_CHARS = 2**23
_ENTRY_CHARS = 256  # what a verdict costs besides its text


class _TrialCpuTime(threading.local):
    seconds = 0.0


_trial_cpu_time = _TrialCpuTime()


def sandbox_cpu_s() -> float:
    """Returns the CPU time of all the trials that this thread has asked for."""
    return _trial_cpu_time.seconds


def _forks_cpu_s(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.children_user + times.children_system


class _Process:
    """Starts when it is first needed, and again if it has died."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, trial: Trial) -> Verdict:
        if self._child and self._child.poll() is not None:
            self.close()
        try:
            return self._ask(msgspec.json.encode(trial) + b"\n")
        except (OSError, psutil.Error, msgspec.DecodeError) as error:
            self.close()
            raise ApiError(503, f"the process that checks grammars failed ({error}); try again") from None

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()

    def _ask(self, line: bytes) -> Verdict:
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
        _trial_cpu_time.seconds += _forks_cpu_s(child.pid) - cpu_before_s
        return msgspec.json.decode(reply, type=Verdict)


class _Lane:
    def __init__(self, size: int, cpu_s: float) -> None:
        self.cpu_s = cpu_s
        self.processes = [_Process() for _ in range(size)]
        self._idle = queue.LifoQueue[_Process]()  # so a second process starts only when the first is busy
        for process in self.processes:
            self._idle.put(process)

    @contextlib.contextmanager
    def turn(self) -> Iterator[_Process]:
        process = self._idle.get()
        try:
            yield process
        finally:
            self._idle.put(process)


class Trials:
    def __init__(self) -> None:
        self._short = _Lane(_SHORT_PROCESSES, SHORT_CPU_S)
        self._long = _Lane(_LONG_PROCESSES, MAX_CPU_S)
        self._long_places = threading.Semaphore(MAX_SLOW_CHECKS)
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()
        self._cached_chars = 0

    def verdict(self, task: Task, field: str) -> Verdict:
        """Blocks."""
        key = hashlib.sha256(msgspec.json.encode(task)).digest()
        if verdict := self._recall(key) or self._try(self._short, task, key):
            return verdict
        if not self._long_places.acquire(blocking=False):
            message = f"`{field}` is slow to compile, and {MAX_SLOW_CHECKS} such grammars wait; try later"
            raise ApiError(429, message, field)
        try:
            verdict = self._try(self._long, task, key)
        finally:
            self._long_places.release()
        assert verdict
        return verdict

    def close(self) -> None:
        for process in self._short.processes + self._long.processes:
            process.close()

    def _try(self, lane: _Lane, task: Task, key: bytes) -> Verdict | None:
        with lane.turn() as process:
            if verdict := self._recall(key):  # another request brought it while this one waited
                return verdict
            verdict = process.run(Trial(task, lane.cpu_s))
            if verdict.outcome == "out of time" and lane is self._short:
                return None
            self._remember(key, verdict)
            return verdict

    def _recall(self, key: bytes) -> Verdict | None:
        with self._lock:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def _remember(self, key: bytes, verdict: Verdict) -> None:
        with self._lock:
            if key not in self._verdicts:
                self._verdicts[key] = verdict
                self._cached_chars += _ENTRY_CHARS + len(verdict.text)
            while self._cached_chars > _CACHE_CHARS:
                self._cached_chars -= _ENTRY_CHARS + len(self._verdicts.popitem(last=False)[1].text)


TRIALS = Trials()
atexit.register(TRIALS.close)
