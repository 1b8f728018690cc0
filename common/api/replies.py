"""An answer in each route's format, whole or as server-sent events.

Events between the first and the last are spliced from bytes made once, as they are most of the API's work.
"""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from .answer import Answer, Finish
from .jobs import Job

DONE = b"data: [DONE]\n\n"

_json = msgspec.json.Encoder().encode
_HOLE = msgspec.Raw(b"\0")  # JSON has no bare NUL, so nothing else in an event looks like this


def event(body: bytes) -> bytes:
    return b"data: %b\n\n" % body


def _template(body: dict[str, Any]) -> bytes:
    """An event with a `%b` for each hole."""
    return event(_json(body)).replace(b"%", b"%%").replace(b"\0", b"%b")


class Reply(ABC):
    def __init__(self, job: Job, answer: Answer) -> None:
        self._job = job
        self._answer = answer

    @abstractmethod
    def whole(self, finish: Finish) -> bytes:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def token_events(self, index: int, finish: Finish | None) -> bytes:
        """What to stream for a token. Called once for each, in order, with `finish` for the last."""


class _OpenAiReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, answer: Answer) -> None:
        super().__init__(job, answer)
        self._created = int(time.time())
        self._running = _template(self._chunk(self._piece(_HOLE), None))

    @abstractmethod
    def _text(self, text: str) -> dict[str, Any]:
        """The part of a choice that holds the whole text."""

    @abstractmethod
    def _piece(self, text: str | msgspec.Raw, first: bool = False) -> dict[str, Any]:
        """The part of a choice that holds a streamed piece."""

    def whole(self, finish: Finish) -> bytes:
        choice = self._choice(self._text("".join(self._answer.pieces)), finish)
        return _json(self._envelope(self.whole_object, [choice]) | {"usage": self._usage()})

    def token_events(self, index: int, finish: Finish | None) -> bytes:
        text = self._answer.pieces[index]
        if index and not finish:
            return self._running % _json(text)
        events = event(_json(self._chunk(self._piece(text, first=index == 0), finish)))
        if finish and self._job.stream_usage:
            events += event(_json(self._envelope(self.chunk_object, []) | {"usage": self._usage()}))
        return events

    def _chunk(self, content: dict[str, Any], finish: Finish | None) -> dict[str, Any]:
        chunk = self._envelope(self.chunk_object, [self._choice(content, finish)])
        return chunk | {"usage": None} if self._job.stream_usage else chunk

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{self._job.request_id}",
            "object": kind,
            "created": self._created,
            "model": self._job.model.name,
            "choices": choices,
        }

    def _choice(self, content: dict[str, Any], finish: Finish | None) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish and finish.reason}
        return choice | {"matched_stop": finish.matched} if finish else choice

    def _usage(self) -> dict[str, Any]:
        prompt_tokens, completion_tokens = len(self._job.prompt), len(self._answer.tokens)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
        }


class ChatReply(_OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _piece(self, text: str | msgspec.Raw, first: bool = False) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


class CompletionReply(_OpenAiReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _piece(self, text: str | msgspec.Raw, first: bool = False) -> dict[str, Any]:
        return {"text": text}


class GenerateReply(Reply):
    """SGLang's format, in which each event repeats all the text and ids so far."""

    def __init__(self, job: Job, answer: Answer) -> None:
        super().__init__(job, answer)
        self._text_so_far = b""
        self._ids_so_far = b""
        meta_info = self._meta_info(_HOLE, _HOLE)
        self._running = _template({"text": _HOLE, "output_ids": _HOLE, "meta_info": meta_info})

    def whole(self, finish: Finish) -> bytes:
        answer = self._answer
        reason = {"matched": finish.matched} if finish.reason == "stop" else {"length": len(answer.tokens)}
        meta_info = self._meta_info(len(answer.tokens), answer.cached_tokens) | {
            "finish_reason": {"type": finish.reason, **reason},
            "e2e_latency": answer.latency_s,
        }
        return _json({"text": "".join(answer.pieces), "output_ids": answer.tokens, "meta_info": meta_info})

    def token_events(self, index: int, finish: Finish | None) -> bytes:
        if finish:
            return event(self.whole(finish))
        self._text_so_far += _json(self._answer.pieces[index])[1:-1]
        self._ids_so_far += (b",%d" if index else b"%d") % self._answer.tokens[index]
        return self._running % (
            b'"%b"' % self._text_so_far,
            b"[%b]" % self._ids_so_far,
            b"%d" % (index + 1),
            b"%d" % self._answer.cached_tokens,
        )

    def _meta_info(self, completion_tokens: object, cached_tokens: object) -> dict[str, Any]:
        return {
            "id": self._job.request_id,
            "finish_reason": None,
            "prompt_tokens": len(self._job.prompt),
            "completion_tokens": completion_tokens,
            "cached_tokens": cached_tokens,
        }
