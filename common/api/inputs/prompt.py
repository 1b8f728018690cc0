"""Tokenises and validates the prompts of a request, and defines `Prompt`, the API's record of one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from msgspec import Meta

from ...protocol.engine import Submit
from ..backend import ServedModel
from ..errors import ApiError, PromptTooLongError
from ..parsers.answer_parser import ParserSettings
from ..text.detokenizer import Detokenizer
from ..text.stop_checker import NO_STOPS, Stops

MAX_BATCH = 2048
MAX_TEXT_BYTES = 2**21
TEXT_BYTES_PER_TOKEN = 8  # raises the limit above for a very long context; prose and code have about 4

Rid = Annotated[str, Meta(min_length=1, max_length=256)]
CacheSalt = Annotated[str, Meta(min_length=1, max_length=1024)]
TruncatedLength = Annotated[int, Meta(ge=-1)]
TruncationSide = Literal["left", "right"]
T = TypeVar("T")
Input = str | list[int]
Inputs = str | list[int | str | list[int]]  # one prompt, or a batch of them


@dataclass(frozen=True, slots=True)
class Prompt:
    """One prompt: the `Submit` for the engine, and the settings for turning its output tokens into text."""

    rid: str  # the id that the client sees, which need not be unique
    submit: Submit
    limit: int = 1  # the most output tokens to return; it may be 0, although the engine always generates one
    stops: Stops = NO_STOPS
    parsers: ParserSettings | None = None  # None if the answer is plain text
    end_strings: Sequence[str] = ()  # the markers that end the model's turn and are not single tokens
    hidden_tokens: frozenset[int] = frozenset()  # special tokens that are left out of the text
    detokenizer: Detokenizer | None = None  # is positioned at the prompt's end; None for an embedding
    stream_interval: int = 1
    shown_from: int | None = None  # the first prompt position that the response echoes or has logprobs for
    returns_ids: bool = False  # whether the response lists the prompt's token ids

    @property
    def tokens(self) -> list[int]:
        return self.submit.prompt

    @property
    def samples(self) -> int:
        return self.submit.sampling.samples

    @property
    def num_shown_tokens(self) -> int:
        return 0 if self.shown_from is None else len(self.tokens) - self.shown_from

    @property
    def values_per_token(self) -> int:
        scoring = self.submit.sampling.scoring
        return scoring.values if scoring else 1

    @property
    def logprob_values(self) -> int:
        """The most logprobs that the response can hold for this prompt. An echoed token counts as one."""
        positions = self.num_shown_tokens + (self.limit if self.submit.sampling.scoring else 0)
        return self.samples * (positions * self.values_per_token + self.returns_ids * len(self.tokens))


class TokenizeOptions(NamedTuple):
    """How a request asks for its prompts to be tokenised. The fields are vLLM's."""

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # the most tokens to keep; -1 keeps as many as fit the context
    truncation_side: TruncationSide = "left"  # the end that loses tokens


PLAIN_PROMPT = TokenizeOptions()
TEMPLATED_PROMPT = TokenizeOptions(add_special_tokens=False)  # a chat template writes the special tokens


def as_batch(inputs: str | list[Any], param: str) -> tuple[list[Input], bool]:
    """Returns the prompts of a field that holds one or several, and whether they came as a batch."""
    if isinstance(inputs, str):
        return [inputs], False
    kinds = set(map(type, inputs))
    if kinds <= {int}:
        return [cast(list[int], inputs)], False
    if int in kinds:
        raise ApiError(400, f"`{param}` mixes token ids with whole prompts", param)
    if len(inputs) > MAX_BATCH:
        raise ApiError(400, f"`{param}` has {len(inputs)} prompts, and the limit is {MAX_BATCH}", param)
    return inputs, True


def per_prompt(given: T | list[T], prompts: int, param: str) -> list[T]:
    """Expands a field that holds either one value or a list into one value for each prompt."""
    if isinstance(given, list) and len(given) != prompts:
        raise ApiError(400, f"`{param}` has {len(given)} entries for {prompts} prompts", param)
    return given if isinstance(given, list) else [given] * prompts


def batch_tokens(
    model: ServedModel,
    inputs: Sequence[Input],
    is_batch: bool,
    param: str,
    options: TokenizeOptions = PLAIN_PROMPT,
) -> list[list[int]]:
    return [
        tokenize_prompt(model, each, f"{param}[{index}]" if is_batch else param, options)
        for index, each in enumerate(inputs)
    ]


