"""Finds where an HTTP/1.1 request's head and body end, and enforces the limits on everything but the body.

The HTTP server parses the same bytes afterwards. This pass exists because uvicorn has no limit on a head,
neither uvicorn nor aiohttp has one on chunks, and both parse pipelined requests ahead of their turn.
"""

import re

import httptools

from ..api.errors import ApiError

MAX_HEADER_BYTES = 2**16  # the request line, headers, chunk extensions and trailers together
MAX_HEADERS = 256  # trailers included
MAX_CHUNKS = 2**17

_LEADING_BLANK_LINES = re.compile(rb"[\r\n]+")
_METHOD_AND_PATH = re.compile(rb"[A-Z]{1,16} ([^?\s]{1,256})")
_CHUNK_SIZE = re.compile(rb"[0-9A-Fa-f]{1,16}")
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class RequestFraming:
    """Splits one request off a buffer of received bytes, and leaves any pipelined request in the buffer."""

    def __init__(self) -> None:
        self.method = b""  # known once the head is complete
        self.path = ""  # the start of the URL's path, which decides the shape of an error
        self.is_complete = False
        self.has_begun = False  # blank lines before a request do not count
        self._header_bytes = self._num_chunks = 0
        self._is_in_trailers = False
        self._start_head()

    def pop_part(self, buffer: bytearray) -> bytes:
        """Removes and returns the whole head, or else the next part of the body.

        Returns no bytes if more must arrive first. Raises `ApiError` for a request that is malformed or
        beyond a limit.
        """
        if not self.method:
            return self._pop_head(buffer)
        if self._body_bytes_due:
            part = _remove_prefix(buffer, self._body_bytes_due)
            self._body_bytes_due -= len(part)
            self.is_complete = not (self._body_bytes_due or self._is_chunked)
            return part
        return self._pop_chunk_line(buffer)

    def _start_head(self) -> None:
        self._parser: httptools.HttpRequestParser | None = None
        self._parsed_bytes = self._num_headers = self._body_bytes_due = 0
        self._is_chunked = False

    def _pop_head(self, buffer: bytearray) -> bytes:
        if blank := _LEADING_BLANK_LINES.match(buffer):
            self._header_bytes += len(_remove_prefix(buffer, blank.end()))
        self.has_begun = bool(buffer)
        blank_line = buffer.find(b"\r\n\r\n", max(self._parsed_bytes - 3, 0))
        end = len(buffer) if blank_line < 0 else blank_line + 4
        if start := _METHOD_AND_PATH.match(buffer):
            self.path = start[1].decode("latin-1")
        if end > MAX_HEADER_BYTES and buffer.find(b"\n", 0, MAX_HEADER_BYTES) < 0:
            raise ApiError(414, f"the URL is longer than the limit of {MAX_HEADER_BYTES} bytes")
        self._check_limits(end)
        # The parser sees a head as it arrives, so that what is not HTTP is refused at once.
        parser = self._parser = self._parser or httptools.HttpRequestParser(self)
        try:
            parser.feed_data(buffer[self._parsed_bytes : end])
        except httptools.HttpParserUpgrade:
            # Java's client sends an `Upgrade` header, which would make the parser skip the body. No route
            # upgrades, so the header is removed.
            buffer[:end], num_removed = _UPGRADE_HEADER.subn(b"", buffer[:end])
            if not num_removed:
                raise ApiError(400, "this server is not a proxy, and opens no tunnels") from None
            self._start_head()
            return self._pop_head(buffer)
        except httptools.HttpParserError as error:
            raise ApiError(400, f"the request is not valid HTTP/1.1: {error}") from None
        self._parsed_bytes = end
        self._check_limits(end)
        if blank_line < 0:
            return b""
        self.method, self._parser = parser.get_method(), None
        self._header_bytes += end
        self.is_complete = not (self._body_bytes_due or self._is_chunked)
        return _remove_prefix(buffer, end)

    def on_header(self, name: bytes, value: bytes) -> None:
        """The parser calls this for each header. It has validated the value, and refuses two lengths."""
        self._num_headers += 1
        if (name := name.lower()) == b"content-length":
            self._body_bytes_due = int(value)
        elif name == b"transfer-encoding":
            self._is_chunked |= b"chunked" in value.lower()

    def _pop_chunk_line(self, buffer: bytearray) -> bytes:
        """Removes and returns a chunk's size line, a trailer, or the blank line that ends the body."""
        if (line_bytes := buffer.find(b"\r\n")) < 0:
            self._check_limits(len(buffer))
            return b""
        if self._is_in_trailers:
            self._header_bytes += line_bytes
            self._num_headers += bool(line_bytes)
            self.is_complete = not line_bytes
        elif digits := _CHUNK_SIZE.match(buffer):
            size = int(digits[0], 16)
            self._header_bytes += line_bytes - digits.end()
            self._body_bytes_due = size and size + len(b"\r\n")
            self._is_in_trailers = not size
            self._num_chunks += 1
        else:
            raise ApiError(400, "the request is not valid HTTP/1.1: a chunk does not begin with its size")
        if self._num_chunks > MAX_CHUNKS:
            raise ApiError(413, f"the body has more than the limit of {MAX_CHUNKS} chunks")
        self._check_limits(0)
        return _remove_prefix(buffer, line_bytes + 2)

    def _check_limits(self, pending_bytes: int) -> None:
        if self._header_bytes + pending_bytes > MAX_HEADER_BYTES:
            what = "headers, chunk extensions and trailers" if self.method else "URL and headers"
            raise ApiError(431, f"the {what} are larger than the limit of {MAX_HEADER_BYTES} bytes")
        if self._num_headers > MAX_HEADERS:
            raise ApiError(431, f"the request has more than the limit of {MAX_HEADERS} headers")


def _remove_prefix(buffer: bytearray, num_bytes: int) -> bytes:
    prefix = bytes(buffer[:num_bytes])
    del buffer[:num_bytes]
    return prefix
