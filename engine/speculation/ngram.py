"""N-gram drafting, also called prompt lookup. It needs no draft model and no device."""

from itertools import cycle, islice

from ..request import Request
from ..scheduler.output import RunnerOutput, SchedulerOutput

_NGRAM_SIZES = (2, 3, 4, 6, 8)


class NgramDrafter:
    """A `Drafter` that finds an earlier occurrence of a request's last tokens, and drafts what followed.

    It uses the longest n-gram that it finds, and of that the latest occurrence.
    """

    def may_draft(self, request: Request, count: int) -> bool:
        text = _text_of(request)
        return text.rfind(text[-_NGRAM_SIZES[0] :], 0, -1) >= 0

    def schedule(self, requests: list[Request], count: int) -> SchedulerOutput | None:
        return None

    def update_from_output(self, output: RunnerOutput) -> None:
        """The scheduler never calls this, because `schedule` returns no step."""

    def draft(self, request: Request, count: int) -> list[int]:
        text = _text_of(request)
        match_end = len(text)
        for size in _NGRAM_SIZES:  # A longer match ends where a shorter one does, so one pass finds all.
            if (start := text.rfind(text[-size:], 0, min(match_end, len(text) - 1))) < 0:
                break
            match_end = start + size
        # A match close to the end means that the output is looping, so the draft repeats the loop.
        return list(islice(cycle(request.tokens[match_end : match_end + count]), count))


def _text_of(request: Request) -> str:
    """Returns the request's tokens as a string, and converts only those that are new."""
    state = request.speculation
    state.text += "".join(map(chr, request.tokens[len(state.text) :]))
    return state.text
