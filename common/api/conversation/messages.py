"""Defines `Conversation`, the form of a request that the chat, Responses and Messages APIs have in common.

Each API translates its own fields into a `Conversation`, and `turn.py` turns that into a prompt. So one
conversation gives the same prompt tokens on every API. A `param` attribute is the path of the object in the
client's request, which error messages name.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..images.sources import MARKER_EDGE, RequestImages

MAX_MESSAGES = 16_384


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made earlier in the conversation."""

    name: str
    arguments: str | dict[str, Any]  # an object, or the text that the model wrote, which may be invalid JSON
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """One message. An assistant's message is one whole reply: its reasoning, its text and its tool calls."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""  # has a marker for each image; see `images/sources.py`
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # on a tool's result, the call that it answers
    name: str | None = None
    param: str = field(default="messages", compare=False)


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the request offers. With `strict`, an unenforceable keyword in its schema is a 400."""

    name: str
    parameters: dict[str, Any] | None = None
    strict: bool = False
    description: str | None = None
    name_param: str = field(default="tools", compare=False)
    parameters_param: str = field(default="tools", compare=False)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Which tools the model may call. "named" asks for exactly one call of the only tool in `names`."""

    mode: Literal["none", "auto", "required", "named"] = "auto"
    # Restricts the calls to these tools; None allows all. Except under "named", the prompt still shows all.
    names: Sequence[str] | None = None
    parallel: bool = True  # whether one reply may hold several calls


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """The messages so far, and the options that decide how the model is asked for the next one."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: bool | None = None  # turns reasoning on or off; None leaves the chat template's default
    reasoning_effort: str | None = None  # "none" turns reasoning off
    effort_param: str = field(default="reasoning_effort", compare=False)
    reasoning_budget: int | None = None  # the most tokens of reasoning; 0 turns reasoning off
    continue_final_message: bool = False  # has an effect only if the final message is the assistant's
    add_generation_prompt: bool = True  # False ends the prompt without opening the assistant's turn
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    documents: Sequence[Mapping[str, str]] = ()  # for the template's variable of that name
    images: RequestImages = field(default_factory=RequestImages, compare=False)
    param: str = "messages"

    @property
    def continues(self) -> bool:
        """Whether the model continues the final message instead of starting a new one."""
        return self.continue_final_message and self.messages[-1].role == "assistant"

    def budget_within(self, max_tokens: int | None, context_length: int) -> int | None:
        """Returns the reasoning budget if the reasoning can reach it and leave room for an answer.

        A budget needs a grammar, which costs a mask for each token. Claude Code's budget is `max_tokens` - 1,
        so its requests do not pay that.
        """
        if self.reasoning_budget is None:
            return None
        budget = max(self.reasoning_budget, 1)  # llguidance cannot limit a text to no tokens
        return budget if budget + 1 < min(max_tokens or context_length, context_length) else None


def join_text(parts: Iterable[str]) -> str:
    """Joins the parts of one message, in the same way for every API. No line break is put beside an image."""
    pieces: list[str] = []
    for part in parts:
        if pieces and not (pieces[-1].endswith(MARKER_EDGE) or part.startswith(MARKER_EDGE)):
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)
