"""From a request's body to tokens and sampling settings that the model can take."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from ..messages import Sampling
from . import schemas
from .backend import ServedModel
from .errors import ApiError

_DEFAULT_COMPLETION_TOKENS = 16
_DEFAULT_GENERATE_TOKENS = 128


@dataclass(frozen=True)
class Job:
    request_id: str
    model: ServedModel
    prompt: list[int]
    sampling: Sampling
    stop_strings: tuple[str, ...]
    stream: bool
    stream_usage: bool


def chat_job(raw: bytes, model: ServedModel) -> Job:
    body = schemas.parse_chat(raw)
    text = model.tokenizer.render_chat([_template_message(message) for message in body.messages])
    prompt = _prompt_tokens(model, text, "messages", add_special_tokens=False)
    return _openai_job(model, body, prompt, default_tokens=model.context_length)


def completion_job(raw: bytes, model: ServedModel) -> Job:
    body = schemas.parse_completion(raw)
    return _openai_job(model, body, _prompt_tokens(model, body.prompt, "prompt"), _DEFAULT_COMPLETION_TOKENS)


def generate_job(raw: bytes, model: ServedModel) -> Job:
    body = schemas.parse_generate(raw)
    if body.text is not None and body.input_ids is None:
        prompt = _prompt_tokens(model, body.text, "text")
    elif body.input_ids is not None and body.text is None:
        prompt = _prompt_tokens(model, body.input_ids, "input_ids")
    else:
        raise ApiError(400, "give exactly one of `text` and `input_ids`", "text")
    params, path = body.sampling_params, "sampling_params."
    limit = _limit(model, prompt, params.max_new_tokens, _DEFAULT_GENERATE_TOKENS, f"{path}max_new_tokens")
    sampling = _sampling(model, params, limit, _seed(params.sampling_seed, f"{path}sampling_seed"), path)
    return Job(secrets.token_hex(16), model, prompt, sampling, _stops(params), body.stream, False)


def _openai_job(model: ServedModel, body: schemas.OpenAiBody, prompt: list[int], default_tokens: int) -> Job:
    if body.max_completion_tokens is None:
        limit = _limit(model, prompt, body.max_tokens, default_tokens, "max_tokens")
    elif body.max_tokens in (None, body.max_completion_tokens):
        limit = _limit(model, prompt, body.max_completion_tokens, default_tokens, "max_completion_tokens")
    else:
        raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ; give one", "max_tokens")
    sampling = _sampling(model, body, limit, _seed(body.seed, "seed"), path="")
    stream_usage = body.stream_options is not None and body.stream_options.include_usage
    return Job(secrets.token_hex(16), model, prompt, sampling, _stops(body), body.stream, stream_usage)


def _template_message(message: schemas.Message) -> dict[str, str]:
    content = message.content
    fields = {
        "role": "system" if message.role == "developer" else message.role,  # templates know only the old name
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
    }
    return fields if message.name is None else fields | {"name": message.name}


def _prompt_tokens(
    model: ServedModel, prompt: str | list[int], param: str, *, add_special_tokens: bool = True
) -> list[int]:
    def too_long(size: str) -> ApiError:
        limit = f"the context length is {model.context_length} tokens, answer included"
        return ApiError(400, f"the prompt is too long: it has {size}, and {limit}", param)

    if isinstance(prompt, str):
        # Tokenising takes far more memory than the text does, so a hopeless one is refused unread.
        if len(prompt) > model.context_length * model.tokenizer.longest_token_chars:
            raise too_long(f"{len(prompt)} characters")
        prompt = model.tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []
    if not prompt:
        raise ApiError(400, "the prompt is empty", param)
    if len(prompt) >= model.context_length:
        raise too_long(f"{len(prompt)} tokens")
    _check_vocabulary(model, prompt, param)
    return prompt


def _check_vocabulary(model: ServedModel, tokens: Sequence[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            message = f"`{param}` has the token id {token}, outside the vocabulary"
            raise ApiError(400, f"{message} (0 to {model.vocab_size - 1})", param)


def _limit(model: ServedModel, prompt: list[int], asked: int | None, default: int, param: str) -> int:
    room = model.context_length - len(prompt)
    if asked is None:
        return min(default, room)
    if asked > room:
        raise ApiError(
            400,
            f"the prompt's {len(prompt)} tokens and `{param}` of {asked} exceed the context length of "
            f"{model.context_length} tokens; ask for at most {room}",
            param,
        )
    return asked


def _seed(asked: int | None, param: str) -> int:
    if asked is None:
        return secrets.randbits(63)
    if not -(2**63) <= asked < 2**64:
        raise ApiError(400, f"`{param}` must fit in 64 bits", param)
    return asked % 2**63


def _sampling(
    model: ServedModel, fields: schemas.SamplingFields, limit: int, seed: int, path: str
) -> Sampling:
    _check_vocabulary(model, fields.stop_token_ids, f"{path}stop_token_ids")
    stop_token_ids = frozenset(fields.stop_token_ids)
    return Sampling(
        max_new_tokens=limit,
        temperature=fields.temperature,
        top_k=fields.top_k if 0 < fields.top_k < model.vocab_size else 0,
        top_p=fields.top_p,
        min_p=fields.min_p,
        seed=seed,
        stop_token_ids=stop_token_ids if fields.ignore_eos else stop_token_ids | model.eos_token_ids,
    )


def _stops(fields: schemas.SamplingFields) -> tuple[str, ...]:
    return (fields.stop,) if isinstance(fields.stop, str) else fields.stop
