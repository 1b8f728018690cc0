"""The priority queue of waiting requests, for the scheduler and the KV connectors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

T = TypeVar("T")

OLDEST_FIRST_EVERY = 4


class RequestQueue(Generic[T]):
    """A queue in which retried and retracted requests go first, and the others by priority and arrival.

    So that a low priority cannot starve, every fourth request that is admitted is the oldest one instead.
    """

    def __init__(self) -> None:
        self._front: OrderedDict[T, None] = OrderedDict()  # admitted before, so they go before all others
        self._by_age: OrderedDict[T, int] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[T, None]] = {}
        self._num_admitted = 0

    def __len__(self) -> int:
        return len(self._front) + len(self._by_age)

    def __contains__(self, item: T) -> bool:
        return item in self._by_age or item in self._front

    def __iter__(self) -> Iterator[T]:
        return chain(self._front, self._by_age)

    @property
    def has_retried(self) -> bool:
        return bool(self._front)

    def add(self, item: T, priority: int, is_retried: bool = False) -> None:
        if is_retried:
            self._front[item] = None
        else:
            self._by_age[item] = priority
            self._by_priority.setdefault(priority, OrderedDict())[item] = None

    def put_back(self, item: T) -> None:
        """Puts an item before all others."""
        self._front[item] = None
        self._front.move_to_end(item, last=False)

    def first(self, is_ready: Callable[[T], bool] | None = None) -> T | None:
        """Returns the next ready item to admit, without removing it."""
        if (self._num_admitted + 1) % OLDEST_FIRST_EVERY == 0:
            order = iter(self)
        else:
            priorities = sorted(self._by_priority, reverse=True)
            order = chain(self._front, chain.from_iterable(map(self._by_priority.__getitem__, priorities)))
        return next(filter(is_ready, order) if is_ready else order, None)

    def mark_admitted(self, item: T) -> None:
        """Removes an item that is being admitted, and counts it towards `OLDEST_FIRST_EVERY`."""
        self._num_admitted += item in self._by_age
        self.remove(item)

    def remove(self, item: T) -> None:
        """Removes the item if it is queued, without counting it as admitted."""
        if (priority := self._by_age.pop(item, None)) is None:
            self._front.pop(item, None)
            return
        del self._by_priority[priority][item]
        if not self._by_priority[priority]:
            del self._by_priority[priority]
