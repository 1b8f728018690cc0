"""The schemas of a chat request's messages and tools, and their translation into a `Conversation`'s."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ..conversation.messages import Message, Tool, ToolCall, ToolChoice, join_text
from ..errors import ApiError
from ..http.body import Fields

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    without_effect: ClassVar[frozenset[str]] = frozenset({"cache_control"})


class CalledFunction(Fields):
    name: Name
    arguments: str | dict[str, Any] = "{}"

    without_effect: ClassVar[frozenset[str]] = frozenset({"parsed_arguments"})  # the `openai` client adds it
    holds_json: ClassVar[frozenset[str]] = frozenset({"arguments"})


class ChatToolCall(Fields):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] = "function"

    without_effect: ClassVar[frozenset[str]] = frozenset({"index"})


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    without_effect: ClassVar[frozenset[str]] = frozenset({"parsed"})
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"annotations": []}

    def translate(self, param: str) -> Message:
        content = self.content
        if content is None and self.role != "assistant":
            raise ApiError(400, f"`{param}.content` is required", f"{param}.content")
        return Message(
            "system" if self.role == "developer" else self.role,  # templates know only `system`
            content if isinstance(content, str) else join_text(part.text for part in content or ()),
            self.reasoning_content,
            [
                ToolCall(call.function.name, call.function.arguments, call.id)
                for call in self.tool_calls or ()
            ],
            self.tool_call_id,
            self.name,
            param,
        )


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Fields, kw_only=True):
    type: Literal["function"] = "function"
    function: Function

    def translate(self, param: str) -> Tool:
        function = self.function
        return Tool(
            function.name,
            function.parameters,
            bool(function.strict),
            function.description,
            f"{param}.function.name",
            f"{param}.function.parameters",
        )


class FunctionName(Fields):
    name: str


class NamedChoice(Fields, kw_only=True):
    type: Literal["function"] = "function"
    function: FunctionName


ChatToolChoice = Literal["none", "auto", "required"] | NamedChoice


def translate_tool_choice(choice: ChatToolChoice, parallel: bool) -> ToolChoice:
    if isinstance(choice, NamedChoice):
        return ToolChoice("named", [choice.function.name], parallel)
    return ToolChoice(choice, None, parallel)
