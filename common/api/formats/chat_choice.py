"""An answer as a chat message, or as the deltas of one."""

from typing import Any

from ..answer import Answer, Finish
from ..events import HOLE
from ..tokenizer import Tokenizer
from .openai import Choice


class ChatChoice(Choice):
    def __init__(self, answer: Answer, tokenizer: Tokenizer) -> None:
        super().__init__(answer)
        self._label = tokenizer.token_label
        self._is_scored = answer.prompt.submit.sampling.scoring is not None
        if not self._is_scored:
            self.plain_piece = {"delta": {"content": HOLE}}

    def whole(self, finish: Finish) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join(self._answer.pieces)}
        return {"message": message, "logprobs": self._logprobs(0, len(self._answer.tokens))}

    def piece(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        delta = {"content": "".join(self._answer.pieces[start:end])}
        role = {} if start else {"role": "assistant"}
        return {"delta": role | delta, "logprobs": self._logprobs(start, end)}

    def _logprobs(self, start: int, end: int) -> dict[str, Any] | None:
        if not self._is_scored:
            return None
        answer = self._answer
        content = [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_tokens, score.top))}
            for token, score in zip(answer.tokens[start:end], answer.logprobs[start:end], strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._label(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}
