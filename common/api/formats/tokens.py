"""`/tokenize` and `/detokenize`, which need no engine."""

from typing import Any, cast

from ..backend import ServedModel
from ..errors import ApiError
from ..json_body import Fields
from ..prompt import as_batch, check_vocabulary, within_text_limit

MAX_TOKENIZE_CHARS = 2**22
MAX_DETOKENIZE_TOKENS = 2**20


class TokenizeBody(Fields, kw_only=True):
    prompt: str | list[str]
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeBody(Fields, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True
    model: str | None = None


def tokenize(body: TokenizeBody, model: ServedModel) -> dict[str, Any]:
    inputs, is_batch = as_batch(body.prompt, "prompt") if body.prompt != [] else ([], True)
    texts = cast(list[str], inputs)
    _check_size(sum(map(len, texts)), MAX_TOKENIZE_CHARS, "characters", "prompt")
    texts = [within_text_limit(model, text, "prompt") for text in texts]
    tokens = [model.tokenizer.encode(text, add_special_tokens=body.add_special_tokens) for text in texts]
    return {
        "tokens": tokens if is_batch else tokens[0],
        "count": list(map(len, tokens)) if is_batch else len(tokens[0]),
        "max_model_len": model.context_length,
    }


def detokenize(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    inputs, is_batch = as_batch(body.tokens, "tokens")
    _check_size(sum(map(len, inputs)), MAX_DETOKENIZE_TOKENS, "tokens", "tokens")
    hidden = model.tokenizer.special_ids if body.skip_special_tokens else frozenset()
    texts = []
    for tokens in cast(list[list[int]], inputs):
        check_vocabulary(model, tokens, "tokens")
        texts.append(model.tokenizer.decode([token for token in tokens if token not in hidden]))
    return {"text": texts if is_batch else texts[0]}


def _check_size(size: int, limit: int, unit: str, param: str) -> None:
    if size > limit:
        raise ApiError(400, f"`{param}` has {size} {unit}, and the limit is {limit}", param)
