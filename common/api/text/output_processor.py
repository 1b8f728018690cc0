"""Accumulates the engine's token events for each sample into text, logprobs and a finish reason.

`request_handler.py` makes one `SampleOutput` for each sample of a request, and adds each event as it arrives.
The sample detokenises the token, parses any reasoning and tool calls, and checks the stop conditions. The
routes then format replies from it.
"""

from array import array
from typing import Literal

from msgspec import Struct

from ...protocol.engine import Logprobs, PackedLogprobs, TokenEvent, unpack_logprobs
from ..inputs.prompt import Prompt
from ..parsers.answer_parser import AnswerParser
from .logprob_table import LogprobTable
from .stop_checker import StopChecker, Stops
from .tokenizer import Tokenizer


class Finish(Struct, frozen=True):
    """Why a sample ended."""

    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None  # the stop token, the stop string or the stop pattern


class PromptOutput(Struct):
    """The engine's results for a prompt, which all the samples of that prompt share."""

    cached_tokens: int = 0
    logprobs: list[PackedLogprobs] | None = None
    embedding: "array[float] | None" = None


class SampleOutput:
    """The output of one sample so far. Its lists only grow, so a slow SSE stream can read them later.

    `pieces[i]` is the text that became safe to show with `tokens[i]`. It is empty while text is held back.
    If the answer may hold reasoning or tool calls, the pieces are only the input of `answer`, which applies
    the request's stops and has what a reply shows.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, prompt_output: PromptOutput, index: int, sample: int
    ) -> None:
        self.prompt = prompt
        self.prompt_output = prompt_output
        self.index = index  # among all the samples of the request
        self.sample = sample  # among the samples of its prompt
        self.tokens = array("i")
        self.pieces: list[str] = []
        self.logprobs = LogprobTable()
        self.offsets = array("i")  # where each token's text begins; filled only with logprobs
        self.finish: Finish | None = None
        self.first_token_s = 0.0
        self.latency_s = 0.0
        self._num_chars = 0
        self._tokenizer = tokenizer
        self._detokenizer = prompt.detokenizer and prompt.detokenizer.copy()
        self.answer = AnswerParser(prompt.parsers, prompt.stops) if prompt.parsers else None
        stops = Stops(prompt.end_strings, keep=prompt.stops.keep) if self.answer else prompt.stops
        self._stop_checker = StopChecker(stops)

    @property
    def prompt_tail(self) -> str:
        """The end of the prompt's text that depends on the answer's first bytes; see `Detokenizer`."""
        return self._detokenizer.prompt_tail if self._detokenizer else ""

    def count_values(self, start: int, end: int) -> int:
        """Counts the tokens and logprobs that a reply shows. A range from 0 includes the prompt's."""
        prompt = self.prompt
        num_ids = len(prompt.tokens) if prompt.returns_ids and not start else 0
        return (end - (start or -prompt.num_shown_tokens)) * prompt.values_per_token + num_ids

    def tokens_in(self, start: int, end: int) -> list[int]:
        """Returns a range of tokens. Position 0 is the answer's first token, and -1 the prompt's last."""
        prompt = self.prompt.tokens
        in_prompt = prompt[len(prompt) + start : len(prompt) + min(end, 0)]
        return in_prompt + self.tokens[max(start, 0) : max(end, 0)].tolist()

    def logprobs_in(self, start: int, end: int) -> list[Logprobs | None]:
        """Returns the logprobs of the range as in `tokens_in`. The first shown prompt token has None."""
        rows: list[Logprobs | None] = []
        if start < 0:
            known = self.prompt_output.logprobs or []  # empty for a lone token, or after an early abort
            first, last = len(known) + start, len(known) + min(end, 0)
            rows += [None] * (min(last, 0) - first)
            rows += map(unpack_logprobs, known[max(first, 0) : max(last, 0)])
        return [*rows, *self.logprobs.rows(max(start, 0), end)]

    def add(self, event: TokenEvent) -> None:
        """Adds one event, and sets `finish` if it ends the sample. A too costly stop pattern raises a 400."""
        if event.cached_tokens:
            self.prompt_output.cached_tokens = event.cached_tokens
        if event.prompt_logprobs is not None:
            # The copies let the message that holds them be freed.
            self.prompt_output.logprobs = [each.copy() for each in event.prompt_logprobs]
        if event.token is None or self._detokenizer is None or not self.prompt.limit:
            self.prompt_output.embedding = None if event.embedding is None else array("f", event.embedding)
            self.finish = Finish("length")
            return
        if event.logprobs is not None:
            self.logprobs.append(event.logprobs)
            self.offsets.append(self._num_chars + self._detokenizer.num_tentative_chars)
        is_trimmed = event.finish == "stop" and not self.prompt.stops.keep
        text = "" if is_trimmed else self._detokenizer.add(event.token)
        if event.finish:
            text += self._detokenizer.flush()
        self._num_chars += len(text)
        is_skipped = event.token in self.prompt.hidden_tokens and event.finish != "stop"
        skipped = self._tokenizer.token_label(event.token).text if is_skipped else ""
        text, stop = self._stop_checker.add(text, self._detokenizer.tentative, skipped)
        if stop is not None:
            self.finish = Finish("stop", None if self.answer else stop)  # an end of turn is no stop string
        elif event.finish:
            text += self._stop_checker.held
            self.finish = Finish(event.finish, event.token if event.finish == "stop" else None)
        self.tokens.append(event.token)
        self.pieces.append(text)
        if answer := self.answer:
            answer.add(text, skipped)
            if self.finish:
                answer.finish(is_cut_off=self.finish.reason != "stop")
            if answer.stop is not None:
                self.finish = Finish("stop", answer.stop)
