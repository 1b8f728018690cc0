"""How a worker wants its model's text handled. It tells its routers, so that they answer as it would."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..errors import SetupError
from ..net.address import Port, PortRange
from .base import Settings, setting
from .pooling import find_unsupported_pooling

DEFAULT_BOOTSTRAP_PORT = 8998
MAX_TEMPLATE_BYTES = 2**18

ToolCallParser = Literal["auto", "none", "hermes", "qwen", "qwen25", "llama3", "mistral"]
ReasoningParser = Literal["auto", "none", "qwen3", "qwen3-thinking", "deepseek-r1", "mistral"]

# Options of generation_config.json that change what transformers generates and that the sampler lacks, each
# with the value that turns it off. Null and empty values turn them off too.
UNSUPPORTED_GENERATION_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "watermarking_config", "top_h")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
}


@dataclass(frozen=True, kw_only=True)
class ApiSettings(Settings):
    chat_template: str | None = setting("A Jinja file to use in place of the model's chat template", None)
    tool_call_parser: ToolCallParser = setting(
        "How the model writes tool calls; `auto` reads that from the chat template", "auto"
    )
    reasoning_parser: ReasoningParser = setting(
        "How the model marks its reasoning; `auto` reads that from the chat template", "auto"
    )
    sampling_defaults: Literal["model", "openai"] = setting(
        "Whose sampling defaults the OpenAI routes have: generation_config.json's, or OpenAI's",
        "model",
    )
    allow_auto_truncate: bool = setting(
        "Cut a prompt's end and lower its token limit to fit the context, instead of refusing it", False
    )
    stream_interval: int = setting("Tokens in each event of a stream, after the first", 1, low=1, high=2**20)
    incremental_streaming_output: bool = setting(
        "Each event of a /generate stream holds only what is new", False, aliases=("--stream-output",)
    )


class SamplingDefaults(Struct, frozen=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0


class ApiOptions(Struct, frozen=True):
    """With the contents of the files that the settings name."""

    chat_template: str | None = None
    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "auto"
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    allow_auto_truncate: bool = False
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    incremental_streaming_output: bool = False
    default_bootstrap_port: Port = DEFAULT_BOOTSTRAP_PORT  # for a request that names a host and no port
    unsupported_pooling: str | None = None  # why /v1/embeddings cannot give this model's own embeddings


def read_api_options(settings: ApiSettings, model_folder: Path, bootstrap: PortRange | None) -> ApiOptions:
    from_model = settings.sampling_defaults == "model"
    return ApiOptions(
        chat_template=settings.chat_template and _read_template(Path(settings.chat_template)),
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        sampling_defaults=_read_defaults(model_folder) if from_model else SamplingDefaults(),
        allow_auto_truncate=settings.allow_auto_truncate,
        stream_interval=settings.stream_interval,
        incremental_streaming_output=settings.incremental_streaming_output,
        default_bootstrap_port=bootstrap.first if bootstrap and bootstrap.first else DEFAULT_BOOTSTRAP_PORT,
        unsupported_pooling=find_unsupported_pooling(model_folder),
    )


def _read_template(path: Path) -> str:
    def failure(cause: object) -> SetupError:
        return SetupError(f"--chat-template takes a Jinja file, and {str(path)!r} is not one: {cause}")

    if path.suffix == ".json":
        raise failure("conversation templates in JSON are not supported")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise failure(f"it is larger than {MAX_TEMPLATE_BYTES} bytes")
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise failure(error.strerror) from None
    except UnicodeDecodeError as error:
        raise failure(error) from None
    if "messages" not in text:
        raise failure("it never mentions `messages`")
    return text


def _read_defaults(model_folder: Path) -> SamplingDefaults:
    path = model_folder / "generation_config.json"
    if not path.exists():
        return SamplingDefaults()
    try:
        stated = json.loads(path.read_bytes())
        if isinstance(stated, dict):
            stated = {name: value for name, value in stated.items() if value is not None}
            for name, off in UNSUPPORTED_GENERATION_OPTIONS.items():
                if stated.get(name, off) not in (off, [], {}):
                    raise ValueError(f"its option {name} is not supported")
        return msgspec.convert(stated, SamplingDefaults)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SetupError(
            f"cannot use {path}: {error}; repair it, or give --sampling-defaults openai"
        ) from None
