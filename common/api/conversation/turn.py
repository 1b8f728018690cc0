"""Prepares the model's next turn in a `Conversation`: its prompt, its grammar and its output parsers.

`GenerationRequest` in `common/api/generation.py` calls `prepare_turn` for all three conversation APIs.
"""

from typing import NamedTuple

from ..backend import ServedModel
from ..errors import ApiError
from ..inputs.prompt import TokenizeOptions, tokenize_prompt
from ..parsers.reasoning import REASONING_FORMATS, ReasoningFormat, detect_reasoning_format
from ..structured_output.fields import StructuredOutput
from ..structured_output.grammar import build_grammar
from ..tool_formats.base import ToolFormat
from ..tool_formats.constraint import tool_constraint
from ..tool_formats.registry import DEFAULT_TOOL_FORMAT, TOOL_FORMATS, detect_tool_format
from .answer import ParserSettings
from .messages import Conversation, Tool, ToolChoice
from .template import render_conversation, template_source


class Turn(NamedTuple):
    """What the engine and the output parsers need for one reply."""

    tokens: list[int]
    grammar: str | None
    kept_tokens: frozenset[int]  # special tokens that stay in the text, because a parser looks for them
    parsers: ParserSettings


def render_prompt(conversation: Conversation, model: ServedModel) -> str:
    """Returns the text of the prompt that `prepare_turn` tokenises, for the routes that only count tokens."""
    tools = _shown_tools(conversation)
    tool_format = _tool_format(model, conversation.tool_choice) if tools else None
    return render_conversation(conversation, model, tools, tool_format)


def prepare_turn(
    conversation: Conversation,
    model: ServedModel,
    structure: StructuredOutput,
    tokenize: TokenizeOptions,
    *,
    separates_reasoning: bool,
) -> Turn:
    """Builds the turn whose text must match `structure`. It blocks while a grammar is checked."""
    # Structured output and forced tool calls become one constraint on the output.
    added_tokens, choice = model.tokenizer.added_tokens, conversation.tool_choice
    tools = _shown_tools(conversation)
    tool_format = _tool_format(model, choice) if tools else None
    constraint = tool_constraint(
        tool_format or DEFAULT_TOOL_FORMAT, conversation.tools, choice, added_tokens, structure.constraint
    )
    text = render_conversation(conversation, model, tools, tool_format)

    # The template may already have opened or closed the reasoning section, which the parser must know.
    reasoning_format, reasoning = _reasoning_format(model), None
    if reasoning_format:
        continued = conversation.messages[-1].text if conversation.continues else ""
        reasoning = reasoning_format.section_after(text, continued)
    markers = [marker for each in (tool_format, reasoning_format) if each for marker in each.markers]
    return Turn(
        tokenize_prompt(model, text, conversation.param, tokenize),
        build_grammar(constraint, reasoning, added_tokens) if constraint else None,
        structure.kept_tokens | {added_tokens[marker] for marker in markers if marker in added_tokens},
        ParserSettings(reasoning, separates_reasoning, tool_format, tools),
    )


def _shown_tools(conversation: Conversation) -> list[Tool]:
    """Returns the tools that the prompt describes."""
    choice = conversation.tool_choice
    if choice.mode == "named":
        return [tool for tool in conversation.tools if tool.name in (choice.names or ())]
    return [] if choice.mode == "none" else list(conversation.tools)


def _tool_format(model: ServedModel, choice: ToolChoice) -> ToolFormat:
    """Returns the format of the model's tool calls, from `--tool-call-parser` or from its chat template."""
    name: str | None = model.options.tool_call_parser
    if name == "auto":
        name = detect_tool_format(template_source(model))
    if name in TOOL_FORMATS:
        return TOOL_FORMATS[name]
    if choice.mode == "auto":
        raise ApiError(
            400,
            '`tools` is not supported with a `tool_choice` of "auto", because it is not known how this model '
            "writes calls; start the workers with --tool-call-parser",
            "tools",
        )
    return DEFAULT_TOOL_FORMAT  # a grammar forces the call, so any format works


def _reasoning_format(model: ServedModel) -> ReasoningFormat | None:
    """Returns the model's reasoning format, from `--reasoning-parser` or from its chat template."""
    name: str | None = model.options.reasoning_parser
    return REASONING_FORMATS.get(
        (detect_reasoning_format(template_source(model)) if name == "auto" else name) or ""
    )
