"""Takes the long strings out of a large JSON body before it is parsed. Nearly all of them are images.

`JsonBudget.parse_body` passes over a text several times, and one emoji makes each of its characters take four
bytes. A body with photos is mostly base64, which needs none of that. So each long string is decoded by
itself, and a number that no client can guess holds its place while the rest is parsed.
"""

import contextlib
import secrets

import msgspec

_STRIDE = 2**14  # a string of twice this length is always found
_SLICE_BYTES = 2**20  # the decoder holds the GIL
_BACKSLASH = ord("\\")

_decode_string = msgspec.json.Decoder(str).decode


def lift_long_strings(body: bytes) -> tuple[bytes, dict[str, str]]:
    """Returns a UTF-8 body without its long strings that are ASCII and hold no quote, and those strings.

    Each string is listed under the text of the float that has replaced it.
    """
    view, prefix = memoryview(body), f"0.{secrets.randbelow(10**15):015}e"
    kept: list[bytes | memoryview] = []
    strings: dict[str, str] = {}
    copied, position = 0, _STRIDE
    while (end := body.find(b'"', position)) >= 0:
        start = body.rfind(b'"', copied, position)
        position = end + _STRIDE
        if start > 0 and end - start > _STRIDE and (text := _value_between(body, start, end)) is not None:
            strings[number := f"{prefix}{len(strings)}"] = text
            kept += view[copied:start], f" {number} ".encode()
            copied = end + 1
    return b"".join([*kept, view[copied:]]) if strings else body, strings


def _value_between(body: bytes, start: int, end: int) -> str | None:
    """Decodes the string between two quotes, unless they may be anything but the ends of a string value."""
    # In valid JSON, no letter or slash follows a closing quote.
    first = body[start + 1 : start + 2]
    is_opening = body[start - 1] != _BACKSLASH and (first.isalpha() or first in b"/\\")
    if not is_opening or body[end + 1 : end + 64].lstrip()[:1] not in (b",", b"]", b"}"):
        return None
    pieces, position = [], start + 1
    while position < end:
        piece, size = _decode_slice(
            body[position : min(position + _SLICE_BYTES, end)], position + _SLICE_BYTES >= end
        )
        # Base64 has few escapes. A text that is mostly escapes would be slow to encode again.
        if not (piece and piece.isascii()) or 2 * size > 3 * len(piece) + 16:
            return None
        pieces.append(piece)
        position += size
    return "".join(pieces)


def _decode_slice(text: bytes, is_last: bool) -> tuple[str, int]:
    """Decodes part of a JSON string, up to its last whole escape. Returns the text and the bytes used."""
    for size in range(len(text), len(text) - (1 if is_last else len(r"\u0000")), -1):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            return _decode_string(b'"%b"' % text[:size]), size
    return "", 0
