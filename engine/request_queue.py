"""The order in which waiting requests are served."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

T = TypeVar("T")

TURNS_IN_A_ROUND = 4


class RequestQueue(Generic[T]):
    """Higher priorities go first, but one turn a round goes to the oldest, so that none starves."""

    def __init__(self) -> None:
        self._front: OrderedDict[T, None] = OrderedDict()  # have had their turn once, and go before all
        self._by_age: OrderedDict[T, int] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[T, None]] = {}
        self._turns = 0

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
        self._front[item] = None
        self._front.move_to_end(item, last=False)

    def first(self, is_ready: Callable[[T], bool] | None = None) -> T | None:
        """Whose turn it is, of those that are ready. It stays in line."""
        if (self._turns + 1) % TURNS_IN_A_ROUND == 0:
            order = iter(self)
        else:
            priorities = sorted(self._by_priority, reverse=True)
            order = chain(self._front, chain.from_iterable(map(self._by_priority.__getitem__, priorities)))
        return next(filter(is_ready, order) if is_ready else order, None)

    def serve(self, item: T) -> None:
        self._turns += item in self._by_age
        self.remove(item)

    def remove(self, item: T) -> None:
        """Harmless if it is not in line."""
        if (priority := self._by_age.pop(item, None)) is None:
            self._front.pop(item, None)
            return
        del self._by_priority[priority][item]
        if not self._by_priority[priority]:
            del self._by_priority[priority]
