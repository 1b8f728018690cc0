"""The default back end of the response store, which keeps records in the server's own memory."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...errors import ApiError
from .base import Record, Section

# These estimate what Python needs besides the JSON text itself.
_RECORD_OVERHEAD_BYTES = 800
_VALUE_OVERHEAD_BYTES = 160
_REFERENCE_BYTES = 8


@dataclass(slots=True)
class _SharedValue:
    data: bytes
    num_references: int = 0


class MemoryBackend:
    """Implements `StoreBackend` within `max_bytes`, by evicting the least recently used records.

    Records share their equal items. Each turn of a conversation therefore adds only its new items and one
    reference for each earlier item, whether the client sends the history itself or names a stored response.
    """

    def __init__(self, max_bytes: int, ttl_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._ttl_s = ttl_s
        self._clock = clock
        self._records: OrderedDict[str, Record] = OrderedDict()  # the least recently used is first
        self._expiry_times: OrderedDict[str, float] = OrderedDict()  # the oldest is first
        self._values: dict[bytes, _SharedValue] = {}

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise ApiError(
                413,
                f"the response and its history need {num_bytes} bytes, and the response store holds "
                f"{self._max_bytes}; send `store: false`, or raise --response-store-size-mb",
                "store",
            )

    async def check_writable(self) -> None:
        """Never raises, because eviction always makes room."""

    async def write(self, response_id: str, record: Record) -> None:
        unshared_bytes = sum(len(value) + _VALUE_OVERHEAD_BYTES for value in set(_values_in(record)))
        self.check_size(_overhead_bytes(record) + unshared_bytes)
        self._remove_expired()
        self._remove(response_id)
        self._records[response_id] = {section: self._share(values) for section, values in record.items()}
        self._expiry_times[response_id] = self._clock() + self._ttl_s
        self.num_bytes += _overhead_bytes(record)
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._records)))

    async def read(self, response_id: str, section: Section) -> Sequence[bytes] | None:
        self._remove_expired()
        if response_id not in self._records:
            return None
        self._records.move_to_end(response_id)
        return self._records[response_id][section]

    async def delete(self, response_id: str) -> bool:
        self._remove_expired()
        return self._remove(response_id)

    def _share(self, values: Iterable[bytes]) -> tuple[bytes, ...]:
        """Returns the store's own copy of each value, and counts one more reference to it."""
        copies = []
        for value in values:
            if (shared := self._values.get(value)) is None:
                shared = self._values[value] = _SharedValue(value)
                self.num_bytes += len(value) + _VALUE_OVERHEAD_BYTES
            shared.num_references += 1
            copies.append(shared.data)
        return tuple(copies)

    def _remove(self, response_id: str) -> bool:
        if (record := self._records.pop(response_id, None)) is None:
            return False
        del self._expiry_times[response_id]
        self.num_bytes -= _overhead_bytes(record)
        for value in _values_in(record):
            shared = self._values[value]
            shared.num_references -= 1
            if not shared.num_references:
                del self._values[value]
                self.num_bytes -= len(value) + _VALUE_OVERHEAD_BYTES
        return True

    def _remove_expired(self) -> None:
        now = self._clock()
        while self._expiry_times:
            response_id, expiry_time = next(iter(self._expiry_times.items()))
            if expiry_time > now:
                return
            self._remove(response_id)


def _values_in(record: Record) -> Iterator[bytes]:
    return (value for values in record.values() for value in values)


def _overhead_bytes(record: Record) -> int:
    """Returns the size of a record without the values that it may share."""
    return _RECORD_OVERHEAD_BYTES + _REFERENCE_BYTES * sum(map(len, record.values()))
