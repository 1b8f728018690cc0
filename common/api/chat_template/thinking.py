"""Turns a request's reasoning options into the variables that the model's chat template reads.

`render.py` calls `thinking_options`. Templates differ: Qwen3 reads `enable_thinking`, DeepSeek V3.1 reads
`thinking`, and gpt-oss and Mistral read `reasoning_effort`, each with values of its own. A variable counts as
read if changing it changes the prompt. DeepSeek-R1 has no switch, so the prompt has to close its reasoning.
"""

import re
import weakref
from typing import Any, NamedTuple

from ..conversation.messages import Conversation
from .probe import FIRST_SENTINEL, ChatTemplate

_SWITCHES = ("enable_thinking", "thinking")
_EFFORT = "reasoning_effort"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")


class ThinkingOptions(NamedTuple):
    variables: dict[str, Any]  # for the template, with the request's own `chat_template_kwargs`
    closes_reasoning: bool  # whether thinking is off although the template has no switch


class _Controls(NamedTuple):
    switches: list[str]
    efforts: list[str]  # the efforts that the template accepts, in ascending order and without "none"
    takes_none: bool


_CONTROLS: weakref.WeakKeyDictionary[ChatTemplate, _Controls] = weakref.WeakKeyDictionary()


def thinking_options(conversation: Conversation, template: ChatTemplate) -> ThinkingOptions:
    explicit, effort = conversation.template_variables, conversation.reasoning_effort
    if conversation.thinking is None and effort is None:
        return ThinkingOptions(dict(explicit), False)
    controls = _CONTROLS.get(template) or _CONTROLS.setdefault(template, _find_controls(template))
    thinks = effort != "none" if conversation.thinking is None else conversation.thinking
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


def _nearest_effort(effort: str, accepted: list[str]) -> str:
    """Returns the nearest accepted effort, the higher of two equally near. An unknown name is left alone."""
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
    nonsense = str(FIRST_SENTINEL + 999)
    if nonsense in render(thinking | {_EFFORT: nonsense}):  # the template prints any value, as gpt-oss's does
        named += _USUAL_EFFORTS
    return _Controls(switches, [effort for effort in _EFFORTS if effort in named], "none" in named)
