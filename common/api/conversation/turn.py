"""Prepares the model's next turn in a `Conversation`: its prompt, its grammar and its output parsers.

`GenerationRequest` in `common/api/generation.py` calls `prepare_turn` for all three conversation APIs.
"""

from dataclasses import replace
from typing import NamedTuple

from ..backend import ServedModel
from ..errors import ApiError
from ..images.prompt import Tokenized, tokenize_with_images
from ..inputs.prompt import TEMPLATED_PROMPT, TokenizeOptions
from ..parsers.answer_parser import ParserSettings
from ..reasoning_formats.base import ReasoningFormat, ReasoningSection, TaggedReasoning
from ..structured_output.fields import StructuredOutput
from ..structured_output.grammar import Constraint, build_grammar
from ..tool_formats.base import ToolFormat
from ..tool_formats.constraint import allowed_tools, check_tools, no_calls_constraint, tool_constraint
from .formats import ModelFormats, model_formats
from .messages import Conversation, Tool
from .template import render_conversation


class Turn(NamedTuple):
    """What the engine and the output parsers need for one reply."""

    prompt: Tokenized
    grammar: str | None
    kept_tokens: frozenset[int]  # special tokens that stay in the text, because a parser looks for them
    parsers: ParserSettings | None  # None if the reply is plain text
    end_of_turn: tuple[str, ...]  # markers that end the reply, besides the model's EOS tokens


def render_prompt(conversation: Conversation, model: ServedModel) -> str:
    """Returns the text of the prompt that `prepare_turn` tokenises, for the routes that only count tokens."""
    return _render(conversation, model, model_formats(model))


def count_prompt_tokens(conversation: Conversation, model: ServedModel) -> int:
    """Counts the prompt's tokens, which may exceed the context length."""
    text, param = render_prompt(conversation, model), conversation.param
    return len(
        tokenize_with_images(conversation.images, model, text, param, TEMPLATED_PROMPT, must_fit=False).tokens
    )


def prepare_turn(
    conversation: Conversation,
    model: ServedModel,
    structure: StructuredOutput,
    tokenize: TokenizeOptions,
    *,
    max_tokens: int | None = None,
    separates_reasoning: bool,
) -> Turn:
    """Builds the turn whose text must match `structure`. It blocks while a grammar is checked."""
    formats = model_formats(model)
    text = _render(conversation, model, formats)
    prompt = tokenize_with_images(conversation.images, model, text, conversation.param, tokenize)

    # The template may already have opened or closed the reasoning section, which the parser must know.
    continued = conversation.messages[-1].text if conversation.continues else ""
    reasoning = formats.reasoning.section_after(text, continued) if formats.reasoning else None
    _check_prefill(_answer_in_prefill(continued, formats.reasoning, reasoning), conversation, structure)
    tools = allowed_tools(conversation.tools, conversation.tool_choice)
    tool_format = formats.tools if tools else None
    parsers = ParserSettings(
        reasoning,
        separates_reasoning and model.options.reasoning_parser != "none",  # Harmony is parsed even so
        tool_format,
        tools,
        formats.tools.next_call_position([call for each in conversation.messages for call in each.calls]),
    )
    markers = "\n".join(
        marker for each in (tool_format, formats.reasoning) if each for marker in each.markers
    )
    kept_tokens = {token for content, token in model.tokenizer.added_tokens.items() if content in markers}
    budget = conversation.budget_within(max_tokens, model.context_length)
    return Turn(
        prompt,
        _grammar(conversation, model, structure.constraint, formats.tools, reasoning, budget),
        structure.kept_tokens | kept_tokens,
        parsers if reasoning or tool_format else None,
        formats.tools.end_of_turn,
    )


def _render(conversation: Conversation, model: ServedModel, formats: ModelFormats) -> str:
    check_tools(conversation.tools, conversation.tool_choice)
    tools = _shown_tools(conversation)
    if tools and conversation.tool_choice.mode == "auto" and formats.auto_refusal:
        message = f'`tools` is not supported with a `tool_choice` of "auto", because {formats.auto_refusal}'
        raise ApiError(400, message, "tools")
    return render_conversation(conversation, model, tools, formats.tools, formats.reasoning)


def _shown_tools(conversation: Conversation) -> list[Tool]:
    """Returns the tools that the prompt describes. A list of allowed tools leaves the prompt unchanged."""
    choice = conversation.tool_choice
    if choice.mode == "named" or (choice.mode == "none" and choice.names is None):
        return allowed_tools(conversation.tools, choice)
    return list(conversation.tools)


def _answer_in_prefill(
    prefill: str, reasoning_format: ReasoningFormat | None, section: ReasoningSection | None
) -> str:
    """Returns the part of a continued message that follows its reasoning."""
    if section and section.state == "continued":
        return ""
    if isinstance(reasoning_format, TaggedReasoning):
        return prefill.rpartition(reasoning_format.closer)[2]
    return prefill


def _check_prefill(answer: str, conversation: Conversation, structure: StructuredOutput) -> None:
    """Raises a 400 if a prefill has begun an answer that a grammar would begin again, as `{` does for JSON.

    An engine starts a grammar at the first token that it generates, and not in the prompt.
    """
    if not answer.strip():
        return
    if conversation.tool_choice.mode in ("required", "named"):
        field = "tool_choice"
    elif structure.constraint and not structure.allows_as_free_text(answer):
        field = structure.constraint.field
    else:
        return
    raise ApiError(
        400,
        f"`{field}` cannot be combined with the prefill in `{conversation.messages[-1].param}`, because it "
        "constrains the answer from its first character; leave out one of them",
        field,
    )


def _grammar(
    conversation: Conversation,
    model: ServedModel,
    structure: Constraint | None,
    tool_format: ToolFormat,
    reasoning: ReasoningSection | None,
    budget: int | None,
) -> str | None:
    """Combines structured output, constrained calls and a reasoning budget into one grammar, if needed."""
    added_tokens = model.tokenizer.added_tokens
    tools, choice = conversation.tools, conversation.tool_choice
    if not structure and _shown_tools(conversation) and not allowed_tools(tools, choice):
        structure = no_calls_constraint(tool_format)
    if structure and reasoning and (header := reasoning.format.text_header(reasoning.state, added_tokens)):
        structure = replace(structure, expression=f"{header} ({structure.expression})")
    constraint = tool_constraint(tool_format, tools, choice, added_tokens, structure)
    if (
        budget
        and reasoning
        and reasoning.state != "closed"
        and reasoning.format.can_enforce_budget(added_tokens)
    ):
        reasoning = reasoning._replace(budget=budget)
        not_eos = {text: token for text, token in added_tokens.items() if token not in model.eos_token_ids}
        constraint = constraint or Constraint("thinking", reasoning.format.free_answer(not_eos))
    if not constraint:
        return None
    # A complete answer may always end with an EOS token, but any other token needs a place in the grammar.
    if ends := sorted(model.token_ids_of(tool_format.end_of_turn) - model.eos_token_ids):
        any_end = " | ".join(f"<[{token}]>" for token in ends)
        constraint = replace(constraint, expression=f"({constraint.expression}) ({any_end})?")
    return build_grammar(constraint, reasoning, added_tokens)
