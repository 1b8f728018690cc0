"""Decides which logprobs and token ids a reply shows, and formats them.

`base.py` builds one `TokenDetails` for each chat or completion, and the Responses API one for each response.
The prompt's fields have vLLM's names and shapes.
"""

from dataclasses import dataclass
from itertools import starmap
from typing import Any

from ...protocol.engine import Logprobs, Scoring
from ..http.json_encoding import Slices, json_ids, json_list
from ..text.output_processor import SampleOutput
from ..text.tokenizer import Tokenizer, TokenLabel

_MIN_LOGPROB = -9999.0  # JSON has no minus infinity, so vLLM and OpenAI write this


@dataclass(frozen=True, kw_only=True)
class TokenDetails:
    """What a request asks to see of its tokens. A count of None asks for no logprobs."""

    tokenizer: Tokenizer
    num_top: int | None  # the alternatives for each token of the answer
    num_prompt_top: int | None = None  # the alternatives for each token in `prompt_logprobs`
    chosen_ids: tuple[int, ...] = ()  # these tokens replace the likeliest ones as the answer's alternatives
    returns_ids: bool = False
    labels_by_id: bool = False

    @property
    def scoring(self) -> Scoring | None:
        """The logprobs that the engine must compute. It uses one count for both prompt and answer."""
        counts = [count for count in (self.num_top, self.num_prompt_top) if count is not None]
        return Scoring(max(counts), self.chosen_ids) if counts else None

    def label(self, token: int) -> TokenLabel:
        label = self.tokenizer.token_label(token)
        return label._replace(text=f"token_id:{token}") if self.labels_by_id else label

    def alternatives(self, token: int, score: Logprobs) -> dict[int, float]:
        """Returns the logprobs that are listed beside a token, by id."""
        if self.chosen_ids:
            return {token: score.logprob} | dict(zip(self.chosen_ids, score.of_token_ids, strict=True))
        return dict(zip(score.top_tokens[: self.num_top], score.top, strict=False))

    def message_logprobs(self, output: SampleOutput, start: int, end: int) -> list[Any] | Slices:
        """Lists the logprobs of the tokens from `start` to `end`, as a chat or Responses message has them."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self.label(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        def entries(first: int, last: int) -> list[dict[str, Any]]:
            rows = zip(output.tokens[first:last], output.logprobs.rows(first, last), strict=True)
            return [
                entry(token, score.logprob)
                | {"top_logprobs": list(starmap(entry, self.alternatives(token, score).items()))}
                for token, score in rows
            ]

        return json_list(entries, start, end, output.prompt.values_per_token)

    def prompt_fields(self, output: SampleOutput) -> dict[str, Any]:
        """Returns `prompt_token_ids` and `prompt_logprobs`, if they were asked for."""
        prompt = output.prompt
        fields: dict[str, Any] = {}
        if prompt.returns_ids:
            fields["prompt_token_ids"] = json_ids(prompt.tokens)
        if self.num_prompt_top is not None and prompt.num_shown_tokens:

            def positions(start: int, end: int) -> list[Any]:
                pairs = zip(output.tokens_in(start, end), output.logprobs_in(start, end), strict=True)
                return [score and self._prompt_position(token, score) for token, score in pairs]

            fields["prompt_logprobs"] = json_list(positions, -len(prompt.tokens), 0, prompt.values_per_token)
        return fields

    def _prompt_position(self, token: int, score: Logprobs) -> dict[int, dict[str, Any]]:
        """Describes a prompt token and then the likeliest tokens at its position."""
        top = zip(score.top_tokens[: self.num_prompt_top], score.top, strict=False)
        ranked = {token: (score.logprob, score.rank or None)}
        ranked |= {each: (logprob, rank) for rank, (each, logprob) in enumerate(top, 1)}
        label = self.tokenizer.token_label
        return {
            each: {"logprob": max(logprob, _MIN_LOGPROB), "rank": rank, "decoded_token": label(each).text}
            for each, (logprob, rank) in ranked.items()
        }
