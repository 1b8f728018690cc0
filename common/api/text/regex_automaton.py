"""Compiles `stop_regex` patterns to an NFA that searches an answer as it is generated.

`stop_checker.py` feeds the text of each token to the automaton. Regex libraries cannot resume a search, so
they would read all the held-back text again for every token, and a pattern such as `.{0,300}END` would be
too slow. Here each character is read once, at a cost that the automaton's size bounds.

The search is a Pike VM. A state of the NFA is one character position of the pattern, with counted repeats
written out. A thread is a match in progress: a state, and the position in the text at which the match began.
Threads are kept in the order in which a backtracking engine would try them, so the match is the one that
Python's `re` finds. `re` itself parses the pattern, and evaluates its character sets and assertions.
"""

import bisect
import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]  # Python has no public parser for patterns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The limit on an automaton's size: its edges, plus `_COST_PER_SET` for each distinct character set.
MAX_SIZE = 8192
STEP_OVERHEAD = 512  # the fixed cost of one step, in the same unit
_COST_PER_SET = 4
_BUILD_WORK_PER_SIZE = 32  # a pattern that is slow to build, such as `(){99999}`, counts as large
_MAX_CACHE_BYTES = 2**22
_CACHE_ENTRY_BYTES = 512

# Two states are special. `_START` consumes any character, so that a match can begin at every position.
_START, _ACCEPT = 0, 1
_END_OF_ROUND = -1  # while a repeat is built, it stands for whatever follows one round of the repeat
_UNSUPPORTED = {
    "ASSERT": "look-ahead and look-behind are",
    "ASSERT_NOT": "look-ahead and look-behind are",
    "FAILURE": "look-ahead and look-behind are",
    "GROUPREF": "back-references are",
    "GROUPREF_EXISTS": "conditional groups are",
    "ATOMIC_GROUP": "atomic groups are",
    "POSSESSIVE_REPEAT": "possessive repeats are",
}

# Edges in order of priority. Each is a target state and a bit mask of the assertions that must hold.
_Edges = list[tuple[int, int]]
_Indices = NDArray[np.intp]

# Python warns about sets such as `[[a]`. A client's pattern must not write to the server's log.
warnings.filterwarnings("ignore", "Possible (nested )?set", FutureWarning)


class TooLarge(Exception):
    """The patterns need a larger automaton than the limit allows."""


class Span(NamedTuple):
    """A match."""

    start: int
    end: int
    pattern: int  # counts the automaton's patterns in the order in which they were added


class Threads(NamedTuple):
    """The matches in progress, in order of priority. The last one is always in the state `_START`."""

    states: bytes  # an int16 for each thread
    starts: _Indices

    @classmethod
    def at(cls, position: int) -> "Threads":
        """Returns the threads of a search that begins at this position."""
        return cls(np.int16(_START).tobytes(), np.array([position]))


class StepCache:
    """Caches the steps of one request's automata, as a lazily built DFA does, and counts the misses."""

    def __init__(self) -> None:
        self.entries: dict[tuple[object, ...], Any] = {}
        self.work = 0  # the cost of all misses, in the unit of `MAX_SIZE`
        self._num_bytes = 0

    def add(self, key: tuple[object, ...], value: Any, num_bytes: int, work: int) -> None:
        self.work += work
        self._num_bytes += _CACHE_ENTRY_BYTES + num_bytes
        if self._num_bytes > _MAX_CACHE_BYTES:
            self.entries.clear()
            self._num_bytes = 0
        self.entries[key] = value


