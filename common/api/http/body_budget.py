"""Limits the memory that all large request bodies hold together. The API and `--mini-lb` both use it.

The first `LARGE_BODY_BYTES` of a body are free, so a small request never waits. Beyond that, a body is
charged for the bytes that have arrived, and is read further only while the budget could hold all its
remaining bytes. So the body that was read last can always finish, a short body can overtake longer ones, and
a client that announces 64 MiB but sends nothing holds nothing. TCP flow control holds back the clients that
wait.

Images have a budget of their own, because a few of them outweigh thousands of text prompts. Once a body has
been parsed, the bytes of its images move there. Until then, a body that is too large for text takes only
as much of `MAX_UNPARSED_BYTES` as the largest text would, so that it does not shut out all others.
"""

import asyncio
import contextlib
import io
import math
import mmap
from collections.abc import AsyncIterable, AsyncIterator

from ..errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
MAX_TEXT_BODY_BYTES = 16 * 2**20  # a body without its images
LARGE_BODY_BYTES = 2**17
BODY_TIMEOUT_S = 120.0
MAX_UNPARSED_BYTES = 32 * 2**20  # covers bodies that are arriving, or waiting to be parsed and tokenised
MAX_HELD_BYTES = 256 * 2**20  # also covers the bodies of queued and running requests
# While another body waits for the budget, a body that holds part of it must arrive at this rate.
MIN_BYTES_PER_S = 2**16
RATE_WINDOW_S = 4.0


class BodyBudget:
    """The byte counts of one server's large bodies."""

    def __init__(self, max_image_bytes: int = 0) -> None:
        self.max_image_bytes, self.image_bytes = max_image_bytes, 0
        # Parsing and tokenising can take 300 times a body's size in memory, so large bodies do it one at a
        # time. The others wait on the event loop, and so take no thread away from small requests.
        self.parse_lock = asyncio.Lock()
        self.num_waiting = 0
        self._unparsed_bytes = self._held_bytes = 0
        self._was_freed = asyncio.Event()

    def has_capacity(self, num_bytes: int, divisor: int = 1) -> bool:
        return (
            self._unparsed_bytes + num_bytes // divisor <= MAX_UNPARSED_BYTES
            and self._held_bytes + num_bytes <= MAX_HELD_BYTES
        )

    async def wait_for_capacity(self, num_bytes: int, divisor: int) -> None:
        self.num_waiting += 1
        try:
            while not self.has_capacity(num_bytes, divisor):
                self._was_freed.clear()
                await self._was_freed.wait()
        finally:
            self.num_waiting -= 1

    def add(self, *, unparsed_bytes: int, held_bytes: int) -> None:
        self._unparsed_bytes += unparsed_bytes
        self._held_bytes += held_bytes
        if unparsed_bytes < 0 or held_bytes < 0:
            self._was_freed.set()


