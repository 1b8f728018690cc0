"""Pairs tool results with their calls, so that the model can tell which result answers which call.

`render.py` calls `pair_results` first. The APIs pair a result with its call by id, but most templates show
no ids, so the model pairs them by position. This module gives every call an id that the template accepts,
sorts the results into the order of the calls, and labels a result whose position would mislead.
"""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from ..conversation.messages import Message, ToolCall
from ..errors import ApiError
from ..http.json_decoding import MAX_NESTING, is_too_deep
from .probe import ASSISTANT, CALL, PARALLEL_CALLS, RESULT, USER, ChatTemplate, Json

NO_RESULT = "(This call has no result.)"


def pair_results(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """Returns the messages with parsed arguments, the template's call ids and the results in order."""
    pairing = _Pairing(template)
    replies: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            replies = run
            continue
        pairing.add_round(replies, run if role == "tool" else [])
        if role != "tool":
            pairing.messages += run
        replies = []
    pairing.add_round(replies, [])
    return pairing.messages


class _Pairing:
    """Collects the adapted messages. A round is a run of assistant messages and the results after it."""

    def __init__(self, template: ChatTemplate) -> None:
        self.messages: list[Message] = []
        self._template = template
        self._num_calls = 0
        # The position of each of the round's results in the request, by Python's `id` of its message.
        self._given_order: dict[int, int] = {}
        self._unanswered: dict[str | None, ToolCall] = {}  # calls of earlier rounds, by the request's id

    def add_round(self, replies: list[Message], results: list[Message]) -> None:
        given_calls = [call for reply in replies for call in reply.calls]
        matches, strays = _match(given_calls, results)
        self._given_order = {id(result): place for place, result in enumerate(results)}
        if not given_calls:
            self.messages += replies
        else:
            self._add_calls(replies, matches)
        self.messages += [self._stray_result(result, bool(given_calls)) for result in strays]

    def _add_calls(self, replies: list[Message], matches: list[Message | None]) -> None:
        """Adds the replies and the results of their calls. `matches` has one entry for each call."""
        template, remaining = self._template, iter(matches)
        splits_calls = template.shows_calls and not template.shows(USER + PARALLEL_CALLS + RESULT + RESULT)
        # Some templates name a result after the message before it, or look for results only there.
        results_follow_calls = splits_calls or (
            template.shows_calls and not template.shows(USER + CALL + ASSISTANT + RESULT)
        )
        waiting: list[tuple[ToolCall, Message | None]] = []
        for reply in replies:
            for part in _one_call_each(reply) if splits_calls else [reply]:
                calls = [self._prompt_call(call, reply.param) for call in part.calls]
                for given, call in zip(part.calls, calls, strict=True):
                    result = next(remaining)
                    waiting.append((call, result))
                    if result is None:
                        self._unanswered[given.id] = call
                self.messages.append(replace(part, calls=calls))
                if results_follow_calls:
                    self._add_results(waiting)
        self._add_results(waiting)

    def _add_results(self, waiting: list[tuple[ToolCall, Message | None]]) -> None:
        """Adds the results of the calls, and empties the list. A note holds the place of a missing result."""
        while waiting and waiting[-1][1] is None:
            waiting.pop()
        if self._template.shows_call_ids:  # the ids pair them, so the results stay as they came
            given = [pair for pair in waiting if pair[1]]
            waiting[:] = sorted(given, key=lambda pair: self._given_order[id(pair[1])])
        self.messages += [
            self._answering(call, result or Message("tool", NO_RESULT)) for call, result in waiting
        ]
        waiting.clear()

    def _answering(self, call: ToolCall, result: Message) -> Message:
        """Gives a result its call's id. A `name` that repeats the function's is not added to the text."""
        is_redundant = result.name == call.name and not self._template.shows_name("tool")
        return replace(result, call_id=call.id, name=None if is_redundant else result.name)

    def _prompt_call(self, call: ToolCall, param: str) -> ToolCall:
        call_id = self._template.call_id(call.id, call.name, self._num_calls)
        self._num_calls += 1
        return ToolCall(call.name, _parse_arguments(call.arguments, param), call_id)

    def _stray_result(self, result: Message, follows_calls: bool) -> Message:
        """Adapts a result whose call is not in its round, because the result is late or has no call."""
        template, call = self._template, self._unanswered.pop(result.call_id, None)
        is_ambiguous = follows_calls or bool(self._unanswered)
        if is_ambiguous and not (template.shows_call_ids and template.shows(USER + RESULT)):
            origin = f"the earlier call of {call.name}" if call else "a call that is not shown"
            result = replace(result, text=f"(This is the result of {origin}.)\n{result.text}")
        if call:
            return self._answering(call, result)
        call_id = template.call_id(result.call_id, result.name or "unknown", self._num_calls)
        self._num_calls += 1
        return replace(result, call_id=call_id)


def _match(calls: list[ToolCall], results: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """Returns each call's result or None, and the other results. Without ids, the order pairs them."""
    matches: list[Message | None] = [None] * len(calls)
    indices_by_id: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        indices_by_id[call.id or None].append(index)
    unmatched, strays = [], []
    for result in results:
        if indices := indices_by_id[result.call_id or None] or indices_by_id[None]:
            matches[indices.popleft()] = result
        else:
            unmatched.append(result)
    free = deque(index for index, match in enumerate(matches) if match is None)
    for result in unmatched:
        if free and not result.call_id:
            matches[free.popleft()] = result
        else:
            strays.append(result)
    return matches, strays


def _one_call_each(reply: Message) -> list[Message]:
    """Splits a reply for a template that takes one call in a message. The first part keeps the text."""
    rest = [Message("assistant", calls=[call], param=reply.param) for call in reply.calls[1:]]
    return [replace(reply, calls=reply.calls[:1]), *rest]


def _parse_arguments(given: str | Json, message_param: str) -> str | Json:
    """Parses a call's arguments, so that every API spaces them alike. Text that is no object stays text."""
    value: object = given
    if isinstance(given, str):
        try:
            value = json.loads(given.strip() or "{}")
            # This fails if an escape was a lone surrogate, or if a number was too large for float64.
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return given
    if not isinstance(value, dict):
        return given
    if is_too_deep(value):
        # Only the chat API nests calls that have text arguments inside a message.
        param = f"{message_param}.tool_calls" if message_param.startswith("messages") else message_param
        raise ApiError(
            400, f"`{param}` has arguments nested deeper than the limit of {MAX_NESTING} levels", param
        )
    return value