def parse(pattern: str) -> Any:
    """Returns Python's syntax tree for the pattern. Raises `ValueError` if it is malformed."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would silently read it as a set of letters
        raise ValueError("POSIX classes such as [:alpha:] are not supported")
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None


class AutomatonBuilder:
    """Adds patterns to one NFA. It builds each backwards, so that a state's successors already exist."""

    def __init__(self, max_size: int) -> None:
        self.edges: list[_Edges] = [[], []]  # those that leave each state
        self.set_of_state = [0, 0]  # an index into `sets`
        self.sets: dict[str, tuple[int, re.Pattern[str]]] = {"": (0, re.compile(".", re.DOTALL))}
        self.assertions: dict[str, tuple[int, re.Pattern[str]]] = {}
        self.pattern_ends: list[int] = []  # the number of states after each pattern was added
        self.size = 0
        self._max_size = max_size
        self._work = 0

    def add(self, tree: Any) -> None:
        """Adds a parsed pattern, with a lower priority than the earlier ones.

        Raises `TooLarge`, or `ValueError` for syntax that an NFA cannot express.
        """
        self.edges[_START] += self._sequence(tree, tree.state.flags, [(_ACCEPT, 0)])
        self.pattern_ends.append(len(self.edges))
        self.size = sum(map(len, self.edges)) + _COST_PER_SET * len(self.sets)
        self.size = max(self.size, self._work // _BUILD_WORK_PER_SIZE)
        if self.size > self._max_size:
            raise TooLarge

    def _sequence(self, nodes: Any, flags: int, after: _Edges) -> _Edges:
        """Returns the edges that enter these nodes. `after` holds the edges that follow them."""
        self._spend(1)
        for node in reversed(nodes):
            after = list(dict.fromkeys(self._node(node, flags, after)))
            self._spend(len(after))
        return after

    def _node(self, node: Any, flags: int, after: _Edges) -> _Edges:
        operator, argument = str(node[0]), node[1]
        match operator:
            case "SUBPATTERN":
                _, added, removed, nodes = argument
                return self._sequence(nodes, _compiler._combine_flags(flags, added, removed), after)
            case "BRANCH":
                return [edge for nodes in argument[1] for edge in self._sequence(nodes, flags, after)]
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(argument, operator == "MIN_REPEAT", flags, after)
            case "AT":
                bit = 1 << self._index(self.assertions, node, flags & (re.MULTILINE | re.UNICODE))
                return [(target, required | bit) for target, required in after]
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                self.set_of_state.append(self._index(self.sets, node, flags))
                self.edges.append(after)
                return [(len(self.edges) - 1, 0)]
        raise ValueError(f"{_UNSUPPORTED.get(operator, f'{operator} is')} not supported")

    def _repeat(self, argument: Any, is_lazy: bool, flags: int, after: _Edges) -> _Edges:
        least, most, nodes = argument
        is_loop = most == _parser.MAXREPEAT
        entry = after
        for _ in range(1 if is_loop else most - least):
            first_state, next_round = len(self.edges), entry
            body = self._sequence(nodes, flags, [(_END_OF_ROUND, 0)])
            # Python leaves a repeat after an optional round that matched no text.
            one_round = self._resolve(body, after)
            entry = after + one_round if is_lazy else one_round + after
            for state in range(first_state, len(self.edges)):
                self.edges[state] = self._resolve(self.edges[state], entry if is_loop else next_round)
            if is_loop and least:  # the loop's states also serve as the last required round
                entry, least = self._resolve(body, entry), least - 1
        for _ in range(least):
            entry = self._sequence(nodes, flags, entry)
        return entry

    def _resolve(self, edges: _Edges, following: _Edges) -> _Edges:
        """Replaces each edge to `_END_OF_ROUND` by the edges that follow the round."""
        resolved: _Edges = []
        for target, required in edges:
            replacements = following if target == _END_OF_ROUND else [(target, 0)]
            self._spend(len(replacements))
            resolved += [(state, required | further) for state, further in replacements]
        return list(dict.fromkeys(resolved))

    def _index(self, table: dict[str, tuple[int, re.Pattern[str]]], node: Any, flags: int) -> int:
        """Returns the index of a character set or an assertion in its table, and compiles it if it is new."""
        if (key := f"{node} {flags}") not in table:
            for kind, value in node[1] if str(node[0]) == "IN" else ():
                if str(kind) == "RANGE":  # `re` visits each character of a range, up to U+FFFF
                    self._spend(min(value[1] - value[0], 0xFFFF) // 16)
            table[key] = len(table), _compiler.compile(_parser.SubPattern(_parser.State(), [node]), flags)
        return table[key][0]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _BUILD_WORK_PER_SIZE * self._max_size or len(self.edges) > self._max_size:
            raise TooLarge


class Automaton:
    """A finished NFA, with its edges in flat arrays so that one step advances all threads at once."""

    def __init__(self, builder: AutomatonBuilder, cache: StepCache) -> None:
        edges = [builder.edges[_START] + [(_START, 0)], *builder.edges[1:]]
        self._targets, self._required = np.array([edge for each in edges for edge in each]).T.copy()
        self._num_edges = np.array(list(map(len, edges)))
        self._edge_ends = self._num_edges.cumsum()
        self._set_of_edge = np.array(builder.set_of_state)[self._targets]
        self._sets = [compiled.match for _, compiled in builder.sets.values()]
        self._assertions = [(1 << index, compiled.match) for index, compiled in builder.assertions.values()]
        self._pattern_ends = builder.pattern_ends
        self._cache = cache
        self._id = object()  # a cache key that makes no reference cycle

    def advance(
        self, threads: Threads, text: str, begin: int, offset: int
    ) -> tuple[Threads, Span | None, int]:
        """Reads `text[begin:]`. Positions count from `offset` at `text[0]`.

        Returns the threads before the last character, the span of the first match if there is one, and the
        start of the earliest match in progress. The caller must pass the last character again with the next
        text, because `$` matches before a newline only while that newline ends the text.
        """
        states, starts = threads
        span = None
        for index in range(begin, len(text) + 1):
            if index == len(text) - 1:
                threads = Threads(states, starts)
            character = text[index : index + 1]  # empty at the end, where a thread can only accept
            failed = sum(bit for bit, holds in self._assertions if not holds(text, index))
            key = states, self._sets_containing(character), failed, self._id
            states, parents, accepted = self._cache.entries.get(key) or self._step(key)
            if accepted is not None:
                thread, pattern = accepted
                span = Span(int(starts[thread]), offset + index, pattern)
            if character:
                starts = starts[parents]
                if not span:
                    starts[-1] = offset + index + 1
        return threads, span, span.start if span else int(starts[0])

    def _sets_containing(self, character: str) -> bytes:
        """Returns a flag for each character set. Characters with equal flags share their cached steps."""
        key = character, self._id
        if (flags := self._cache.entries.get(key)) is None:
            flags = bytes(bool(contains(character)) for contains in self._sets)
            self._cache.add(key, flags, len(flags), _COST_PER_SET * len(flags))
        return flags

    def _step(self, key: tuple[bytes, bytes, int, object]) -> tuple[bytes, _Indices, tuple[int, int] | None]:
        """Returns the next states, the thread that each comes from, and any accepting thread and pattern."""
        states = np.frombuffer(key[0], np.int16)
        counts = self._num_edges[states]
        parents = np.arange(len(states)).repeat(counts)
        edges = np.arange(len(parents)) + (self._edge_ends[states] - counts.cumsum())[parents]
        targets, is_open = self._targets[edges], self._required[edges] & key[2] == 0
        accepted = None
        if len(accepting := np.flatnonzero(is_open & (targets == _ACCEPT))):
            thread = int(parents[accepting[0]])
            accepted = thread, bisect.bisect_right(self._pattern_ends, int(states[thread]))
            is_open[accepting[0] :] = False  # only a thread with a higher priority can replace this match
        taken = np.flatnonzero(is_open & np.frombuffer(key[1], np.bool_)[self._set_of_edge[edges]])
        # Of several threads that reach one state, only the first can win.
        first = np.full(len(self._num_edges), len(edges))
        np.minimum.at(first, targets[taken], taken)
        taken = taken[first[targets[taken]] == taken]
        step = targets[taken].astype(np.int16).tobytes(), parents[taken], accepted
        self._cache.add(key, step, len(key[0]) + 10 * len(taken), STEP_OVERHEAD + len(edges))
        return step
