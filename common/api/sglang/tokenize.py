"""The `/tokenize` and `/detokenize` routes of SGLang and vLLM. They never reach an engine."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from ..backend import ServedModel
from ..conversation.turn import render_prompt
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_encoding import Slices, json_array, json_ids, json_list, json_string, ranges
from ..images.prompt import tokenize_with_images
from ..inputs.prompt import as_batch, check_vocabulary
from ..openai.chat import ChatBody, ChatMessages
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer

MAX_TOKENIZE_CHARS = 2**22
MAX_DETOKENIZE_TOKENS = 2**20
MAX_TOKENS_DECODED_AT_ONCE = 2**15


class TokenizeBody(ChatBody, kw_only=True):
    """Holds `prompt` or `messages`. It takes every field of a chat, so one body serves both routes."""

    prompt: str | list[str] | None = None
    messages: ChatMessages = msgspec.field(default_factory=list)
    return_token_strs: bool = False

    @property
    def needs_grammar_check(self) -> bool:
        return False


class DetokenizeBody(Fields, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None
    model: str | None = None


def tokenize(body: TokenizeBody, model: ServedModel) -> dict[str, Any]:
    if (body.prompt is None) != bool(body.messages):
        raise ApiError(400, "give exactly one of `prompt` and `messages`", "prompt")
    if body.prompt is None:
        param, texts, is_batch = "messages", [render_prompt(body.conversation(), model)], False
    else:
        inputs, is_batch = as_batch(body.prompt, "prompt") if body.prompt != [] else ([], True)
        param, texts = "prompt", cast(list[str], inputs)
        _check_size(sum(map(len, texts)), MAX_TOKENIZE_CHARS, "characters", param)
    options = body.tokenize_options(adds_special_tokens_by_default=not body.messages)
    lists = [
        tokenize_with_images(body.images, model, text, param, options, must_fit=False).tokens
        for text in texts
    ]
    reply = {
        "tokens": _one_or_all(map(json_ids, lists), is_batch),
        "count": list(map(len, lists)) if is_batch else len(lists[0]),
        "max_model_len": model.context_length,
    }
    if body.return_token_strs:
        return reply | {
            "token_strs": _one_or_all((_entries(model.tokenizer, each) for each in lists), is_batch)
        }
    return reply | {"token_strs": None} if body.messages else reply


def detokenize(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    inputs, is_batch = as_batch(body.tokens, "tokens")
    _check_size(sum(map(len, inputs)), MAX_DETOKENIZE_TOKENS, "tokens", "tokens")
    sequences = cast(list[list[int]], inputs)
    for tokens in sequences:
        check_vocabulary(model, tokens, "tokens")

    def text(tokens: list[int], skips_special_tokens: bool) -> Slices:
        hidden = model.tokenizer.special_ids if skips_special_tokens else frozenset()
        return json_string(_text_parts(model.tokenizer, tokens, hidden))

    # By default, SGLang's `text` leaves special tokens out and vLLM's `prompt` shows them.
    skips = body.skip_special_tokens
    reply = {"text": _one_or_all((text(tokens, skips is not False) for tokens in sequences), is_batch)}
    return reply if is_batch else reply | {"prompt": text(sequences[0], skips is True)}


def _one_or_all(values: Iterator[Any], is_batch: bool) -> Any:
    return json_array([each] for each in values) if is_batch else next(values)


def _entries(tokenizer: Tokenizer, tokens: list[int]) -> list[str] | Slices:
    return json_list(
        lambda start, end: list(map(tokenizer.vocabulary_entry, tokens[start:end])), 0, len(tokens)
    )


def _text_parts(tokenizer: Tokenizer, tokens: list[int], hidden: frozenset[int]) -> Iterator[str]:
    """Decodes tokens.

    The tokenizer holds the GIL while it decodes, so a long sequence is decoded in parts.
    """
    if len(tokens) <= MAX_TOKENS_DECODED_AT_ONCE:
        yield tokenizer.decode([token for token in tokens if token not in hidden])
        return
    detokenizer = Detokenizer.create(tokenizer, hidden)
    for start, end in ranges(0, len(tokens)):
        yield "".join(map(detokenizer.add, tokens[start:end]))
    yield detokenizer.flush()


def _check_size(size: int, limit: int, unit: str, param: str) -> None:
    if size > limit:
        raise ApiError(400, f"`{param}` has {size} {unit}, and the limit is {limit}", param)
