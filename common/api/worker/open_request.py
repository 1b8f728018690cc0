"""A backend's record of one request: who listens, and which samples are still to finish."""

from ...protocol.engine import Submit, TokenEvent
from ..backend import Listener


class OpenRequest:
    __slots__ = ("listener", "samples")

    def __init__(self, request: Submit, listener: Listener) -> None:
        self.listener = listener
        self.samples = set(range(1 if request.embed else request.sampling.samples))  # none once it has ended

    def note(self, event: TokenEvent) -> bool:
        """Whether the listener is to hear it. A cancelled sample's tokens may still be on their way."""
        if event.failure:
            self.samples.clear()
        elif event.sample not in self.samples:
            return False
        elif event.finish or event.embedding is not None:
            self.samples.remove(event.sample)
        return True

    def ends_with(self, sample: int | None) -> bool:
        """Whether cancelling that sample, or all for None, leaves nothing."""
        return sample is None or self.samples == {sample}
