"""Groups of layers whose KV shares pages, and how many pages a sequence has in each.

Most models have one group. Where only some layers have a window, the layers repeat in a pattern, and each
place in it is a group. All groups then have pages of one size, which one pool hands out.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Groups:
    """Those without a window are numbered first. A position is a page's index within its sequence."""

    full: int = 1
    sliding: int = 0
    window: int = 0  # in tokens

    @property
    def count(self) -> int:
        return self.full + self.sliding

    def unseen_from(self, position: int, page_size: int) -> int:
        """The leading positions that no token from this position on sees in a window."""
        return max(0, position * page_size + 1 - self.window) // page_size if self.sliding else 0

    def passed(self, tokens: int, page_size: int) -> int:
        """Those that a sequence gives up. With the rest, the same prompt can be resumed from the cache."""
        return self.unseen_from((tokens - 1) // page_size, page_size)

    def held(self, tokens: int, page_size: int) -> int:
        """The pages of a sequence that has been computed."""
        return self.count * -(-tokens // page_size) - self.sliding * self.passed(tokens, page_size)

    def most(self, tokens: int, page_size: int, tokens_in_flight: int) -> int:
        """On the way there. A window's ends lie inside pages, and it moves on a page at a time."""
        positions = -(-tokens // page_size)
        in_window = min(positions, (self.window + tokens_in_flight) // page_size + 4)
        return self.full * positions + self.sliding * in_window
