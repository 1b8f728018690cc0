"""Tokenises a long text in overlapping windows, with the same result as one call on the whole text.

The tokenizers library needs up to 400 bytes of memory for each byte of its input, so 2 MiB of text would take
800 MB. `Tokenizer.encode` therefore sends long texts here. Two windows are joined only at a seam: a stretch
of text, well inside both, for which both give the same tokens and the same word boundaries. Under BPE, a
token sequence is the encoding of its text if each pair of adjacent tokens is, so the joined result is exact.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from ..errors import ApiError
from .token_ids import shared_token_id

MAX_WHOLE_BYTES = 2**18  # a longer text is tokenised in windows
WINDOW_CHARS = 2**16
MAX_WINDOW_CHARS = 2**18  # a window without a seam is doubled, up to this size
_MARGIN_CHARS = 1024  # the length of a seam, and its distance from the edge of either window
_RESTART_SHIFTS = 16


class _Window:
    """The tokens of one stretch of the text, and the position in the whole text at which each starts."""

    def __init__(self, tokenizer: Any, text: str, start: int, length: int) -> None:
        self.start, self.end = start, min(start + length, len(text))
        (self._encoding,) = tokenizer.encode_batch([text[start : self.end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def position_of(self, index: int) -> int:
        """Returns where a token starts in the whole text. Few are needed, so they are not listed ahead."""
        return self.start + int(self._encoding.token_to_chars(index)[0])

    def index_at(self, position: int) -> int:
        """Returns the index of the first token that starts at this position of the text, or after it."""
        return bisect_left(range(len(self.ids)), position, key=self.position_of)

    def tokens_in_seam(self, seam: int) -> list[tuple[int, int, bool]]:
        """Returns each token's id, its position, and whether it continues a word."""
        word_of = self._encoding.token_to_word
        return [
            (self.ids[index], self.position_of(index), word_of(index) == word_of(max(index - 1, 0)))
            for index in range(self.index_at(seam), self.index_at(seam + _MARGIN_CHARS))
        ]


def encode_in_windows(
    tokenizer: Any, text: str, *, add_special_tokens: bool, enough: int | None = None
) -> list[int]:
    """Encodes the text with a `tokenizers.Tokenizer` that has a BPE model, or stops at `enough` tokens."""
    ids, after = special_tokens_around(tokenizer) if add_special_tokens else ([], [])
    for part in _joined_windows(tokenizer, text):
        ids += map(shared_token_id, part)
        if enough and len(ids) >= enough:
            return ids
    ids += after
    return ids


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that the post-processor puts before a text, and those that it puts after."""
    example = tokenizer.encode("a")
    text_indices = [index for index, sequence in enumerate(example.sequence_ids) if sequence is not None]
    if not text_indices:
        return example.ids, []
    return example.ids[: text_indices[0]], example.ids[text_indices[-1] + 1 :]


def _joined_windows(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """Yields the tokens from each seam to the next. Raises a 400 if the largest window has no seam."""
    window, done = _Window(tokenizer, text, 0, WINDOW_CHARS), 0  # the tokens before `done` have been yielded
    while window.end < len(text):
        length = window.end - window.start
        if found := _find_seam(tokenizer, text, window):
            seam, next_start = found
            yield window.ids[window.index_at(done) : window.index_at(seam)]
            window, done = _Window(tokenizer, text, next_start, WINDOW_CHARS), seam
        elif length < MAX_WINDOW_CHARS:
            window = _Window(tokenizer, text, window.start, 2 * length)
        else:
            where = f"the {length} characters from position {window.start} on"
            cause = "are mostly one run of white space, or have no other place at which to split them"
            raise ApiError(400, f"the text cannot be tokenised: {where} {cause}")
    yield window.ids[window.index_at(done) :]


def _find_seam(tokenizer: Any, text: str, window: _Window) -> tuple[int, int] | None:
    """Returns a seam in the last three quarters of the window, and where the next window has to start."""
    earliest = window.start + (window.end - window.start) // 4
    # Pre-tokenizers look ahead to the end of a run of white space, which may lie beyond the window.
    seams = range(window.end - 2 * _MARGIN_CHARS, earliest, -_MARGIN_CHARS)
    seam = next((each for each in seams if not text[each : each + _MARGIN_CHARS].isspace()), None)
    if seam is None or not (expected := window.tokens_in_seam(seam)):
        return None
    # In a run such as `aaaa` or `1234`, the tokens depend on where the window starts, so several are tried.
    token_start = window.position_of(window.index_at(seam - _MARGIN_CHARS))
    for start in range(token_start, token_start - _RESTART_SHIFTS, -1):
        if _Window(tokenizer, text, start, window.end - start).tokens_in_seam(seam) == expected:
            return seam, start
    return None
