"""Rewrites a history into a sequence of roles that the chat template accepts.

`render.py` calls `fit_roles` after the results are paired with their calls. For each message, this module
asks the template whether it shows that kind of message after the ones before it, and changes the message only
if it does not. No decision depends on a later message, so a growing conversation keeps its prefix. The one
exception is a template that itself moves the system prompt to the last user message.

Strings such as "UCT" describe sample conversations, with one letter for each message: here a user's message,
a call and a tool's result. The docstring of `probe.py` lists the letters.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..conversation.messages import Message
from .probe import ChatTemplate

_PARAGRAPH = "\n\n"
_LETTERS = {"system": "S", "user": "U", "assistant": "A", "tool": "T"}
_SHAPES_WITH_EMPTY_TEXT = {"system": "sU", "user": "u", "assistant": "UaU", "tool": "UCt"}


def fit_roles(messages: Sequence[Message], template: ChatTemplate, continues: bool) -> list[Message]:
    """Returns messages that the template shows whole. With `continues`, the last one stays the last text."""
    messages = [_with_name_in_text(message, template) for message in messages]
    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(system) :]
    if len(system) > 1 and not template.shows("SSU"):
        system = [_merge(system)]

    if continues:
        rest = _with_last_calls_in_text(rest, template)
    history = _History(template, has_leading_system=bool(system))
    if _needs_opening_question(rest, template, bool(system)):
        history.add(Message("user"))
    for message in rest:
        history.add(message)
    fitted = _place_system(system, history.messages(), template)
    num_finished = len(fitted) - continues
    return [_with_accepted_text(message, template) for message in fitted[:num_finished]] + fitted[
        num_finished:
    ]


class _History:
    """Collects the messages after the leading system messages, and tracks their shape for the probes.

    The shape is shortened to what templates check: whose turn was last, and which tool messages followed.
    """

    def __init__(self, template: ChatTemplate, has_leading_system: bool) -> None:
        self._template = template
        self._has_system = has_leading_system
        self._groups: list[list[Message]] = []  # each group becomes one message
        self._turn = ""  # "", "U" or "UA"
        self._tail = ""  # "", "C", "CT", "T" or "S"
        self._open_call_ids: set[str | None] = set()
        self._ends_in_result_text = False

    def messages(self) -> list[Message]:
        return list(map(_merge, self._groups))

    def add(self, message: Message) -> None:
        template = self._template
        if message.role == "system" and not self._shows_late_system():
            message = Message("user", f"<system>\n{message.text}\n</system>", param=message.param)
        elif message.role == "tool" and not self._shows_result(message):
            self._add_result_as_text(message)
            return
        elif message.calls and not _shows_calls_of(message, template):
            message = _with_calls_in_text(message, template)

        letter = _letter(message)
        if letter in "ST" or not self._groups or self._shows_next(letter):
            self._append(message)
        elif _letter(self._groups[-1][-1]) == letter != "C":
            self._groups[-1].append(message)
        else:
            filler = Message("assistant" if letter == "U" else "user")
            if self._shows_next(_letter(filler) + letter):
                self._append(filler)
            self._append(message)
        self._ends_in_result_text = False

    def _add_result_as_text(self, result: Message) -> None:
        """Adds a result as a user's message, which the results right after it share."""
        message = Message("user", f"<tool_response>\n{result.text}\n</tool_response>", param=result.param)
        if self._ends_in_result_text:
            self._groups[-1].append(message)
        else:
            self.add(message)
        self._ends_in_result_text = True

    def _shows_late_system(self) -> bool:
        # A template may keep only one system message, so the sample has a leading one if the history has any.
        shown = self._template.shows("S" * self._has_system + self._turn + self._tail + "SA")
        self._has_system |= shown
        return shown

    def _shows_result(self, result: Message) -> bool:
        if result.call_id in self._open_call_ids and not self._ends_in_result_text:
            return self._template.shows("UCT") or self._template.shows("UET")
        return self._shows_next("T") and _shows_stray_results(self._template, at_start=not self._turn)

    def _shows_next(self, letters: str) -> bool:
        shape = self._turn + self._tail + letters
        if self._turn:
            return self._template.shows(shape)
        return self._template.shows(shape) or self._template.shows(shape + "U")  # a question may be required

    def _append(self, message: Message) -> None:
        self._groups.append([message])
        letter = _letter(message)
        if letter == "T":
            self._tail = "CT" if self._tail in ("C", "CT") else "T"
            return
        self._open_call_ids = {call.id for call in message.calls}
        if letter in "UA":
            self._turn, self._tail = "U" if letter == "U" else "UA", ""
        else:
            self._tail = letter if letter == "S" or self._template.shows_calls else ""


