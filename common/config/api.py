"""The settings of a worker's text API: chat template, parsers, sampling defaults and streaming.

A worker resolves them to `ApiOptions` at start-up, and publishes those in `/server_info`. A router applies
them, so that it answers a request exactly as the worker would.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ..errors import SetupError
from ..net.address import Port, PortRange
from .base import Group, Settings
from .parser_names import (
    REASONING_PARSER_ALIASES,
    TOOL_CALL_PARSER_ALIASES,
    ReasoningParser,
    ToolCallParser,
    published_name,
)
from .pooling import find_unsupported_pooling, read_embedding_sizes

DEFAULT_BOOTSTRAP_PORT = 8998
MAX_TEMPLATE_BYTES = 2**18

# These options of generation_config.json change what transformers generates, and our sampler lacks them.
# Each maps to the value that disables it. Null and empty values disable an option too.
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
    """The API flags as the user gave them. `read_api_options` reads the files that they name."""

    chat_template: str | None = Group.API.setting(
        "A Jinja file that replaces the model's chat template", None
    )
    tool_call_parser: ToolCallParser = Group.API.setting(
        "The parser for the model's tool calls; `auto` detects it from the chat template", "auto"
    )
    reasoning_parser: ReasoningParser = Group.API.setting(
        "The parser for the model's reasoning; `auto` detects it from the chat template", "auto"
    )
    sampling_defaults: Literal["model", "openai"] = Group.API.setting(
        "The source of the OpenAI routes' sampling defaults; `model` is generation_config.json", "model"
    )
    allow_auto_truncate: bool = Group.API.setting(
        "Truncate a long prompt and lower its `max_tokens` to fit the context, instead of refusing it", False
    )
    stream_interval: int = Group.API.setting(
        "The number of tokens in each streamed event after the first", 1, low=1, high=2**20
    )
    incremental_streaming_output: bool = Group.API.setting(
        "Send only the new output in each streamed /generate event", False, aliases=("--stream-output",)
    )


class SamplingDefaults(Struct, frozen=True):
    """The sampling parameters that apply when a request to an OpenAI route leaves them out."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0


class ApiOptions(Struct, frozen=True):
    """The resolved `ApiSettings`. It holds the contents of files, which a router may be unable to read."""

    chat_template: str | None = None
    tool_call_parser: str = "auto"  # a worker of a later release may publish a name that this one lacks
    reasoning_parser: str = "auto"
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    allow_auto_truncate: bool = False
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    incremental_streaming_output: bool = False
    default_bootstrap_port: Port = DEFAULT_BOOTSTRAP_PORT  # for a request with a bootstrap host only
    unsupported_pooling: str | None = None  # why /v1/embeddings cannot give this model's own embeddings
    # The values of `dimensions` that the model allows. If it allows any, the field is not published, so that
    # a proxy finds this worker's options equal to those of an older release.
    embedding_sizes: tuple[int, ...] | UnsetType = UNSET

    @property
    def tool_format_name(self) -> str:
        """The value of `--tool-call-parser`, with an alias replaced by the format's own name."""
        return TOOL_CALL_PARSER_ALIASES.get(self.tool_call_parser, self.tool_call_parser)

    @property
    def reasoning_format_name(self) -> str:
        """The value of `--reasoning-parser`, with an alias replaced by the format's own name."""
        return REASONING_PARSER_ALIASES.get(self.reasoning_parser, self.reasoning_parser)

    def check_parser_names(self) -> None:
        """Raises `SetupError` if a worker has published the name of a parser that this release lacks."""
        for flag, name, known in (
            ("--tool-call-parser", self.tool_call_parser, ToolCallParser),
            ("--reasoning-parser", self.reasoning_parser, ReasoningParser),
        ):
            if name not in get_args(known):
                cause = f"it runs with {flag} {name[:100]!r}, which the router's release does not have"
                raise SetupError(f"{cause}; upgrade the router")


def read_api_options(settings: ApiSettings, model_folder: Path, bootstrap: PortRange | None) -> ApiOptions:
    """Reads the chat template and the model's generation config. Raises `SetupError` if one is unusable."""
    from_model = settings.sampling_defaults == "model"
    return ApiOptions(
        chat_template=settings.chat_template and _read_template(Path(settings.chat_template)),
        tool_call_parser=published_name(settings.tool_call_parser, TOOL_CALL_PARSER_ALIASES),
        reasoning_parser=published_name(settings.reasoning_parser, REASONING_PARSER_ALIASES),
        sampling_defaults=_read_sampling_defaults(model_folder) if from_model else SamplingDefaults(),
        allow_auto_truncate=settings.allow_auto_truncate,
        stream_interval=settings.stream_interval,
        incremental_streaming_output=settings.incremental_streaming_output,
        default_bootstrap_port=bootstrap.first if bootstrap and bootstrap.first else DEFAULT_BOOTSTRAP_PORT,
        unsupported_pooling=find_unsupported_pooling(model_folder),
        embedding_sizes=read_embedding_sizes(model_folder),
    )


def _read_template(path: Path) -> str:
    def invalid(cause: object) -> SetupError:
        return SetupError(f"--chat-template takes a Jinja file, and {str(path)!r} is not one: {cause}")

    if path.suffix == ".json":
        raise invalid("conversation templates in JSON are not supported")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise invalid(f"it is larger than {MAX_TEMPLATE_BYTES} bytes")
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise invalid(error.strerror) from None
    except UnicodeDecodeError as error:
        raise invalid(error) from None
    if "messages" not in text:
        raise invalid("it never mentions `messages`")
    return text


def _read_sampling_defaults(model_folder: Path) -> SamplingDefaults:
    path = model_folder / "generation_config.json"
    if not path.exists():
        return SamplingDefaults()
    try:
        config = json.loads(path.read_bytes())
        if isinstance(config, dict):
            config = {name: value for name, value in config.items() if value is not None}
            for name, disabled in UNSUPPORTED_GENERATION_OPTIONS.items():
                if config.get(name, disabled) not in (disabled, [], {}):
                    raise ValueError(f"its option {name} is not supported")
        return msgspec.convert(config, SamplingDefaults)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"cannot use {path}: {error}; fix it, or give --sampling-defaults openai") from None
