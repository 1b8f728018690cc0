"""SGLang's `/tokenize` and `/detokenize` routes. They use only the tokenizer, and never reach an engine."""

from collections.abc import Iterator
from typing import Any, cast

from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_encoding import Slices, json_array, json_list, json_string, ranges
from ..inputs.prompt import as_batch, check_vocabulary, within_text_limit
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer

MAX_TOKENIZE_CHARS = 2**22
MAX_DETOKENIZE_TOKENS = 2**20
MAX_TOKENS_DECODED_AT_ONCE = 2**15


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
    arrays = (_id_array(each) for each in tokens)
    return {
        "tokens": json_array([each] for each in arrays) if is_batch else next(arrays),
        "count": list(map(len, tokens)) if is_batch else len(tokens[0]),
        "max_model_len": model.context_length,
    }


def detokenize(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    inputs, is_batch = as_batch(body.tokens, "tokens")
    _check_size(sum(map(len, inputs)), MAX_DETOKENIZE_TOKENS, "tokens", "tokens")
    sequences = cast(list[list[int]], inputs)
    for tokens in sequences:
        check_vocabulary(model, tokens, "tokens")
    hidden = model.tokenizer.special_ids if body.skip_special_tokens else frozenset()
    texts = (json_string(_text_parts(model.tokenizer, tokens, hidden)) for tokens in sequences)
    return {"text": json_array([each] for each in texts) if is_batch else next(texts)}


def _id_array(tokens: list[int]) -> list[int] | Slices:
    return json_list(lambda start, end: tokens[start:end], 0, len(tokens))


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
