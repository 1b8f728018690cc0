"""The few parts of request and response bodies that the proxy reads or changes. All else passes unchanged.

The proxy adds the bootstrap fields to a request, and finds errors in the workers' responses. With SGLang's
workers it also merges the prefill worker's prompt logprobs into the decode worker's response.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec

from ...common.api.errors import ApiError
from ...common.api.http.body_budget import LARGE_BODY_BYTES
from ...common.api.http.json_decoding import INVALID_JSON, decode_as
from ..workers.worker import Worker

MAX_BATCH = 2**14
_PROMPT_LOGPROBS = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")


BodyParts = Sequence[memoryview]  # the parts of one body, in order
Fields = dict[str, msgspec.Raw]  # a body's top-level fields, whose values stay unparsed
PromptLogprobs = dict[int, dict[str, list[Any]]]  # by the prompt's index in its batch


class _SkippedArray(msgspec.Struct, array_like=True):
    """Matches any JSON array, and keeps none of its elements."""


class _PrefillMetaInfo(TypedDict, total=False):
    finish_reason: Any
    input_token_logprobs: Any
    input_top_logprobs: Any
    input_token_ids_logprobs: Any


class _PrefillAnswer(TypedDict, total=False):
    """The fields of a prefill worker's response that `failure_in` and `prompt_logprobs_in` read."""

    meta_info: _PrefillMetaInfo
    index: Any
    object: Any
    error: Any
    message: Any
    code: Any
    param: Any


def parse_fields(body: bytes) -> Fields:
    return decode_as(Fields, body, "the body is not a JSON object")


def model_in(fields: Fields) -> str | None:
    try:
        name: str | None = msgspec.json.decode(fields.get("model", b"null"), type=str | None)
    except INVALID_JSON as error:
        raise ApiError(400, f"`model` is invalid: {error}", "model") from None
    return name


def with_default_model(fields: Fields) -> Fields:
    return fields | {"model": msgspec.Raw(b'"default"')}


def wants_logprobs(path: str, fields: Fields) -> bool:
    return path == "/generate" and bytes(fields.get("return_logprob", b"null")) not in (b"false", b"null")


def with_bootstrap(path: str, fields: Fields, prefill: Worker) -> BodyParts:
    """Returns the body for both workers, with new rooms. A client's own bootstrap fields are replaced."""
    host = f"[{prefill.http.host}]" if ":" in prefill.http.host else prefill.http.host
    room = secrets.randbits(62)  # a batch counts up from it, and must stay below 2**63
    values: tuple[object, ...] = host, prefill.bootstrap_port, room
    if path == "/generate" and (size := _batch_size(fields)):
        values = [host] * size, [prefill.bootstrap_port] * size, list(range(room, room + size))
    names = "bootstrap_host", "bootstrap_port", "bootstrap_room"
    small: dict[str, object] = {name: raw for name, raw in fields.items() if len(raw) <= LARGE_BODY_BYTES}
    small |= zip(names, values, strict=True)
    parts: list[bytes | msgspec.Raw] = [msgspec.json.encode(small)[:-1]]
    for name in fields.keys() - small.keys():  # a large value stays a view of the client's body
        parts += b"," + msgspec.json.encode(name) + b":", fields[name]
    return [memoryview(part) for part in (*parts, b"}")]


def _batch_size(fields: Fields) -> int:
    """Returns the number of prompts in a batch, or 0 for a single prompt. No token id is parsed."""
    for name, opening, kind in (("text", rb"\[", list[str]), ("input_ids", rb"\[\s*\[", list[_SkippedArray])):
        if name in fields and re.match(opening, fields[name]):
            prompts: Any = decode_as(kind, fields[name], f"`{name}` is invalid", name)
            if (size := len(prompts)) > MAX_BATCH:
                raise ApiError(400, f"`{name}` has {size} prompts, over the limit of {MAX_BATCH}", name)
            return size
    return 0


def decoded(text: bytes) -> Any:
    """Decodes JSON, and returns None for anything else."""
    try:
        return msgspec.json.decode(text)
    except INVALID_JSON:
        return None


def decoded_prefill_reply(text: bytes) -> Any:
    """Decodes a prefill response without its output logprobs, which may be a million unused values."""
    try:
        return msgspec.json.decode(text, type=_PrefillAnswer | list[_PrefillAnswer])
    except INVALID_JSON:
        return decoded(text)


def decoded_event(event: bytes) -> Any:
    """Decodes the data of one SSE event, which may begin with a line that names it."""
    event = event.strip()
    if event.startswith(b"event:"):
        event = event.partition(b"\n")[2]
    return decoded(event.removeprefix(b"data:"))


def decoded_unless_routine(event: bytes) -> Any:
    """Decodes an event that may hold an error or prompt logprobs, and returns None for any other.

    Of the named events only `error` can. The others may be large, because they repeat parts of the request.
    """
    is_routine = event.startswith(b"event: ") and not event.startswith(b"event: error")
    return None if is_routine else decoded_event(event)


def failure_in(reply: Any, status: int = 200) -> ApiError | None:
    """Returns the error in a response or an event, in any shape of SGLang, OpenAI or Anthropic."""
    if isinstance(reply, list):
        return next(filter(None, (failure_in(each, status) for each in reply)), None)
    if not isinstance(reply, dict):
        return None
    finish = _meta_info(reply).get("finish_reason")
    if isinstance(finish, dict) and finish.get("type") == "abort" and finish.get("status_code"):
        error = {"message": finish.get("message"), "code": finish["status_code"]}
    elif not (error := reply if reply.get("object") == "error" else reply.get("error", {})):
        return None
    if not isinstance(error, dict):
        error = {"message": error}
    code, param = status if status >= 400 else error.get("code"), error.get("param")
    return ApiError(
        code if isinstance(code, int) and 400 <= code <= 599 else 500, str(error.get("message")), param
    )


def prompt_logprobs_in(outputs: list[Any]) -> PromptLogprobs:
    """Extracts the prompt logprobs from prefill's responses or events. Only SGLang's workers send them."""
    found: PromptLogprobs = {}
    for index, meta in _indexed(outputs):
        if meta.get(_PROMPT_LOGPROBS[0]):
            found.setdefault(
                index, {key: meta[key] for key in _PROMPT_LOGPROBS if isinstance(meta.get(key), list)}
            )
    return found


def merge(outputs: list[Any], prompts: PromptLogprobs) -> None:
    """Puts the prefill worker's prompt logprobs in front of the decode worker's, in place."""
    for index, meta in _indexed(outputs):
        for key, values in prompts.get(index, {}).items():
            meta[key] = values + (meta.get(key) or [])


def _indexed(outputs: list[Any]) -> list[tuple[int, dict[str, Any]]]:
    """Pairs each `meta_info` with its prompt's index. An event has an `index`; a response is in order."""
    return [
        (each.get("index", place), meta) for place, each in enumerate(outputs) if (meta := _meta_info(each))
    ]


def _meta_info(output: Any) -> dict[str, Any]:
    meta = output.get("meta_info") if isinstance(output, dict) else None
    return meta if isinstance(meta, dict) else {}
