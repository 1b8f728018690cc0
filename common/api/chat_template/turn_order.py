"""Puts the messages after the leading system messages into an order of turns that the chat template accepts.

`roles.py` calls `fit_turn_order`. Before each message is added, the template is asked whether it shows that
kind of message after the ones so far. If it does not, the message is changed in one of these ways:

- A system message or a tool's result becomes a user's message, with its text in tags.
- Tool calls are written into the text of their message.
- A message is merged into the previous one, if both have the same role.
- An empty message of the other role is put in front, so that the user and the assistant alternate.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..conversation.messages import Message
from .probe import ASSISTANT, CALL, CALL_WITHOUT_ARGUMENTS, RESULT, SYSTEM, USER, ChatTemplate

PARAGRAPH_BREAK = "\n\n"
ROLE_LETTERS = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": RESULT}


def fit_turn_order(messages: Sequence[Message], template: ChatTemplate, has_system: bool) -> list[Message]:
    """Returns the changed messages. `has_system` says whether a system message will precede them."""
    history = _History(template, has_system)
    for message in messages:
        history.add(message)
    return [merge_messages(group) for group in history.groups]


class _History:
    """Collects messages, and keeps a short sample conversation that ends as they do.

    Templates check only the end of a history, so the template is asked about the sample instead of the whole
    history. The sample's shape (see `probe.py`) is `_last_exchange` followed by `_since_exchange`.
    """

    def __init__(self, template: ChatTemplate, has_system: bool) -> None:
        self.groups: list[list[Message]] = []  # the messages of each group will be merged into one
        self._template = template
        self._has_system = has_system
        # This is a question, or a question and its answer. It is empty until either has been added.
        self._last_exchange = ""
        # This is nothing, a call, a call and its result, a result without a call, or a system message.
        self._since_exchange = ""
        self._last_call_ids: set[str | None] = set()
        self._ends_with_result_as_text = False

    def add(self, message: Message) -> None:
        """Adds a message, in a form that the template shows after the messages so far."""
        if message.role == "tool" and not self._shows_result(message):
            self._add_result_as_text(message)
            return
        if message.role == "system" and self._shows_system_next():
            self._has_system = True
        elif message.role == "system":
            message = Message("user", f"<system>\n{message.text}\n</system>", param=message.param)
        elif message.calls and not _shows_calls_of(message, self._template):
            message = with_calls_in_text(message, self._template)
        self._add_in_turn(message)
        self._ends_with_result_as_text = False

    def _add_in_turn(self, message: Message) -> None:
        """Appends a message. If it is not that role's turn, merges it or puts an empty message in front."""
        letter = letter_of(message)
        if letter in (SYSTEM, RESULT) or not self.groups or self._shows_next(letter):
            self._append(message)
        elif letter != CALL and letter == letter_of(self.groups[-1][-1]):
            self.groups[-1].append(message)
        else:
            empty = Message("assistant" if letter == USER else "user")
            if self._shows_next(letter_of(empty) + letter):
                self._append(empty)
            self._append(message)

    def _add_result_as_text(self, result: Message) -> None:
        """Adds a tool's result as a user's message. Consecutive results share one such message."""
        message = Message("user", f"<tool_response>\n{result.text}\n</tool_response>", param=result.param)
        if self._ends_with_result_as_text:
            self.groups[-1].append(message)
        else:
            self._add_in_turn(message)
        self._ends_with_result_as_text = True

    def _shows_system_next(self) -> bool:
        # A template may keep only one system message, so the sample has a leading one if the history has any.
        leading = SYSTEM if self._has_system else ""
        return self._template.shows(leading + self._last_exchange + self._since_exchange + SYSTEM + ASSISTANT)

    def _shows_result(self, result: Message) -> bool:
        template = self._template
        if result.call_id in self._last_call_ids and not self._ends_with_result_as_text:
            return any(template.shows(USER + call + RESULT) for call in (CALL, CALL_WITHOUT_ARGUMENTS))
        return self._shows_next(RESULT) and shows_result_without_call(template, not self._last_exchange)

    def _shows_next(self, letters: str) -> bool:
        """Returns whether the template shows messages of these kinds after the messages so far."""
        shape = self._last_exchange + self._since_exchange + letters
        if self._template.shows(shape):
            return True
        # The template may only have missed a question, which a later message can still supply.
        return not self._last_exchange and self._template.shows(shape + USER)

    def _append(self, message: Message) -> None:
        """Starts a new group with the message, and updates the sample."""
        self.groups.append([message])
        letter = letter_of(message)
        if letter == RESULT:
            self._since_exchange = CALL + RESULT if self._since_exchange.startswith(CALL) else RESULT
            return
        self._last_call_ids = {call.id for call in message.calls}
        if letter == USER:
            self._last_exchange, self._since_exchange = USER, ""
        elif letter == ASSISTANT:
            self._last_exchange, self._since_exchange = USER + ASSISTANT, ""
        elif letter == SYSTEM:
            self._since_exchange = SYSTEM
        else:
            self._since_exchange = CALL if self._template.shows_calls else ""


def letter_of(message: Message) -> str:
    """Returns the letter that stands for the message in a shape."""
    return CALL if message.calls else ROLE_LETTERS[message.role]


def shows_result_without_call(template: ChatTemplate, at_start: bool) -> bool:
    """Returns whether the template may be given a tool's result that answers no call.

    This rules out a template that knows no results, but accepts any role when it is the model's turn.
    """
    reply = CALL if template.shows_calls else ASSISTANT
    return template.shows(USER + reply + RESULT) and (not at_start or template.shows(USER + RESULT))


def _shows_calls_of(message: Message, template: ChatTemplate) -> bool:
    if template.shows_calls:
        return True
    shows_only_names = template.shows(USER + CALL_WITHOUT_ARGUMENTS) and not template.shows(USER + CALL)
    return shows_only_names and not any(call.arguments for call in message.calls)


def with_calls_in_text(message: Message, template: ChatTemplate) -> Message:
    """Returns the message with its calls appended to its text, as the model would write them."""
    if not message.calls:
        return message
    preamble = template.tool_format.format_preamble(message.text) if message.text else ""
    return replace(message, text=preamble + template.tool_format.format_calls(message.calls), calls=())


def merge_messages(messages: list[Message]) -> Message:
    """Joins messages that have one role and no calls."""
    if len(messages) == 1:
        return messages[0]
    text = PARAGRAPH_BREAK.join(filter(None, map(text_with_name, messages)))
    reasoning = PARAGRAPH_BREAK.join(each.reasoning for each in messages if each.reasoning)
    return Message(messages[0].role, text, reasoning or None, param=messages[0].param)


def text_with_name(message: Message) -> str:
    return f"{message.name}: {message.text}" if message.name else message.text