class BodyLease(contextlib.AbstractContextManager["BodyLease"]):
    """One request's part of the budget. Its `with` block lasts from the first byte to the response's end."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._unparsed_bytes = self._held_bytes = self._image_bytes = 0
        self._holds_parse_lock = self._has_waited = self._is_waiting = self._has_waited_in_window = False
        self._rate_check: asyncio.TimerHandle | None = None

    def __exit__(self, *_: object) -> None:
        self.finish_parsing(weight=0)
        self._budget.image_bytes -= self._image_bytes

    async def read(self, chunks: AsyncIterable[bytes], content_length: int | None) -> bytes:
        """Reads the whole body, waiting for the budget where necessary.

        Raises a 413 if it is too large, a 408 if it is too slow, or a 429 if the budget stays full.
        """
        max_bytes, size = content_length or MAX_BODY_BYTES, 0
        body: io.BytesIO | mmap.mmap = io.BytesIO()
        _check_size(max_bytes)
        deadline = asyncio.get_running_loop().time() + BODY_TIMEOUT_S
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in chunks:
                    _check_size(size := size + len(chunk))
                    if chunk and size > LARGE_BODY_BYTES:
                        await self._charge(size - LARGE_BODY_BYTES, max_bytes - LARGE_BODY_BYTES)
                        if isinstance(body, io.BytesIO):
                            self._begin_rate_window(timeout)
                            # Many buffers that grow side by side would fragment the heap. An anonymous
                            # mapping takes memory only as it is written, and returns all of it when it is
                            # closed.
                            start, body = body.getvalue(), mmap.mmap(-1, max_bytes, mmap.MAP_PRIVATE)
                            body.write(start)
                    body.write(chunk)
            body.seek(0)
            return body.read(size)
        except TimeoutError:
            raise self._timeout_error(is_early=timeout.when() != deadline) from None
        finally:
            body.close()
            if self._rate_check:
                self._rate_check.cancel()

    async def acquire_parse_lock(self) -> None:
        """Waits until no other large body is being parsed. A small body does not wait."""
        if self._unparsed_bytes:
            self._holds_parse_lock = await self._budget.parse_lock.acquire()

    @contextlib.asynccontextmanager
    async def without_parse_lock(self) -> AsyncIterator[None]:
        """Lets other large bodies be parsed while this request waits for the network."""
        had_lock, self._holds_parse_lock = self._holds_parse_lock, False
        if had_lock:
            self._budget.parse_lock.release()
        yield
        if had_lock:
            await self.acquire_parse_lock()

    def charge_images(self, num_bytes: int, *, from_body_bytes: int = 0) -> None:
        """Counts memory that images hold until the response ends. Raises a 429 or a 413 if there is none.

        `from_body_bytes` of it were counted as the body's so far.
        """
        budget = self._budget
        if budget.image_bytes + num_bytes > budget.max_image_bytes:
            limit = f"{budget.max_image_bytes / 10**6:g} MB (--image-memory-mb)"
            if self._image_bytes + num_bytes > budget.max_image_bytes:
                raise ApiError(413, f"the request's images need more than the server's {limit}")
            raise ApiError(429, f"the images of open requests have filled the server's {limit}; try again")
        budget.image_bytes += num_bytes
        self._image_bytes += num_bytes
        if moved_bytes := min(from_body_bytes, self._held_bytes):
            self._held_bytes -= moved_bytes
            budget.add(unparsed_bytes=0, held_bytes=-moved_bytes)

    async def charge_stored_input(self, num_bytes: int) -> None:
        """Counts the items that a request reads from the response store as if its body had held them."""
        if (num_bytes := num_bytes - LARGE_BODY_BYTES) <= 0:
            return
        if not self._holds_parse_lock:  # the lock's holder must not wait for the bodies that wait for it
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    await self._budget.wait_for_capacity(num_bytes, _divisor(num_bytes))
            except TimeoutError:
                self._has_waited = True
                raise self._timeout_error(is_early=False) from None
        unparsed_bytes = num_bytes // _divisor(num_bytes)
        self._budget.add(unparsed_bytes=unparsed_bytes, held_bytes=num_bytes)
        self._unparsed_bytes += unparsed_bytes
        self._held_bytes += num_bytes
        if not self._holds_parse_lock:
            await self.acquire_parse_lock()

    def finish_parsing(self, weight: int = 1) -> None:
        """Releases the parse lock. From now on the request is charged `weight` times its body's size."""
        if self._holds_parse_lock:
            self._holds_parse_lock = False
            self._budget.parse_lock.release()
        held_bytes = weight * self._held_bytes
        self._budget.add(unparsed_bytes=-self._unparsed_bytes, held_bytes=held_bytes - self._held_bytes)
        self._unparsed_bytes, self._held_bytes = 0, held_bytes

    async def _charge(self, arrived_bytes: int, final_bytes: int) -> None:
        bytes_due, divisor = final_bytes - self._held_bytes, _divisor(final_bytes)
        if not self._budget.has_capacity(bytes_due, divisor):
            self._has_waited = self._is_waiting = self._has_waited_in_window = True
            await self._budget.wait_for_capacity(bytes_due, divisor)
            self._is_waiting = False
        unparsed_bytes = math.ceil(arrived_bytes / divisor)
        self._budget.add(
            unparsed_bytes=unparsed_bytes - self._unparsed_bytes, held_bytes=arrived_bytes - self._held_bytes
        )
        self._unparsed_bytes, self._held_bytes = unparsed_bytes, arrived_bytes

    def _begin_rate_window(self, timeout: asyncio.Timeout) -> None:
        self._has_waited_in_window = self._is_waiting
        self._rate_check = asyncio.get_running_loop().call_later(
            RATE_WINDOW_S, self._check_rate, timeout, self._held_bytes
        )

    def _check_rate(self, timeout: asyncio.Timeout, earlier_bytes: int) -> None:
        """Ends the read if the client was too slow in the last window while other bodies were waiting."""
        is_slow = self._held_bytes - earlier_bytes < MIN_BYTES_PER_S * RATE_WINDOW_S
        if not (is_slow and self._budget.num_waiting) or self._has_waited_in_window:
            self._begin_rate_window(timeout)
        elif not timeout.expired():
            timeout.reschedule(0)

    def _timeout_error(self, *, is_early: bool) -> ApiError:
        if is_early:
            return ApiError(
                408,
                f"the body arrives at under {MIN_BYTES_PER_S} bytes a second while other large bodies wait",
            )
        if self._has_waited:
            return ApiError(
                429,
                f"other large requests have left no room for this body in {BODY_TIMEOUT_S:g} s; try again",
            )
        return ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S:g} s")


def _divisor(body_bytes: int) -> int:
    """Returns by how much a body's bytes are divided where they count against `MAX_UNPARSED_BYTES`."""
    return math.ceil(body_bytes / MAX_TEXT_BODY_BYTES)


def check_text_size(num_bytes: int) -> None:
    if num_bytes > MAX_TEXT_BODY_BYTES:
        limit = f"the limit of {MAX_TEXT_BODY_BYTES} bytes, apart from its images"
        raise ApiError(413, f"the body is larger than {limit}")


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