def tokenize_prompt(model: ServedModel, prompt: Input, param: str, options: TokenizeOptions) -> list[int]:
    """Truncates a prompt if the request asks for that, and then passes it to `prompt_tokens`."""
    if options.truncate_prompt_tokens is not None:
        prompt = truncated_tokens(model, prompt, param, options)
    return prompt_tokens(model, prompt, param, add_special_tokens=options.add_special_tokens)


def prompt_tokens(
    model: ServedModel, prompt: Input, param: str, *, add_special_tokens: bool = True
) -> list[int]:
    """Tokenises a prompt if it is text, and checks it against the context length and the vocabulary."""

    def too_long(size: str, num_tokens: int, is_exact: bool) -> ApiError:
        limit = f"the context length is {model.context_length} tokens, answer included"
        message = f"the prompt is too long: it has {size}, and {limit}"
        return PromptTooLongError(message, param, num_tokens, model.context_length, is_exact)

    truncate = model.options.allow_auto_truncate
    # Up to this count, an error gives the prompt's exact length.
    max_counted = 2 * model.context_length
    if isinstance(prompt, str):
        # Tokenising takes far more memory than the text, so text that cannot fit is refused without it.
        most_chars = model.context_length * model.tokenizer.longest_token_chars
        if len(prompt) > most_chars and not truncate:
            raise too_long(
                f"{len(prompt)} characters", len(prompt) // model.tokenizer.longest_token_chars, False
            )
        text = within_text_limit(model, prompt[:most_chars], param, cut="right" if truncate else None)
        if not text:
            raise ApiError(400, "the prompt is empty", param)
        prompt = model.tokenizer.encode(text, add_special_tokens=add_special_tokens, enough=max_counted)
    if not prompt:
        raise ApiError(400, "the prompt is empty", param)
    if len(prompt) >= model.context_length:
        if not truncate:
            is_exact = len(prompt) < max_counted
            raise too_long(f"{len(prompt)} tokens" + ("" if is_exact else " or more"), len(prompt), is_exact)
        prompt = prompt[: model.context_length - 1]
    check_vocabulary(model, prompt, param)
    return prompt


def truncated_tokens(model: ServedModel, prompt: Input, param: str, options: TokenizeOptions) -> list[int]:
    """Applies `truncate_prompt_tokens`. Special tokens that the tokenizer adds, such as BOS, are kept."""
    length, side = options.truncate_prompt_tokens, options.truncation_side
    if not length:
        name = "truncate_prompt_tokens"
        raise ApiError(400, f"`{name}` must be -1 or at least 1, because a prompt cannot be empty", name)
    if length in (-1, model.context_length):
        length = model.context_length - 1  # the answer needs one token
    before: list[int] = []
    after: list[int] = []
    if isinstance(prompt, str):
        text, enough = within_text_limit(model, prompt, param, cut=side), length if side == "right" else None
        prompt = model.tokenizer.encode(text, add_special_tokens=False, enough=enough)
        if prompt and options.add_special_tokens:
            before, after = model.tokenizer.added_around_text
    if (room := length - len(before) - len(after)) <= 0:
        before, prompt, after, room = [], before + prompt + after, [], length
    return before + (prompt[-room:] if side == "left" else prompt[:room]) + after


def within_text_limit(model: ServedModel, text: str, param: str, *, cut: TruncationSide | None = None) -> str:
    """Refuses a text that is too large or, with `cut`, shortens it on that side.

    A tokenizer's memory grows with its bytes.
    """
    limit, data = max(MAX_TEXT_BYTES, TEXT_BYTES_PER_TOKEN * model.context_length), text.encode()
    if len(data) <= limit:
        return text
    if not cut:
        raise ApiError(400, f"`{param}` has a text of {len(data)} bytes, and the limit is {limit}", param)
    return (data[-limit:] if cut == "left" else data[:limit]).decode(errors="ignore")


def check_vocabulary(model: ServedModel, tokens: Sequence[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            message = f"`{param}` has the token id {token}, outside the vocabulary"
            raise ApiError(400, f"{message} (0 to {model.vocab_size - 1})", param)
