"""Runs all of an engine's llguidance matchers on a few threads, within one memory budget, for grammar.py.

Most of a matcher's memory is its lexer, a DFA that llguidance builds lazily and never shrinks. Copies of a
matcher share that lexer. The pool therefore treats each compiled grammar as a cache entry: sequences with the
same grammar share it, and when the entries outgrow the budget, the pool evicts those that have grown most. A
sequence whose entry was evicted recompiles the grammar and replays its tokens, which gives the same masks.

The threads serve the entries by start-time fair queueing on CPU time. A cheap grammar thus waits for one
job of a costly grammar, and not for its whole backlog.
"""

import ctypes
import heapq
import itertools
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from llguidance import LLMatcher

from ...common.protocol.engine import Failure
from ...common.protocol.grammar_cost import ADVICE, compiled_bytes_if_slow, too_complex

log = logging.getLogger(__name__)

MAX_REASON_CHARS = 1000

# llguidance does not report a lexer's size, so the pool charges the lower of two upper bounds: by the CPU
# time that the lexer took, and by the fuel that it spent. Fuel is llguidance's count of lexer work.
_BYTES_PER_CPU_S = 256 * 2**20
_BYTES_PER_FUEL = 128
_CPU_S_BETWEEN_CHARGES = 0.002
# An ambiguous grammar also stores many Earley items for each token, and is slow to consume a token.
_USUAL_CONSUME_S = 50e-6
_PARSER_BYTES_PER_CPU_S = 32 * 2**20

_REPLAY_SLICE_S = 0.001
_SEQUENCES_PER_LEXER = 16  # a lexer computes one mask at a time, so more sequences get a second lexer
_NO_SUCH_TOKEN = 2**31
# glibc keeps freed memory in each thread's arena, which would let the process grow to twice the budget.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class GrammarError(Exception):
    """The grammar cannot be compiled or followed. The message is for the client."""


Job = Callable[[LLMatcher], None]
Done = Callable[[Failure | None], None]


def raise_if_failed(matcher: LLMatcher) -> None:
    """Raises `GrammarError` if the matcher has failed.

    A failed matcher's mask allows EOS, as if the match were complete, so callers must check.
    """
    if not matcher.is_error():
        return
    reason = matcher.get_error().partition("\n<state>")[0].strip()[:MAX_REASON_CHARS]
    if reason.startswith("NoExtension"):
        raise dead_end()
    raise GrammarError(too_complex(reason) or reason)


def dead_end() -> GrammarError:
    """Returns the error for a grammar that allows no next token."""
    return GrammarError(
        "it allows none of the model's tokens here. Check that every rule can end, "
        "and that the tokenizer can spell the text that the grammar requires"
    )


@dataclass
class _Position:
    """A sequence's own matcher, and how many of the sequence's tokens it has consumed."""

    matcher: LLMatcher
    num_consumed: int = 0


@dataclass(eq=False)
class _Compiled:
    """One compilation of a grammar, and the matchers that share its lexer."""

    start: LLMatcher  # only ever copied
    compiled_bytes: int
    grown_bytes: int = 0
    charged_fuel: int = 0
    uncharged_cpu_s: float = 0.0
    has_served: bool = False
    positions: "WeakKeyDictionary[SequenceMatcher, _Position]" = field(default_factory=WeakKeyDictionary)


@dataclass(eq=False)
class _Task:
    sequence: "SequenceMatcher"
    job: Job
    done: Done
    was_retried: bool = False


@dataclass(eq=False)
class _Entry:
    """Sequences that share a lexer. Their tasks run one at a time, and the entry lives while they do."""

    grammar: str
    slow_compiled_bytes: int | None
    compiled: _Compiled | None = None
    sequences: "WeakSet[SequenceMatcher]" = field(default_factory=WeakSet)
    tasks: deque[_Task] = field(default_factory=deque)  # the first one is running or scheduled
    virtual_time_s: float = 0.0
    last_used_at: float = 0.0
    replaying_since: float | None = None


@dataclass(eq=False)
class SequenceMatcher:
    """The position of one sequence in its grammar. It keeps its tokens, to replay them after an eviction."""

    pool: "MatcherPool"
    entry: _Entry
    is_finished: Callable[[], bool]
    tokens: list[int] = field(default_factory=list)

    def run(self, new_tokens: list[int], job: Job, done: Done) -> None:
        """Advances by `new_tokens`, and calls `job` and then `done` on another thread.

        The job must not advance the matcher that it is given, and is called a second time if it raises
        `GrammarError`. The caller waits for `done` before it calls `run` again.
        """
        self.tokens += new_tokens
        self.pool._submit(_Task(self, job, done))


