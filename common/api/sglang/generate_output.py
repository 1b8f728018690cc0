"""An answer in the shape of `/generate`, where each event repeats all that came before unless told not to."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Raw

from ..http.events import HOLE, template, to_json
from ..http.json_slices import VALUES_PER_SLICE, Slices, event_slices, ranges
from ..text.answer import Answer, Finish
from ..text.tokenizer import Tokenizer

_MAX_COPIED_BYTES = 2**18  # an event that repeats more logprobs than this is written in slices

_Entries = Callable[[int, int], list[Any]]  # gives a field's entries for a range of positions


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
        self._sent_logprobs: dict[str, list[bytes]] = defaultdict(list)  # by field, in slices
        self._sent_logprob_bytes = 0
        self._plain = b""

    def whole(self) -> dict[str, Any]:
        self._extend(0, end := len(self._answer.tokens))
        return self._full_body(0, end, self._answer.finish)

    def events(self, start: int, end: int, finish: Finish | None) -> bytes | Slices:
        if self._style.is_incremental:
            self._text = self._ids = b""
        self._extend(start, end)
        if finish or self._scoring:
            slices = event_slices(self._indexed(self._full_body(start, end, finish)))
            has_many_values = self._answer.count_values(start, end) > VALUES_PER_SLICE
            return (
                slices
                if has_many_values or self._sent_logprob_bytes > _MAX_COPIED_BYTES
                else b"".join(slices)
            )
        if not self._plain:
            self._plain = template(self._indexed(self._body(HOLE, HOLE, HOLE, None, {})))
        return self._plain % (b'"%b"' % self._text, b"[%b]" % self._ids, b"%d" % end)

    def _extend(self, start: int, end: int) -> None:
        self._text += to_json("".join(self._answer.pieces[start:end]))[1:-1]
        self._ids = _joined(self._ids, self._answer.tokens[start:end].tolist())

    def _full_body(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        logprobs: dict[str, Slices] = {}
        if self._scoring:
            kinds: dict[str, _Entries] = {"token": self._token_entries}
            if self._scoring.top:
                kinds["top"] = self._top_entries
            if self._scoring.token_ids:
                kinds["token_ids"] = self._token_id_entries
            is_repeated = not (finish or self._style.is_incremental)
            prompt_start = 0 if start else -self._answer.prompt.num_shown_tokens
            for side, positions in (("input", (prompt_start, 0)), ("output", (start, end))):
                for kind, entries_in in kinds.items():
                    name = f"{side}_{kind}_logprobs"
                    logprobs[name] = self._logprob_array(name, entries_in, *positions, is_repeated)
        return self._body(Raw(b'"%b"' % self._text), Raw(b"[%b]" % self._ids), end, finish, logprobs)

    def _logprob_array(
        self, name: str, entries_in: _Entries, start: int, end: int, is_repeated: bool
    ) -> Slices:
        """Gives the entries of earlier events and then the new ones, which it keeps if `is_repeated`."""
        sent = self._sent_logprobs[name]
        yield b"["
        yield from sent
        separator = b"," if sent else b""
        for first, last in ranges(start, end, self._answer.prompt.values_per_token):
            text, separator = separator + to_json(entries_in(first, last))[1:-1], b","
            yield text
            if is_repeated:
                self._sent_logprob_bytes += len(text)
                sent.append(sent.pop() + text if sent and len(sent[-1]) < _MAX_COPIED_BYTES else text)
        yield b"]"

    def _token_entries(self, start: int, end: int) -> list[Any]:
        own = [score and score.logprob for score in self._answer.logprobs_in(start, end)]
        return list(map(self._triple, own, self._answer.tokens_in(start, end)))

    def _top_entries(self, start: int, end: int) -> list[Any]:
        scores = self._answer.logprobs_in(start, end)
        return [score and list(map(self._triple, score.top, score.top_tokens)) for score in scores]

    def _token_id_entries(self, start: int, end: int) -> list[Any]:
        assert self._scoring
        scores, wanted = self._answer.logprobs_in(start, end), self._scoring.token_ids
        return [score and list(map(self._triple, score.of_token_ids, wanted)) for score in scores]

    def _triple(self, logprob: Any, token: int) -> tuple[float | None, int, str | None]:
        style = self._style
        return logprob, token, style.tokenizer.token_label(token).text if style.has_token_text else None

    def _indexed(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"index": self._answer.index} if self._style.is_list else body

    def _body(
        self, text: Raw, ids: Raw, count: object, finish: Finish | None, logprobs: dict[str, Slices]
    ) -> dict[str, Any]:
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
            **logprobs,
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
