"""Drafts what followed when a request's last tokens came up before, in its prompt or its answer."""

from itertools import cycle, islice

from ..request import Request
from ..scheduler.output import RunnerOutput, SchedulerOutput

_WINDOWS = (2, 3, 4, 6, 8)  # how many last tokens are looked for; the longest that is found counts


class NgramDrafter:
    def may_draft(self, request: Request, count: int) -> bool:
        text = _text_of(request)
        return text.rfind(text[-_WINDOWS[0] :], 0, -1) >= 0

    def plan(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        """It needs no device."""
        return None

    def commit(self, outcome: RunnerOutput) -> None:
        """As `plan`."""

    def draft(self, request: Request, count: int) -> list[int]:
        text = _text_of(request)
        follows = len(text)
        for window in _WINDOWS:  # a longer match ends where a shorter one does, so all take one pass
            if (at := text.rfind(text[-window:], 0, min(follows, len(text) - 1))) < 0:
                break
            follows = at + window
        # A match close to the end means that the tokens go round in a loop.
        return list(islice(cycle(request.tokens[follows : follows + count]), count))


def _text_of(request: Request) -> str:
    record = request.speculation
    record.text += "".join(map(chr, request.tokens[len(record.text) :]))
    return record.text
