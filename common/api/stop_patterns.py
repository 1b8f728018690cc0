"""A client's regular expressions, searched for on the event loop without letting them hold it."""

import math
import re
import time
from collections.abc import Sequence
from typing import Self

import regex

from .errors import ApiError

MAX_STOP_PATTERNS = 16
MAX_MATCH_CHARS = 1024
MAX_REPEATS = 20_000

_SPARE_S = 0.1
_EARNED_PER_SEARCH_S = 100e-6


class SearchBudget:
    """The patterns of one request, and the processor time that they may take over all its answers."""

    def __init__(self) -> None:
        self.left_s = _SPARE_S
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def compile(self, pattern: str, param: str) -> "regex.Pattern[str]":
        if pattern not in self._compiled:
            if len(self._compiled) == MAX_STOP_PATTERNS:
                raise ApiError(400, f"a request may have {MAX_STOP_PATTERNS} different stop patterns", param)
            self._compiled[pattern] = _compile(pattern, param)
        return self._compiled[pattern]


class StopPatterns:
    def __init__(self, patterns: Sequence["regex.Pattern[str]"], budget: SearchBudget, param: str) -> None:
        self._patterns = patterns
        self._budget = budget
        self._param = param

    @classmethod
    def of(cls, patterns: Sequence[str], budget: SearchBudget, param: str) -> Self | None:
        return cls([budget.compile(each, param) for each in patterns], budget, param) if patterns else None

    def search(self, text: str, start: int) -> tuple[tuple[int, int] | None, int]:
        """The span of the first match from `start` on, and the start of the first unfinished one."""
        budget, began_s = self._budget, time.thread_time()
        try:
            found = [
                pattern.search(text, start, partial=True, concurrent=False, timeout=_SPARE_S)
                for pattern in self._patterns
                if time.thread_time() - began_s < budget.left_s
            ]
        except TimeoutError:
            found = []
        if len(found) < len(self._patterns):
            raise ApiError(400, f"`{self._param}` takes too long to search for; simplify it", self._param)
        earned_s = _EARNED_PER_SEARCH_S * len(found)
        budget.left_s = min(_SPARE_S, budget.left_s + earned_s - (time.thread_time() - began_s))
        whole = min((match.span() for match in found if match and not match.partial), default=None)
        return whole, min((match.start() for match in found if match), default=len(text))


def _compile(pattern: str, param: str) -> "regex.Pattern[str]":
    def refusal(cause: object) -> ApiError:
        return ApiError(400, f"`{param}` has the pattern {pattern!r}, which cannot be used: {cause}", param)

    # `regex` unrolls counted repeats as it compiles, and verbose mode could hide their counts.
    if re.search(r"\(\?[\w-]*x", pattern):
        raise refusal("verbose mode is not supported")
    if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:
        raise refusal(f"its repeat counts multiply to more than {MAX_REPEATS}")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        matches_nothing = compiled.match("", timeout=_SPARE_S)
    except Exception as error:  # its parser raises several kinds
        raise refusal(error) from None
    if matches_nothing:
        raise refusal("it matches the empty text")
    return compiled
