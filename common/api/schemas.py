"""The fields of each generation route. A field is honoured or refused; none that matters is ignored."""

from typing import Annotated, Any, Literal, TypeGuard

from msgspec import Meta, Struct

from .errors import ApiError
from .json_body import convert, parse_object, without_defaults

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 1024

TokenLimit = Annotated[int, Meta(ge=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]

# Fields of OpenAI's and SGLang's that we lack, each with the value at which it asks for nothing.
_SAMPLING_DEFAULTS: dict[str, object] = {
    "n": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
    "min_new_tokens": 0,
    "no_stop_trim": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
}
_OPENAI_DEFAULTS = _SAMPLING_DEFAULTS | {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tools": [],
    "store": False,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "return_hidden_states": False,
}
_STREAM_DEFAULTS = {"continuous_usage_stats": False, "include_obfuscation": False}
_MESSAGE_DEFAULTS: dict[str, object] = {"tool_calls": [], "annotations": []}
_GENERATE_DEFAULTS = {
    "return_logprob": False,
    "logprob_start_len": -1,
    "top_logprobs_num": 0,
    "return_text_in_logprobs": False,
    "return_hidden_states": False,
}
_WITHOUT_EFFECT = (
    "model",  # a server has one model, and answers with it under any name
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "service_tier",
    "parallel_tool_calls",
)


class Fields(Struct, kw_only=True, forbid_unknown_fields=True):
    """An object that refuses fields it does not know."""


class SamplingFields(Fields, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    ignore_eos: bool = False


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(SamplingFields, kw_only=True):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: str | list[int]


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class ChatBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]


class SamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: TokenLimit | None = None
    sampling_seed: int | None = None


class GenerateBody(Fields, kw_only=True):
    text: str | None = None
    input_ids: list[int] | None = None
    sampling_params: SamplingParams
    stream: bool = False


def parse_completion(body: bytes) -> CompletionBody:
    return convert(_openai_fields(body), CompletionBody)


def parse_chat(body: bytes) -> ChatBody:
    fields = _openai_fields(body)
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [
            _message_fields(message, f"messages[{index}].")
            for index, message in enumerate(fields["messages"])
        ]
    return convert(fields, ChatBody)


def parse_generate(body: bytes) -> GenerateBody:
    fields = _top_fields(body, _GENERATE_DEFAULTS)
    _refuse_batch(fields, "text")
    _refuse_batch(fields, "input_ids")
    params = fields.get("sampling_params", {})
    fields["sampling_params"] = without_defaults(params, _SAMPLING_DEFAULTS, "sampling_params.")
    return convert(fields, GenerateBody)


def _message_fields(message: Any, path: str) -> Any:
    fields = without_defaults(message, _MESSAGE_DEFAULTS, path)
    if isinstance(fields, dict) and isinstance(fields.get("content"), list):
        fields["content"] = [without_defaults(part, {}) for part in fields["content"]]
    return fields


def _openai_fields(body: bytes) -> dict[str, Any]:
    fields = _top_fields(body, _OPENAI_DEFAULTS)
    if fields.get("tool_choice") in ("none", "auto"):  # the same, where there are no tools
        del fields["tool_choice"]
    prompts = fields.get("prompt")
    if _is_batch(prompts) and len(prompts) == 1:  # clients that can batch send a list even for one
        fields["prompt"] = prompts[0]
    _refuse_batch(fields, "prompt")
    options = fields.get("stream_options")
    return fields | {"stream_options": without_defaults(options, _STREAM_DEFAULTS, "stream_options.")}


def _top_fields(body: bytes, defaults: dict[str, Any]) -> dict[str, Any]:
    fields = without_defaults(parse_object(body), defaults)
    return {name: value for name, value in fields.items() if name not in _WITHOUT_EFFECT}


def _is_batch(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list)


def _refuse_batch(fields: dict[str, Any], name: str) -> None:
    if _is_batch(fields.get(name)):
        raise ApiError(400, f"`{name}` is a list of prompts, which is not supported; send one", name)