def _letter(message: Message) -> str:
    return "C" if message.calls else _LETTERS[message.role]


def _shows_stray_results(template: ChatTemplate, at_start: bool) -> bool:
    """Rules out a template that knows no results, but accepts any role when it is the model's turn."""
    return template.shows("UCT" if template.shows_calls else "UAT") and (not at_start or template.shows("UT"))


def _shows_calls_of(message: Message, template: ChatTemplate) -> bool:
    if template.shows_calls:
        return True
    shows_only_names = template.shows("UE") and not template.shows("UC")
    return shows_only_names and not any(call.arguments for call in message.calls)


def _needs_opening_question(messages: Sequence[Message], template: ChatTemplate, has_system: bool) -> bool:
    """Returns whether an empty user message must precede the messages after the leading system messages."""
    if not messages:
        return not template.shows("S")
    first = _letter(messages[0]) if template.shows_calls else _LETTERS[messages[0].role]
    # Qwen3.5's template needs a question somewhere, and does not count one that holds a tool's result.
    questions = (each.text.lstrip() for each in messages if each.role == "user")
    has_question = not all(text.startswith("<tool_response>") for text in questions)
    if first == "U":
        return not has_question and template.shows("AU") and not template.shows("A")
    if first == "T" and not _shows_stray_results(template, at_start=True):
        return False  # the result becomes a user's message
    openings = [first + "U"] if has_question else [first + "U", first]
    # Llama's template puts the tools into the first message, and writes that as a user's without its calls.
    if template.shows_calls and first == "A":
        openings.append("CU")
    system = "S" if has_system and template.shows("SU") else ""
    return not all(template.shows(system + opening) for opening in openings)


def _place_system(system: list[Message], rest: list[Message], template: ChatTemplate) -> list[Message]:
    """Puts the leading system messages first or, if the template would drop them, into a user's message."""
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if not system or not users:
        return system + rest
    if not template.shows("SU"):
        index = users[0]
    elif rest[-1].role != "user" and template.shows("UA") and not template.shows("SUA"):
        index = users[-1]  # Mistral's templates write it there, but only if that message ends the history
    else:
        return system + rest
    text = _PARAGRAPH.join(message.text for message in [*system, rest[index]])
    return [*rest[:index], replace(rest[index], text=text), *rest[index + 1 :]]


def _merge(messages: list[Message]) -> Message:
    """Joins messages of one role that have no calls."""
    if len(messages) == 1:
        return messages[0]
    texts = (_named_text(each) for each in messages)
    reasoning = _PARAGRAPH.join(each.reasoning for each in messages if each.reasoning)
    return Message(
        messages[0].role, _PARAGRAPH.join(filter(None, texts)), reasoning or None, param=messages[0].param
    )


def _named_text(message: Message) -> str:
    return f"{message.name}: {message.text}" if message.name else message.text


def _with_name_in_text(message: Message, template: ChatTemplate) -> Message:
    if not message.name or template.shows_name(message.role):
        return message
    return replace(message, text=_named_text(message), name=None)


def _with_calls_in_text(message: Message, template: ChatTemplate) -> Message:
    if not message.calls:
        return message
    preamble = template.tool_format.format_preamble(message.text) if message.text else ""
    return replace(message, text=preamble + template.tool_format.format_calls(message.calls), calls=())


def _with_last_calls_in_text(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Moves the last reply's calls into its text, because a continued prompt ends with that text."""
    start = len(messages) - 1
    while start and messages[start - 1].role == "assistant" and not template.shows("UCA>"):
        start -= 1  # the template joins the messages of one role
    return messages[:start] + [_with_calls_in_text(message, template) for message in messages[start:]]


def _with_accepted_text(message: Message, template: ChatTemplate) -> Message:
    """Puts a space into an empty message if the template refuses empty messages, as Mistral's do."""
    if message.text or message.calls or (message.reasoning and template.reasoning_key):
        return message
    shape = _SHAPES_WITH_EMPTY_TEXT[message.role]
    return (
        replace(message, text=" ") if template.shows(shape.upper()) and not template.shows(shape) else message
    )