class MatcherPool:
    """Owns the compiled grammars and the threads. Any thread may call its public methods."""

    def __init__(
        self, compile_grammar: Callable[[str], LLMatcher], budget_bytes: int, num_cores: int
    ) -> None:
        """`compile_grammar` must ask for verbose errors, since only they report the fuel spent."""
        self.budget_bytes = budget_bytes
        self.num_evictions = 0
        self._compile_grammar = compile_grammar
        self._num_threads = min(8, max(2, num_cores // 2))
        self._threads = ThreadPoolExecutor(self._num_threads, "grammar")
        self._slow_compile_thread = ThreadPoolExecutor(1, "grammar-compile")
        self._lock = threading.Lock()
        self._gil_pause = threading.Lock()
        self._entries: WeakSet[_Entry] = WeakSet()
        self._ready: list[tuple[float, int, _Entry]] = []  # a heap, by virtual time
        self._arrivals = itertools.count()
        self._virtual_time_s = 0.0
        self._peak_bytes = 0  # since freed memory was last given back to the system
        self._is_trim_due = False

    def open(self, grammar: str, is_finished: Callable[[], bool]) -> SequenceMatcher:
        """Starts a sequence at the beginning of the grammar. Its memory is freed when it is dropped."""
        slow_compiled_bytes = compiled_bytes_if_slow(grammar)
        with self._lock:
            same = [entry for entry in self._entries if entry.grammar == grammar]
            entry = min(same, key=lambda each: len(each.sequences), default=None)
            may_add = slow_compiled_bytes is None and len(same) < self._num_threads
            if entry is None or (may_add and len(entry.sequences) >= _SEQUENCES_PER_LEXER):
                self._entries.add(entry := _Entry(grammar, slow_compiled_bytes))
            entry.sequences.add(sequence := SequenceMatcher(self, entry, is_finished))
        return sequence

    def used_bytes(self) -> int:
        with self._lock:
            return sum(map(_size, self._entries))

    def _submit(self, task: _Task) -> None:
        entry = task.sequence.entry
        with self._lock:
            entry.tasks.append(task)
            if len(entry.tasks) == 1:
                self._schedule(entry)

    def _schedule(self, entry: _Entry) -> None:
        """Queues the entry for a thread. The caller holds the lock."""
        entry.virtual_time_s = max(entry.virtual_time_s, self._virtual_time_s)
        heapq.heappush(self._ready, (entry.virtual_time_s, next(self._arrivals), entry))
        self._threads.submit(self._serve_next)

    def _serve_next(self) -> None:
        with self._lock:
            self._virtual_time_s, _, entry = heapq.heappop(self._ready)
            compiled = entry.compiled
        if compiled is None and entry.slow_compiled_bytes is not None:
            self._slow_compile_thread.submit(self._serve, entry, None)
        else:
            self._serve(entry, compiled)
        del compiled  # This may be the last reference to an evicted lexer
        if self._is_trim_due and _malloc_trim:
            self._is_trim_due, self._peak_bytes = False, 0
            _malloc_trim(0)

    def _serve(self, entry: _Entry, compiled: _Compiled | None) -> None:
        """Works on the entry's first task until it is done, or for one slice of a replay."""
        task, started_s = entry.tasks[0], time.thread_time()
        failure, is_done = None, True
        entry.last_used_at = time.monotonic()
        try:
            if not task.sequence.is_finished():
                is_done = self._advance(entry, compiled or self._compile(entry), task)
        except GrammarError as error:
            # A lexer that has met a limit is broken for all its sequences, but a new one may have room.
            entry.compiled = None
            failure = Failure(400, f"the grammar cannot be used: {error}")
            is_done, task.was_retried = task.was_retried, True
        except BaseException as error:  # a panic in Rust is no `Exception`, but must be reported too
            log.exception("cannot follow a grammar")
            entry.compiled = None
            failure = Failure(500, f"this worker cannot follow grammars: {str(error)[:MAX_REASON_CHARS]}")
        with self._lock:
            entry.virtual_time_s += time.thread_time() - started_s
            if is_done:
                entry.tasks.popleft()
                entry.replaying_since = None
            if entry.tasks:
                self._schedule(entry)
        if is_done:
            task.done(failure)

    def _compile(self, entry: _Entry) -> _Compiled:
        started_s = time.thread_time()
        start = self._compile_grammar(entry.grammar)
        raise_if_failed(start)
        size = entry.slow_compiled_bytes or int((time.thread_time() - started_s) * _BYTES_PER_CPU_S)
        # One grammar alone must leave room for its lexer to grow, or it would be compiled for every token.
        entry.compiled = compiled = _Compiled(start, min(size, self.budget_bytes * 3 // 4))
        self._evict_over_budget()
        return compiled

    def _advance(self, entry: _Entry, compiled: _Compiled, task: _Task) -> bool:
        """Returns whether the sequence has caught up with its tokens, and the job has run."""
        started_s, tokens = time.thread_time(), task.sequence.tokens
        position = compiled.positions.get(task.sequence)
        if position is None:
            position = compiled.positions[task.sequence] = _Position(compiled.start.deep_copy())
        self._consume_slice(compiled, position, tokens)
        if has_caught_up := position.num_consumed == len(tokens):
            latest = position.matcher
            task.job(latest)
            compiled.has_served = True
        else:
            entry.replaying_since = entry.replaying_since or time.monotonic()
            latest = compiled.start.deep_copy()
            latest.compute_bitmask()  # only a mask refills the lexer's fuel, which a replay spends too
            raise_if_failed(latest)
        compiled.uncharged_cpu_s += time.thread_time() - started_s
        if compiled.uncharged_cpu_s >= _CPU_S_BETWEEN_CHARGES and _charge(compiled, latest):
            if not compiled.has_served and compiled.grown_bytes > self.budget_bytes:
                raise GrammarError(
                    f"following it this far takes more than the {self.budget_bytes >> 20} MiB that "
                    f"--grammar-cache-size-mb allows. {ADVICE}"
                )
            self._evict_over_budget()
        return has_caught_up

    def _consume_slice(self, compiled: _Compiled, position: _Position, tokens: list[int]) -> None:
        started_s, first, spent_s = time.thread_time(), position.num_consumed, 0.0
        while position.num_consumed < len(tokens) and spent_s < _REPLAY_SLICE_S:
            position.matcher.consume_token(tokens[position.num_consumed])
            position.num_consumed += 1
            spent_s = time.thread_time() - started_s
        raise_if_failed(position.matcher)
        unusual_s = spent_s - (position.num_consumed - first) * _USUAL_CONSUME_S
        compiled.grown_bytes += int(max(0.0, unusual_s) * _PARSER_BYTES_PER_CPU_S)
        if spent_s >= _REPLAY_SLICE_S:
            # `consume_token` holds the GIL. These pauses leave it to the engine for half of the time or more.
            with self._gil_pause:
                time.sleep(2 * spent_s)

    def _evict_over_budget(self) -> None:
        """Drops compiled grammars until the rest fit the budget."""
        now = time.monotonic()

        def gain(entry: _Entry) -> float:
            """Ranks entries for eviction by their idle time and their growth, which a rebuild frees."""
            compiled = entry.compiled
            size = compiled.grown_bytes + compiled.compiled_bytes / 16 if compiled else 0
            return size * (1 + now - entry.last_used_at)

        with self._lock:
            entries = [entry for entry in self._entries if entry.compiled]
            used_bytes = sum(map(_size, entries))
            self._peak_bytes = max(self._peak_bytes, used_bytes)
            self._is_trim_due = self._peak_bytes - used_bytes > self.budget_bytes // 8
            if (excess := used_bytes - self.budget_bytes) <= 0:
                return
            # The oldest replay is spared, so that sequences cannot evict each other for ever.
            replaying = (entry for entry in entries if entry.replaying_since)
            spared = min(replaying, key=lambda entry: entry.replaying_since or 0.0, default=None)
            for entry in sorted(entries, key=gain, reverse=True):
                if excess > 0 and (entry is not spared or (entry.compiled and entry.compiled.has_served)):
                    excess -= _size(entry)
                    entry.compiled = None
                    self.num_evictions += 1


def _size(entry: _Entry) -> int:
    compiled = entry.compiled
    return compiled.compiled_bytes + compiled.grown_bytes if compiled else 0


def _charge(compiled: _Compiled, latest: LLMatcher) -> bool:
    """Adds what the lexer has grown by since the last charge. Returns whether the entry may have grown."""
    grown = compiled.uncharged_cpu_s * _BYTES_PER_CPU_S
    if (fuel := fuel_spent(latest)) is not None:
        if fuel < compiled.charged_fuel:  # this matcher reused its last mask, so its count is out of date
            return False
        grown = min(grown, (fuel - compiled.charged_fuel) * _BYTES_PER_FUEL)
        compiled.charged_fuel = fuel
    compiled.grown_bytes += int(grown)
    compiled.uncharged_cpu_s = 0.0
    return True


def fuel_spent(matcher: LLMatcher) -> int | None:
    """Returns the fuel that the lexer had spent in all when this matcher last computed a mask.

    llguidance reports that only in the text of an error, so a copy of the matcher is made to fail.
    """
    copy = matcher.deep_copy()
    copy.consume_token(_NO_SUCH_TOKEN)
    found = re.search(r'\n  "lexer_cost": (\d+)', copy.get_error())
    return int(found[1]) if found else None
