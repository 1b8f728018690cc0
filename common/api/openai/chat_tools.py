"""The schemas of a chat request's `tools` and `tool_choice`, and their translation for a `Conversation`."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ..conversation.messages import Tool, ToolChoice
from ..errors import ApiError
from ..http.body import Fields
from ..tool_formats.constraint import MAX_TOOLS
from .chat_messages import BOOKKEEPING


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING


class FunctionTool(Fields, tag_field="type", tag="function"):
    function: Function
    strict: bool = False  # some clients put it here instead of in `function`

    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {"id"}
    implied_by: ClassVar[str | None] = "function"

    def translate(self, param: str) -> Tool:
        function = self.function
        return Tool(
            function.name,
            function.parameters,
            function.strict or self.strict,
            function.description,
            f"{param}.function.name",
            f"{param}.function.parameters",
        )


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    # Only their names count, although a client may repeat whole definitions.
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]


class AllowedToolsChoice(Fields, tag_field="type", tag="allowed_tools"):
    """Limits the calls to some of the tools. The prompt still shows them all, so it stays in the cache."""

    allowed_tools: AllowedTools


ChatToolChoice = Literal["none", "auto", "required"] | FunctionTool | AllowedToolsChoice


def translate_tool_choice(choice: ChatToolChoice, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if isinstance(choice, FunctionTool):
        return ToolChoice("named", [choice.function.name], parallel)
    mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    if not names and mode == "required":
        param = "tool_choice.allowed_tools.tools"
        raise ApiError(400, f'`{param}` is empty, but the mode "required" needs a tool', param)
    return ToolChoice(mode if names else "none", names, parallel)
