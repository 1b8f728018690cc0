"""Chooses a model's tool call format and reasoning format, from its flags or from its chat template.

`turn.py` calls `model_formats` for each request.
"""

from typing import NamedTuple

from ..backend import ServedModel
from ..errors import ApiError
from ..reasoning_formats.base import ReasoningFormat
from ..reasoning_formats.registry import REASONING_FORMATS, detect_reasoning_format
from ..tool_formats.base import ToolFormat
from ..tool_formats.registry import DEFAULT_TOOL_FORMAT, TOOL_FORMATS, detect_tool_format
from .template import template_source

_HARMONY = "gpt-oss"


class ModelFormats(NamedTuple):
    """How a model writes its calls and its reasoning."""

    tools: ToolFormat
    reasoning: ReasoningFormat | None
    # Why the model cannot be left to decide on calls. A call that a grammar forces may have any format.
    auto_refusal: str | None


def model_formats(model: ServedModel) -> ModelFormats:
    """Returns the model's formats. Raises a 400 if its flags name two that cannot be combined."""
    template = template_source(model)
    tool_flag, reasoning_flag = model.options.tool_format_name, model.options.reasoning_format_name
    tool_name = detect_tool_format(template) if tool_flag in ("auto", "none") else tool_flag
    reasoning_name = detect_reasoning_format(template) if reasoning_flag == "auto" else reasoning_flag
    if _HARMONY in (tool_name, reasoning_name):
        _check_harmony_flag("--tool-call-parser", tool_flag)
        _check_harmony_flag("--reasoning-parser", reasoning_flag)
        tool_name = reasoning_name = _HARMONY
    refusal = None
    if tool_flag == "none":
        refusal = "the workers were started with --tool-call-parser none"
    elif tool_name is None and "tool_calls" in template:
        refusal = (
            "this model's chat template writes calls in a format that is not recognised; if it is one of "
            "those of --tool-call-parser, start the workers with that flag"
        )
    tool_format = TOOL_FORMATS.get(tool_name or "", DEFAULT_TOOL_FORMAT)
    return ModelFormats(tool_format, REASONING_FORMATS.get(reasoning_name or ""), refusal)


def _check_harmony_flag(flag: str, name: str) -> None:
    if name not in ("auto", "none", _HARMONY):
        cause = "this model writes its reasoning and its tool calls in one format, Harmony"
        advice = f"start the workers with {flag} {_HARMONY}"
        raise ApiError(400, f"{flag} {name} cannot be used, because {cause}; {advice}")
