"""Rewrites a history into a sequence of roles that the chat template accepts.

`render.py` calls `fit_roles` after the results are paired with their calls. Each step asks the template about
a short sample conversation, as in `template.shows(SYSTEM + USER)`, and changes a message only if the template
would refuse or drop it. This module handles the start and the end of the history, and `turn_order.py` the
order of the messages in between.

No decision depends on a later message, so a growing conversation keeps its prefix. The one exception is a
template that itself moves the system prompt to the last user message.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..conversation.messages import Message
from .probe import (
    ASSISTANT,
    CALL,
    CONTINUED,
    EMPTY_ASSISTANT,
    EMPTY_RESULT,
    EMPTY_SYSTEM,
    EMPTY_USER,
    RESULT,
    SYSTEM,
    USER,
    ChatTemplate,
)
from .turn_order import (
    PARAGRAPH_BREAK,
    ROLE_LETTERS,
    fit_turn_order,
    letter_of,
    merge_messages,
    shows_result_without_call,
    text_with_name,
    with_calls_in_text,
)

# For each role, these are a sample with a message of that role, and the same sample with that message empty.
_SAMPLES_WITH_AND_WITHOUT_TEXT = {
    "system": (SYSTEM + USER, EMPTY_SYSTEM + USER),
    "user": (USER, EMPTY_USER),
    "assistant": (USER + ASSISTANT + USER, USER + EMPTY_ASSISTANT + USER),
    "tool": (USER + CALL + RESULT, USER + CALL + EMPTY_RESULT),
}


def fit_roles(messages: Sequence[Message], template: ChatTemplate, continues: bool) -> list[Message]:
    """Returns messages that the template shows whole. With `continues`, the model continues the last one."""
    messages = [_with_name_in_text(message, template) for message in messages]
    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(system) :]
    if len(system) > 1 and not template.shows(SYSTEM + SYSTEM + USER):
        system = [merge_messages(system)]
    if continues:
        rest = _with_last_calls_in_text(rest, template)
    if _needs_opening_question(rest, template, bool(system)):
        rest = [Message("user"), *rest]
    fitted = _place_system(system, fit_turn_order(rest, template, bool(system)), template)
    finished, continued = (fitted[:-1], fitted[-1:]) if continues else (fitted, [])
    return [_with_space_if_empty(message, template) for message in finished] + continued


def _with_name_in_text(message: Message, template: ChatTemplate) -> Message:
    """Puts the name of a message's author in front of its text, if the template would drop the name."""
    if not message.name or template.shows_name(message.role):
        return message
    return replace(message, text=text_with_name(message), name=None)


def _with_last_calls_in_text(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Moves the last reply's calls into its text, because a continued prompt ends with that text."""
    start = len(messages) - 1
    # A template that cannot continue a text after a call needs all the final replies merged into one.
    if not template.shows(USER + CALL + ASSISTANT + CONTINUED):
        while start and messages[start - 1].role == "assistant":
            start -= 1
    return messages[:start] + [with_calls_in_text(message, template) for message in messages[start:]]


def _needs_opening_question(messages: Sequence[Message], template: ChatTemplate, has_system: bool) -> bool:
    """Returns whether an empty user message must precede the messages after the leading system messages."""
    if not messages:
        return not template.shows(SYSTEM)
    first = letter_of(messages[0]) if template.shows_calls else ROLE_LETTERS[messages[0].role]
    # Qwen3.5's template needs a question somewhere, and does not count one that holds a tool's result.
    user_texts = (each.text.lstrip() for each in messages if each.role == "user")
    has_question = not all(text.startswith("<tool_response>") for text in user_texts)
    if first == USER:
        return not has_question and template.shows(ASSISTANT + USER) and not template.shows(ASSISTANT)
    if first == RESULT and not shows_result_without_call(template, at_start=True):
        return False  # the result becomes a user's message
    openings = [first + USER] if has_question else [first + USER, first]
    # Llama's template puts the tools into the first message, and writes that as a user's without its calls.
    if template.shows_calls and first == ASSISTANT:
        openings.append(CALL + USER)
    system = SYSTEM if has_system and template.shows(SYSTEM + USER) else ""
    return not all(template.shows(system + opening) for opening in openings)


def _place_system(system: list[Message], rest: list[Message], template: ChatTemplate) -> list[Message]:
    """Puts the leading system messages first or, if the template would drop them, into a user's message."""
    user_indices = [index for index, message in enumerate(rest) if message.role == "user"]
    if not system or not user_indices:
        return system + rest
    if not template.shows(SYSTEM + USER):
        index = user_indices[0]
    elif rest[-1].role != "user" and _drops_system_after_reply(template):
        index = user_indices[-1]
    else:
        return system + rest
    text = PARAGRAPH_BREAK.join(message.text for message in [*system, rest[index]])
    return [*rest[:index], replace(rest[index], text=text), *rest[index + 1 :]]


def _drops_system_after_reply(template: ChatTemplate) -> bool:
    """Mistral's templates write the system prompt into the last message, but only if that is the user's."""
    return template.shows(USER + ASSISTANT) and not template.shows(SYSTEM + USER + ASSISTANT)


def _with_space_if_empty(message: Message, template: ChatTemplate) -> Message:
    """Puts a space into an empty message if the template refuses empty messages, as Mistral's do."""
    if message.text or message.calls or (message.reasoning and template.reasoning_key):
        return message
    with_text, without_text = _SAMPLES_WITH_AND_WITHOUT_TEXT[message.role]
    refuses_empty = template.shows(with_text) and not template.shows(without_text)
    return replace(message, text=" ") if refuses_empty else message
