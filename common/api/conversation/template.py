"""Chooses the model's chat template, and renders a `Conversation` with it. `turn.py` calls it.

The package `chat_template` adapts the conversation to what that template can show.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..backend import ServedModel
from ..chat_template import deepseek_v32
from ..chat_template.probe import ChatTemplate
from ..chat_template.render import render
from ..errors import ApiError
from ..images.prompt import layout_of
from ..reasoning_formats.base import ReasoningFormat
from ..reasoning_formats.registry import REASONING_FORMATS, detect_reasoning_format
from ..tool_formats.base import ToolFormat
from .messages import Conversation, Tool


def template_source(model: ServedModel) -> str:
    """Returns the source of the model's chat template, from which its formats are detected."""
    return _replacement_template(model) or model.tokenizer.template_text


def render_conversation(
    conversation: Conversation,
    model: ServedModel,
    tools: Sequence[Tool],
    tool_format: ToolFormat,
    reasoning_format: ReasoningFormat | None,
) -> str:
    """Returns the prompt's text. The model is shown `tools`, and writes its answer in the two formats."""
    variables = conversation.template_variables
    if reserved := min(variables.keys() & model.tokenizer.reserved_variables, default=None):
        param = f"chat_template_kwargs.{reserved}"
        raise ApiError(400, f"`{param}` is not supported: the chat template reserves that name", param)
    template = ChatTemplate.of(model.tokenizer, _replacement_template(model), tool_format, bool(tools))
    # With `--reasoning-parser none` the model still reasons, and a request can still turn that off.
    reasoning_format = reasoning_format or REASONING_FORMATS.get(
        detect_reasoning_format(template.source) or ""
    )
    placeholder = layout_of(model).placeholder if conversation.images.by_marker else None
    return render(_with_documents(conversation, template), tools, template, reasoning_format, placeholder)


def _with_documents(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Passes the documents to the template as a variable. Raises a 400 if the template would ignore them."""
    documents, variables = conversation.documents, dict(conversation.template_variables)
    if not documents:
        return conversation
    if "documents" in variables:
        raise ApiError(400, "`documents` is also given in `chat_template_kwargs`; give one", "documents")
    sample = template.render_question(variables | {"documents": documents[:1]})
    if sample and sample == template.render_question(variables):
        cause = "this model's chat template does not show documents; put their text into a message"
        raise ApiError(400, f"`documents` is not supported, because {cause}", "documents")
    return replace(conversation, template_variables=variables | {"documents": documents})


def _replacement_template(model: ServedModel) -> str | None:
    """Returns the template that replaces the tokenizer's: `--chat-template`, or ours for DeepSeek V3.2."""
    tokenizer, options = model.tokenizer, model.options
    if options.chat_template or tokenizer.template_text:
        return options.chat_template
    is_v32 = options.tool_format_name == "deepseekv32" or deepseek_v32.DSML_TOKEN in tokenizer.added_tokens
    return deepseek_v32.TEMPLATE if is_v32 else None
