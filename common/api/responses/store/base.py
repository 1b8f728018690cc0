"""Defines the interface of the response store's back ends, which `responses.py` uses."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

# A record holds the response object, every item that came before its output, and its output items.
Section = Literal["response", "input", "output"]
Record = Mapping[Section, Sequence[bytes]]  # each value is the JSON text of one object


class StoreBackend(Protocol):
    """Keeps records under their response's id, for a limited time. Each method may raise an `ApiError`.

    A record holds its whole history, so removing one record never changes another.
    """

    def check_size(self, num_bytes: int) -> None:
        """Raises if a record of this size can never be kept. It may be called on any thread."""

    async def check_writable(self) -> None:
        """Raises if the back end is unreachable or full."""

    async def write(self, response_id: str, record: Record) -> None:
        """Writes all sections of a new record, or none. It never drops a record without raising."""

    async def read(self, response_id: str, section: Section) -> Sequence[bytes] | None:
        """Returns one section, or None if there is no such record."""

    async def delete(self, response_id: str) -> bool:
        """Removes a record, and returns whether there was one."""
