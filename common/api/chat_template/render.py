"""Renders a conversation with a chat template, so that the prompt holds everything in the conversation.

`conversation/template.py` calls `render`. A conversation that the template shows whole gives the same
prompt as transformers' `apply_chat_template`. Any other is adapted first, by `tool_definitions.py`,
`tool_results.py` and `roles.py`. `placeholders.py` solves the two problems that no change to the messages
can solve, and `images.py` places the images.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from ..conversation.messages import Conversation, Message, Tool, ToolCall
from ..errors import ApiError
from ..images.sources import without_markers
from ..reasoning_formats.base import ReasoningFormat, TaggedReasoning
from .images import TemplateImages
from .placeholders import CallPreambles, MarkerEscaper
from .probe import (
    ASSISTANT,
    CALL_WITH_REASONING,
    CALL_WITH_TEXT,
    CALL_WITH_TEXT_AND_REASONING,
    RESULT,
    USER,
    ChatTemplate,
    Json,
    add_reasoning,
)
from .roles import fit_roles
from .thinking import thinking_options
from .tool_definitions import present_tools
from .tool_results import pair_results

_WORD = re.compile(r"(?<![\w/])[^\W_]{3,}")  # a template may remove a command such as `/no_think`
_CHECKED_CHARS = 64


def render(
    conversation: Conversation,
    tools: Sequence[Tool],
    template: ChatTemplate,
    reasoning_format: ReasoningFormat | None,
    image_placeholder: str | None = None,
) -> str:
    """Returns the prompt. Raises a 400 that names a message if the template cannot be made to show it.

    For a conversation with images, `image_placeholder` is what the template writes for one.
    """
    thinking, continues = thinking_options(conversation, template), conversation.continues
    starts_reply = conversation.add_generation_prompt
    definitions, instructions = present_tools(tools, template)
    paired = pair_results(_with_instructions(conversation.messages, instructions), template)
    # No probe says anything about a template that rewrites its input, or that needs the request's variables.
    is_probed = template.shows(USER)
    messages = fit_roles(paired, template, continues) if is_probed else paired

    tags = reasoning_format if isinstance(reasoning_format, TaggedReasoning) else None
    escaper, preambles = MarkerEscaper(template, tags, thinking.variables), CallPreambles(template)
    last_answer = max((i for i, each in enumerate(messages) if _is_answer(each)), default=-1)
    inputs = [
        _template_message(each, i < last_answer, template, escaper, preambles)
        for i, each in enumerate(messages)
    ]
    variables, images = thinking.variables, image_placeholder and TemplateImages(template, image_placeholder)
    if images:
        inputs = images.to_parts(inputs)
        definitions, variables = images.hide_placeholders((definitions, variables))
    try:
        prompt = template.render(inputs, definitions, variables, continues, starts_reply)
    except ApiError as error:
        # transformers refuses to continue a text that the template reformats, as Qwen3's does with reasoning.
        if not (continues and len(inputs) > 1 and tags):
            raise ApiError(error.status, str(error), conversation.param) from None
        prompt = template.render(inputs[:-1], definitions, variables)
        reply = images.hide_placeholders(messages[-1].text) if images else messages[-1].text
        prompt = _with_unfinished_reply(prompt, reply, tags.opener)
    prompt = images.to_markers(prompt, conversation.param) if images else prompt
    prompt = preambles.insert_into(escaper.unescape(prompt))
    prompt = images.finish(prompt, conversation) if images else prompt
    if is_probed:
        _check_nothing_lost(paired, prompt, tags)
    if thinking.closes_reasoning and reasoning_format and starts_reply and not continues:
        return reasoning_format.skip_reasoning(prompt) if reasoning_format.section_after(prompt) else prompt
    return prompt


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def _with_instructions(messages: Sequence[Message], instructions: str) -> Sequence[Message]:
    """Appends the description of the tools to the first system message, or puts it in front as one."""
    if not instructions:
        return messages
    first = messages[0]
    if first.role != "system":
        return [Message("system", instructions, param="tools"), *messages]
    return [
        replace(first, text=f"{first.text}\n\n{instructions}" if first.text else instructions),
        *messages[1:],
    ]


def _with_unfinished_reply(prompt: str, text: str, opener: str) -> str:
    """Appends the start of a reply to a prompt, without repeating an opener that the prompt ends with."""
    if prompt.rstrip().endswith(opener) and text.lstrip().startswith(opener):
        return prompt.rstrip().removesuffix(opener) + text.lstrip()
    return prompt + text


def _template_message(
    message: Message,
    precedes_answer: bool,
    template: ChatTemplate,
    escaper: MarkerEscaper,
    preambles: CallPreambles,
) -> Json:
    """Returns the message in the form that chat templates take."""
    fields: Json = {"role": message.role, "content": message.text}
    if message.name is not None:
        fields["name"] = message.name
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    if message.role != "assistant":
        return fields

    fields["content"] = escaper.escape_reply(message)
    if message.calls:
        fields["tool_calls"] = [_template_call(call, template) for call in message.calls]
        if message.text and not _shows_text_beside_calls(message, precedes_answer, template):
            function, fields["content"] = fields["tool_calls"][0]["function"], ""
            if message.text.strip():
                function["name"] = preambles.add(message.text) + function["name"]
    # A template for a model that does not reason may even refuse reasoning.
    if message.reasoning is not None and (
        template.reasoning_key or template.shows(USER + CALL_WITH_REASONING + RESULT) or not message.calls
    ):
        add_reasoning(fields, template.reasoning_key, escaper.escape(message.reasoning))
    return fields


def _shows_text_beside_calls(reply: Message, precedes_answer: bool, template: ChatTemplate) -> bool:
    # gpt-oss's template takes such text for reasoning, and so drops it once an answer follows.
    call = CALL_WITH_TEXT_AND_REASONING if reply.reasoning else CALL_WITH_TEXT
    shape = USER + call + RESULT + (ASSISTANT + USER if precedes_answer else "")
    return not template.shows_calls or (template.shows(shape) and template.writes_text_before_results)


def _template_call(call: ToolCall, template: ChatTemplate) -> Json:
    arguments = call.arguments
    if isinstance(arguments, dict) and template.takes_text_arguments and not template.takes_object_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and not template.takes_text_arguments:
        arguments = {"arguments": arguments}  # the model wrote something other than a JSON object
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}, "id": call.id}


def _check_nothing_lost(
    messages: Sequence[Message], prompt: str, reasoning_format: TaggedReasoning | None
) -> None:
    """Raises a 400 if the prompt lacks the last word of a message.

    The probes cannot foresee every template. Each role's messages are normally in order, so the search goes
    on from the previous one of that role, and takes linear time.
    """
    positions: dict[str, int] = {}
    for message in messages:
        text = without_markers(message.text, " ")
        if message.role == "assistant" and reasoning_format:
            text = text.rpartition(reasoning_format.closer)[2]
        if not (words := _WORD.findall(text[-_CHECKED_CHARS:])):
            continue
        spellings = words[-1], json.dumps(words[-1])[1:-1]  # a template may write a text as ASCII JSON
        starts = positions.get(message.role, 0), 0
        found = (prompt.find(word, start) for start in starts for word in spellings)
        positions[message.role] = next((position for position in found if position >= 0), -1)
        if positions[message.role] < 0:
            cause = f"this model's chat template cannot show `{message.param}`, a {message.role} message"
            advice = "leave it out, or start the workers with another --chat-template"
            raise ApiError(400, f"{cause}; {advice}", message.param)
