"""Stores the logprobs of an answer in flat arrays, for `output_processor.py`.

A top logprob takes 8 bytes here, against about 80 as Python objects, and a reply may have millions of them.
"""

from array import array

from ...protocol.engine import Logprobs


class LogprobTable:
    """The logprobs of each generated token. Every token must have the same number of top logprobs.

    The arrays are float32, which loses nothing, because engines compute logprobs in float32.
    """

    def __init__(self) -> None:
        self._logprobs = array("f")
        self._top_tokens = array("i")
        self._top = array("f")
        self._of_token_ids = array("f")
        self._top_count = self._token_id_count = 0

    def append(self, position: Logprobs) -> None:
        self._top_count, self._token_id_count = len(position.top), len(position.of_token_ids)
        self._top_tokens.fromlist(position.top_tokens)
        self._top.fromlist(position.top)
        self._of_token_ids.fromlist(position.of_token_ids)
        self._logprobs.append(position.logprob)

    def rows(self, start: int, end: int) -> list[Logprobs]:
        """Returns the logprobs of the tokens from `start` up to `end`."""
        top, named = self._top_count, self._token_id_count
        return [
            Logprobs(
                self._logprobs[index],
                self._top_tokens[index * top : (index + 1) * top].tolist(),
                self._top[index * top : (index + 1) * top].tolist(),
                self._of_token_ids[index * named : (index + 1) * named].tolist(),
            )
            for index in range(start, end)
        ]
