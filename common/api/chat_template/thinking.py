"""Turns a request's reasoning options into the variables that the model's chat template reads.

`render.py` calls `thinking_options`. Templates differ: Qwen3 reads `enable_thinking`, DeepSeek V3.1 reads
`thinking`, and gpt-oss and Mistral read `reasoning_effort`, each with values of its own. A variable counts as
read if changing it changes the prompt. DeepSeek-R1 has no switch, so the prompt has to close its reasoning.
"""

import re
import weakref
from typing import Any, NamedTuple

from ..conversation.messages import Conversation
from ..errors import ApiError
from .probe import FIRST_SENTINEL, ChatTemplate

_SWITCHES = ("enable_thinking", "thinking")
_EFFORT = "reasoning_effort"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_NONSENSE = str(FIRST_SENTINEL + 999)  # an effort that no template knows


class ThinkingOptions(NamedTuple):
    variables: dict[str, Any]  # for the template, with the request's own `chat_template_kwargs`
    closes_reasoning: bool  # whether thinking is off although the template has no switch


class _Controls(NamedTuple):
    switches: list[str]
    efforts: list[str]  # the efforts that the template accepts, in ascending order and without "none"
    takes_none: bool


_CONTROLS: weakref.WeakKeyDictionary[ChatTemplate, _Controls] = weakref.WeakKeyDictionary()


def thinking_options(conversation: Conversation, template: ChatTemplate) -> ThinkingOptions:
    """Returns the template's variables. Raises a 400 for an unknown reasoning effort."""
    explicit, effort = conversation.template_variables, conversation.reasoning_effort
    thinking = False if conversation.reasoning_budget == 0 else conversation.thinking
    if thinking is None and effort is None:
        return ThinkingOptions(dict(explicit), False)
    controls = _CONTROLS.get(template) or _CONTROLS.setdefault(template, _find_controls(template))
    if effort not in (None, "none", *_EFFORTS) and not _knows_effort(template, controls, str(effort)):
        param, efforts = conversation.effort_param, ", ".join(("none", *_EFFORTS))
        problem = f"is {str(effort)[:100]!r}, which is not supported"
        raise ApiError(400, f"`{param}` {problem}; supported here: {efforts}", param)
    thinks = effort != "none" if thinking is None else thinking
    has_switch = bool(controls.switches) or controls.takes_none

    variables: dict[str, Any] = {}
    if explicit.keys().isdisjoint(controls.switches):
        variables = dict.fromkeys(["enable_thinking", *controls.switches], thinks)
    if not thinks:
        effort = "none" if controls.takes_none else None if has_switch else "minimal"
    elif effort in (None, "none"):
        effort = "high" if controls.takes_none and not controls.switches else None
    if effort is not None:
        variables[_EFFORT] = _nearest_effort(effort, controls.efforts)
    is_overridden = not explicit.keys().isdisjoint((*_SWITCHES, _EFFORT))
    return ThinkingOptions(variables | dict(explicit), not (thinks or has_switch or is_overridden))


def _knows_effort(template: ChatTemplate, controls: _Controls, effort: str) -> bool:
    """Returns whether the template has an effort of its own by this name, and does not merely print it."""
    quoted = f'"{effort}"', f"'{effort}'"
    lines = [line for line in template.source.splitlines() if any(each in line for each in quoted)]
    if not lines:
        return False
    switched_on: dict[str, Any] = dict.fromkeys(controls.switches, True)
    prompt = template.render_question(switched_on | {_EFFORT: effort})
    fallback = template.render_question(switched_on | {_EFFORT: _NONSENSE}).replace(_NONSENSE, effort)
    # The template's default effort gives the same prompt as nonsense, so only its source shows that one.
    return bool(prompt) and (prompt != fallback or any(_EFFORT in line for line in lines))


def _nearest_effort(effort: str, accepted: list[str]) -> str:
    """Returns the nearest accepted effort, the higher of two equally near. A template's own is unchanged."""
    if effort not in _EFFORTS or not accepted:
        return effort
    return min(reversed(accepted), key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))


def _find_controls(template: ChatTemplate) -> _Controls:
    render = template.render_question
    switches = [name for name in _SWITCHES if render({name: True}) != render({name: False})]
    thinking: dict[str, Any] = dict.fromkeys(switches, True)
    named = [
        effort
        for effort in ("none", *_EFFORTS)
        if _EFFORT in template.source
        and re.search(f"[\"']{effort}[\"']", template.source)
        and render(thinking | {_EFFORT: effort})
    ]
    if _NONSENSE in render(thinking | {_EFFORT: _NONSENSE}):  # gpt-oss's template prints any value
        named += _USUAL_EFFORTS
    return _Controls(switches, [effort for effort in _EFFORTS if effort in named], "none" in named)
