"""The top-level fields of a Messages request, and their translation into a `Conversation`.

`common/api/routes.py` parses `/v1/messages` as a `MessagesBody`, and `/v1/messages/count_tokens` as a
`CountTokensBody`. One method translates both, so the count equals the usage of the same request.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from ..conversation.messages import MAX_MESSAGES, Conversation, Message, Tool, ToolChoice, join_text
from ..errors import ApiError
from ..generation import GenerationBody, TemplateVariables, reasoning_field_advice
from ..http.body import Fields
from ..http.json_decoding import encode_exactly
from ..images.sources import ImageSource, find_images
from ..inputs.sampling_params import MAX_STOP_CHARS, MAX_STOP_STRINGS, Natural
from .input_blocks import EffortConfig, InputMessage, Tagged, TextBlock, system_messages

MAX_CONTEXT_EDITS = 16

_StopSequence = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]


class CustomTool(Tagged, tag="custom"):
    """A tool that the client defines and runs. Anthropic's own tools have other types, which are refused."""

    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False
    input_examples: list[dict[str, Any]] = field(default_factory=list)
    defer_loading: bool = False
    allowed_callers: list[str] = field(default_factory=lambda: ["direct"])

    implied_by: ClassVar[str | None] = "name"
    without_effect: ClassVar[frozenset[str]] = Tagged.without_effect | {"eager_input_streaming"}

    def translate(self, param: str) -> Tool:
        """Chat templates have no field for `input_examples`, so they follow the description."""
        if "direct" not in self.allowed_callers:
            param += ".allowed_callers"
            raise ApiError(400, f'`{param}` must include "direct", because this server runs no code', param)
        description = self.description
        if self.input_examples:
            examples = (f"Example input: {encode_exactly(each).decode()}" for each in self.input_examples)
            description = join_text(filter(None, [description, *examples]))
        schema_param = f"{param}.input_schema"
        return Tool(self.name, self.input_schema, self.strict, description, f"{param}.name", schema_param)


class ToolChoiceFields(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def translate(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool" and self.name is not None:
            return ToolChoice("named", [self.name], parallel)
        if self.type == "tool" or self.name is not None:
            problem = "required" if self.name is None else "not supported"
            message = f"`tool_choice.name` is {problem} with the type {self.type!r}"
            raise ApiError(400, message, "tool_choice.name")
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel)


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Natural | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    without_effect: ClassVar[frozenset[str]] = frozenset({"block_binding"})  # signatures are not verified


class OutputFormat(Tagged, tag="json_schema"):
    schema: dict[str, Any]


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class AllTurns(Tagged, tag="all"):
    """Keeps the reasoning of every turn."""


class ThinkingTurns(Tagged, tag="thinking_turns"):
    value: Annotated[int, Meta(ge=1)]


class ClearThinking(Tagged, tag="clear_thinking_20251015"):
    keep: Literal["all"] | AllTurns | ThinkingTurns = field(default_factory=lambda: ThinkingTurns(1))


class ContextManagement(Fields):
    edits: Annotated[list[ClearThinking], Meta(max_length=MAX_CONTEXT_EDITS)] = field(default_factory=list)

    def apply(self, messages: list[Message]) -> list[Message]:
        """Drops the reasoning of all but the last turns. A turn is everything between two user messages."""
        limits = [edit.keep.value for edit in self.edits if isinstance(edit.keep, ThinkingTurns)]
        if not limits:
            return messages
        edited, turns_left, is_turn_counted = [], min(limits), False
        for message in reversed(messages):
            if message.role == "user":
                is_turn_counted = False
            elif message.reasoning and not is_turn_counted:
                turns_left, is_turn_counted = turns_left - 1, True
            edited.append(replace(message, reasoning=None) if turns_left < 0 else message)
        return edited[::-1]


class ConversationBody(GenerationBody, kw_only=True):
    """The fields of both routes, apart from `max_tokens`. `GenerationBody` has the sampling fields."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    tools: list[CustomTool] = field(default_factory=list)
    tool_choice: ToolChoiceFields | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    context_management: ContextManagement = field(default_factory=ContextManagement)
    chat_template_kwargs: TemplateVariables = field(default_factory=dict)
    stop: Annotated[tuple[_StopSequence, ...], Meta(max_length=MAX_STOP_STRINGS)] = field(
        default=(), name="stop_sequences"
    )
    n: Literal[1] = 1

    without_effect: ClassVar[frozenset[str]] = GenerationBody.without_effect | {
        *("cache_control", "metadata", "service_tier", "speed", "inference_geo", "diagnostics", "betas")
    }
    advice_for_fields: ClassVar[Mapping[str, str]] = reasoning_field_advice(
        '"thinking": {"type": "disabled"}', "output_config.effort"
    )

    def image_sources(self) -> list[ImageSource]:
        return list(find_images(self.messages, "messages"))

    def conversation(self) -> Conversation:
        messages = self._messages()
        choice = self.tool_choice.translate() if self.tool_choice else ToolChoice()
        effort_param, effort = self._last_effort()
        thinking = self.thinking
        return Conversation(
            messages=messages,
            tools=self._tools(choice),
            tool_choice=choice,
            thinking=thinking.type in ("enabled", "adaptive") if thinking else None,
            reasoning_effort=effort,
            effort_param=effort_param,
            reasoning_budget=thinking.budget_tokens if thinking and thinking.type != "disabled" else None,
            continue_final_message=bool(messages[-1].text) and not messages[-1].calls,
            template_variables=self.chat_template_kwargs,
            images=self.images,
        )

    def _last_effort(self) -> tuple[str, str | None]:
        """Returns the field and the value of the effort that applies. A message's replaces the request's."""
        for index in reversed(range(len(self.messages))):
            if (config := self.messages[index].output_config) and config.effort:
                return f"messages[{index}].output_config.effort", config.effort
        return "output_config.effort", self.output_config.effort or None

    def _messages(self) -> list[Message]:
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        messages = system_messages(system, "system")
        last_user = max((i for i, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, each in enumerate(self.messages):
            translated = each.translate(f"messages[{index}]")
            if each.clear_at != "next_user_message" or index >= last_user:
                messages += translated
        if messages and messages[-1] == Message("assistant"):  # an empty prefill is no prefill
            messages.pop()
        if not messages:
            raise ApiError(400, "`messages` has no content", "messages")
        if len(messages) > MAX_MESSAGES:
            message = f"`messages` has {len(messages)} messages and tool results"
            raise ApiError(400, f"{message}, and the limit is {MAX_MESSAGES}", "messages")
        return self.context_management.apply(messages)

    def _tools(self, choice: ToolChoice) -> list[Tool]:
        """Returns the tools that the model is offered. A deferred tool is left out until it is loaded."""
        loaded = {*(choice.names or ()), *(name for each in self.messages for name in each.loaded_tools())}
        return [
            tool.translate(f"tools[{index}]")
            for index, tool in enumerate(self.tools)
            if not tool.defer_loading or tool.name in loaded
        ]


class CountTokensBody(ConversationBody, kw_only=True):
    """The fields of `/v1/messages/count_tokens`. It accepts any body that `/v1/messages` accepts."""

    without_effect: ClassVar[frozenset[str]] = ConversationBody.without_effect | {"max_tokens"}


class MessagesBody(ConversationBody, kw_only=True):
    """The fields of `/v1/messages`."""

    max_tokens: Natural

    @property
    def needs_grammar_check(self) -> bool:
        has_format = self.output_config.format or self.output_format
        return super().needs_grammar_check or bool(self.tools or has_format or self.thinking)
