"""What speculation remembers of one request."""

from dataclasses import dataclass

_MISSES_ALLOWED = 3
_LONGEST_REST_TOKENS = 128


@dataclass(slots=True)
class Record:
    text: str = ""  # its tokens as characters, in which Python searches quickly
    misses: int = 0  # drafts in a row of which nothing was kept
    rests_until: int = 0  # it gets no draft while it has fewer tokens

    def note_check(self, kept: int, length: int) -> None:
        self.misses = 0 if kept else self.misses + 1
        if self.misses > _MISSES_ALLOWED:
            self.rests_until = length + min(2**self.misses // 2, _LONGEST_REST_TOKENS)
