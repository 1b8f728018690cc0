"""An answer in the shape of `/generate`, where each event repeats all that came before unless told not to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Raw

from ...messages import Logprobs
from ..answer import Answer, Finish
from ..events import HOLE, event, template, to_json
from ..tokenizer import Tokenizer


class OutputStyle(NamedTuple):
    tokenizer: Tokenizer
    is_list: bool
    is_incremental: bool
    has_token_text: bool


class Output:
    """Keeps what it repeats as JSON, without the brackets, so that each part is encoded once."""

    def __init__(self, answer: Answer, style: OutputStyle) -> None:
        self._answer = answer
        self._style = style
        self._scoring = answer.prompt.submit.sampling.scoring
        self._text = self._ids = b""
        self._logprobs: dict[str, bytes] = {}
        self._plain = b""

    def whole(self) -> dict[str, Any]:
        self._extend(0, end := len(self._answer.tokens))
        return self._body(Raw(b'"%b"' % self._text), Raw(b"[%b]" % self._ids), end, self._answer.finish)

    def events(self, start: int, end: int, finish: Finish | None) -> bytes:
        if self._style.is_incremental:
            self._text = self._ids = b""
            self._logprobs = dict.fromkeys(self._logprobs, b"")
        self._extend(start, end)
        text, ids = b'"%b"' % self._text, b"[%b]" % self._ids
        if finish or self._scoring:
            return event(to_json(self._indexed(self._body(Raw(text), Raw(ids), end, finish))))
        if not self._plain:
            self._plain = template(self._indexed(self._body(HOLE, HOLE, HOLE, None)))
        return self._plain % (text, ids, b"%d" % end)

    def _extend(self, start: int, end: int) -> None:
        answer, tokens = self._answer, self._answer.tokens[start:end]
        self._text += to_json("".join(answer.pieces[start:end]))[1:-1]
        self._ids = _joined(self._ids, tokens)
        if not self._scoring:
            return
        if not start:
            shown_from = answer.prompt.shown_from
            shown = [] if shown_from is None else answer.prompt.tokens[shown_from:]
            known = (answer.reading.logprobs or []) if shown else []
            self._extend_logprobs("input", shown, [*[None] * (len(shown) - len(known)), *known])
        self._extend_logprobs("output", tokens, answer.logprobs[start:end])

    def _extend_logprobs(self, side: str, tokens: list[int], scores: Sequence[Logprobs | None]) -> None:
        assert self._scoring
        wanted, triple = self._scoring.token_ids, self._triple
        own = [score and score.logprob for score in scores]
        lists: dict[str, list[Any]] = {"token": list(map(triple, own, tokens))}
        if self._scoring.top:
            lists["top"] = [score and list(map(triple, score.top, score.top_tokens)) for score in scores]
        if wanted:
            lists["token_ids"] = [score and list(map(triple, score.of_token_ids, wanted)) for score in scores]
        for kind, entries in lists.items():
            name = f"{side}_{kind}_logprobs"
            self._logprobs[name] = _joined(self._logprobs.get(name, b""), entries)

    def _triple(self, logprob: Any, token: int) -> tuple[float | None, int, str | None]:
        style = self._style
        return logprob, token, style.tokenizer.token_label(token).text if style.has_token_text else None

    def _indexed(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"index": self._answer.index} if self._style.is_list else body

    def _body(self, text: Raw, ids: Raw, count: object, finish: Finish | None) -> dict[str, Any]:
        answer, prompt = self._answer, self._answer.prompt
        meta_info = {
            "id": output_id(answer),
            "finish_reason": finish and _finish_reason(finish, count),
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": count,
            "cached_tokens": answer.reading.cached_tokens,
            "cached_tokens_details": None,
            "reasoning_tokens": 0,  # this route does not split reasoning out
            "weight_version": "default",
            **{name: Raw(b"[%b]" % entries) for name, entries in self._logprobs.items()},
        }
        if finish:
            meta_info["e2e_latency"] = answer.latency_s
        return {"text": text, "output_ids": ids, "meta_info": meta_info}


def output_id(answer: Answer) -> str:
    prompt = answer.prompt
    return prompt.rid if prompt.samples == 1 else f"{prompt.rid}_{answer.sample}"


def _joined(earlier: bytes, entries: list[Any]) -> bytes:
    new = to_json(entries)[1:-1]
    return b"%b,%b" % (earlier, new) if earlier and new else earlier or new


def _finish_reason(finish: Finish, count: object) -> dict[str, Any]:
    if finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    detail = {"matched": finish.matched} if finish.reason == "stop" else {"length": count}
    return {"type": finish.reason, **detail}
