"""Formats an output's logprobs as OpenAI's chat and Responses APIs list them."""

from typing import Any

from ..http.json_encoding import Slices, json_list
from .output_processor import SampleOutput
from .tokenizer import Tokenizer


def logprob_entries(output: SampleOutput, tokenizer: Tokenizer, start: int, end: int) -> list[Any] | Slices:
    """Returns an entry for each token from `start` to `end`. A long list is encoded only when it is read."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = tokenizer.token_label(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    def entries(first: int, last: int) -> list[dict[str, Any]]:
        return [
            entry(token, score.logprob) | {"top_logprobs": list(map(entry, score.top_tokens, score.top))}
            for token, score in zip(output.tokens[first:last], output.logprobs.rows(first, last), strict=True)
        ]

    return json_list(entries, start, end, output.prompt.values_per_token)
