"""Checks the events of one request against the output that the stand-in model must give."""

from collections.abc import Sequence

from twostroke.common.protocol.engine import Sampling, TokenEvent, pack_logprobs

from .model import expected_tokens, logprobs_of, tokens_of


class Violation(AssertionError):
    """The code under test has broken one of its guarantees."""


class Oracle:
    """Expects each sample's tokens, logprobs and finish reason in order, and nothing after its end."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling, embed: bool = False) -> None:
        self.positions = dict.fromkeys(range(sampling.samples), 0)  # the next position of each open sample
        self.has_begun = False
        self._prompt = prompt
        self._sampling = sampling
        self._embed = embed
        self._expected = [expected_tokens(prompt, sampling, each) for each in self.positions if not embed]

    def check(self, event: TokenEvent) -> None:
        """Raises `Violation` unless the event is a failure, or is the next one of its sample."""
        if event.failure and self.positions:
            self.positions.clear()
            return
        if (position := self.positions.get(event.sample)) is None:
            raise Violation(f"an event came after the end or a cancel: {event}")
        if self._embed:
            _compare(event, "embedding", event.embedding, list(self._prompt))
            _compare(event, "finish", event.finish, "stop")
        else:
            self._check_token(event, position)
        self.has_begun = True
        self.positions[event.sample] += 1
        if event.finish:
            del self.positions[event.sample]

    def _check_token(self, event: TokenEvent, position: int) -> None:
        prompt, sampling, expected = self._prompt, self._sampling, self._expected[event.sample]
        token, finish = expected[position], None
        if position == len(expected) - 1:
            finish = "stop" if token in sampling.stop_token_ids else "length"
        _compare(event, "position", event.position, position)
        _compare(event, "token", event.token, token)
        _compare(event, "finish", event.finish, finish)
        logprobs = scores = None
        if sampling.scoring:
            logprobs, first = (
                logprobs_of([*prompt, *expected[:position]], token),
                sampling.scoring.prompt_from,
            )
            # Prompt logprobs come with sample 0's first token, so they may be lost if it was cancelled.
            if first and not self.has_begun and (0 in self.positions or event.prompt_logprobs is not None):
                scores = [
                    logprobs_of(prompt[:n], each) for n, each in enumerate(tokens_of(prompt)) if n >= first
                ]
        _compare(event, "logprobs", event.logprobs, logprobs)
        _compare(event, "prompt logprobs", event.prompt_logprobs, scores and list(map(pack_logprobs, scores)))


def _compare(event: TokenEvent, name: str, found: object, expected: object) -> None:
    if found != expected:
        raise Violation(f"wrong {name}: {found} instead of {expected}, in {event}")
