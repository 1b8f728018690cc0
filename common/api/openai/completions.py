"""`/v1/completions`: continues one prompt or a batch of prompts, with optional `echo` and logprobs."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ...protocol.engine import Logprobs, Role
from ..backend import ServedModel
from ..errors import ApiError
from ..http.json_encoding import HOLE, json_list
from ..inputs.prompt import Input, Inputs, Prompt, as_batch, batch_tokens
from ..text.detokenizer import Detokenizer
from ..text.output_processor import Finish, SampleOutput
from .base import Choice, NumTopLogprobs, OpenAiBody, OpenAiRequest
from .token_details import TokenDetails

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: Inputs
    echo: bool = False
    logprobs: NumTopLogprobs | bool = False
    best_of: int | None = None

    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        **OpenAiBody.unsupported_field_defaults,
        "suffix": "",
        "thinking_token_budget": -1,
    }

    @property
    def num_plain_token_ids(self) -> int:
        return len(self.prompt) if self.prompt and isinstance(self.prompt[0], int) and not self.echo else 0


class _Echo(NamedTuple):
    """The text of an echoed prompt, and the character offset of each of its tokens."""

    text: str
    offsets: Sequence[int]
    lacks_tail: bool = False  # the prompt ends within a character, which `SampleOutput.prompt_tail` completes


class CompletionRequest(OpenAiRequest):
    """A completion request, with the echo of each prompt prepared."""

    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    has_one_prompt = False

    def __init__(self, body: CompletionBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role, None if body.logprobs is False else int(body.logprobs))
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "`best_of` is not supported, except as 1 or `n`", "best_of")
        inputs, is_batch = as_batch(body.prompt, "prompt")
        structure = body.structured_output(model)
        options = body.tokenize_options(adds_special_tokens_by_default=True)
        self._add_prompts(
            batch_tokens(model, inputs, is_batch, "prompt", options),
            body.token_limit,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            grammar=structure.grammar(model.tokenizer),
            kept_tokens=structure.kept_tokens,
            **self._sampling_inputs(body, echoes_prompt=body.echo),
        )
        self._echoes = [_echo(model, body, *pair) for pair in zip(inputs, self.prompts, strict=True)]

    def _create_choice(self, output: SampleOutput) -> Choice:
        return _CompletionChoice(output, self._details, self._echoes[output.index // self._body.n])


def _echo(model: ServedModel, body: CompletionBody, given: Input, prompt: Prompt) -> _Echo:
    if not body.echo or prompt.shown_from is None:
        return _Echo("", [])
    # Special tokens that the client wrote are part of its text. Those that the tokenizer added are not.
    hidden = prompt.hidden_tokens
    if isinstance(given, str):
        special = model.tokenizer.special_ids.intersection(prompt.tokens)
        hidden = frozenset(token for token in special if model.tokenizer.token_label(token).text not in given)
    detokenizer = Detokenizer.create(model.tokenizer, hidden)
    pieces, offsets, chars = [], array("i"), 0
    for token in prompt.tokens:
        offsets.append(chars + detokenizer.num_tentative_chars)
        pieces.append(detokenizer.add(token))
        chars += len(pieces[-1])
    tail = detokenizer.flush()
    if not isinstance(given, str):  # token ids may end in the middle of a character
        return _Echo("".join(pieces), offsets, lacks_tail=bool(tail))
    truncates = model.options.allow_auto_truncate or body.truncate_prompt_tokens
    may_be_cut = truncates and len(prompt.tokens) in (model.context_length - 1, body.truncate_prompt_tokens)
    return _Echo("".join(pieces) + tail if may_be_cut else given, offsets)


class _CompletionChoice(Choice):
    """Formats one output as a choice with `text`, and with OpenAI's legacy `logprobs` object."""

    def __init__(self, output: SampleOutput, details: TokenDetails, echo: _Echo) -> None:
        super().__init__(output)
        self._details = details
        self._echo = echo
        self._must_add_prompt_tail = echo.lacks_tail
        self._is_scored = details.num_top is not None
        if not (self._is_scored or echo.lacks_tail):
            self.text_only_delta = {"text": HOLE}

    def full_response(self, finish: Finish) -> dict[str, Any]:
        return self.delta(0, len(self._output.tokens), finish)

    def delta(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        text = "".join(self._output.pieces[start:end])
        if self._must_add_prompt_tail and (text or finish):
            text, self._must_add_prompt_tail = self._output.prompt_tail + text, False
        if not start:
            text = self._echo.text + text
        return {"text": text, "logprobs": self._logprobs(start, end)} if self._is_scored else {"text": text}

    def _logprobs(self, start: int, end: int) -> dict[str, Any]:
        """Returns the `logprobs` object.

        The first chunk includes the echoed prompt, at negative positions.
        """
        prompt = self._output.prompt
        start = start or -len(self._echo.offsets)
        columns: dict[str, Callable[[int, int], list[Any]]] = {
            "tokens": self._token_texts,
            "token_logprobs": self._token_logprobs,
            "top_logprobs": self._top_logprobs,
            "text_offset": self._text_offsets,
        }
        return {name: json_list(each, start, end, prompt.values_per_token) for name, each in columns.items()}

    def _token_texts(self, start: int, end: int) -> list[str]:
        return [self._details.label(token).text for token in self._output.tokens_in(start, end)]

    def _token_logprobs(self, start: int, end: int) -> list[float | None]:
        return [score.logprob if score else None for score in self._output.logprobs_in(start, end)]

    def _top_logprobs(self, start: int, end: int) -> list[dict[str, float] | None]:
        pairs = zip(self._output.tokens_in(start, end), self._output.logprobs_in(start, end), strict=True)
        return [self._top(token, score) if score else None for token, score in pairs]

    def _text_offsets(self, start: int, end: int) -> list[int]:
        output, echo = self._output, self._echo
        echoed_chars = len(echo.text) + (len(output.prompt_tail) if echo.lacks_tail else 0)
        return [
            echo.offsets[position] if position < 0 else echoed_chars + output.offsets[position]
            for position in range(start, end)
        ]

    def _top(self, own_token: int, score: Logprobs) -> dict[str, float]:
        """Returns the alternatives by their text. As at OpenAI, they always include the token itself."""
        top: dict[str, float] = {}
        alternatives = self._details.alternatives(own_token, score) | {own_token: score.logprob}
        for token, logprob in alternatives.items():
            text = self._details.label(token).text
            top[f"token_id:{token}" if text in top else text] = logprob  # two tokens may have the same text
        return top
