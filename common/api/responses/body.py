"""The schema of a `/v1/responses` request, and its translation into a `Conversation`.

`items.py` has the schemas of the input items. `routes.py` parses the body, and `request.py` uses it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from ...protocol.engine import MAX_TOP_LOGPROBS
from ..conversation.messages import MAX_MESSAGES, Conversation, Message, Tool, ToolChoice
from ..errors import ApiError
from ..generation import GenerationBody, TemplateVariables, reasoning_field_advice
from ..http.body import Fields
from ..structured_output.grammar import Constraint, json_object_constraint, json_schema_constraint
from .items import Item, ItemReference, MessageItem, Name, qualified_name

MAX_METADATA_KEYS = 1024  # OpenAI allows 16
INCLUDE_LOGPROBS = "message.output_text.logprobs"
INCLUDE_ENCRYPTED_REASONING = "reasoning.encrypted_content"

# The values after the first two ask for details of hosted tools and images, which no response has.
_Include = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_Summary = Literal["auto", "concise", "detailed"]


class FunctionTool(Fields, kw_only=True, tag_field="type", tag="function"):
    """A function. Without `strict` it is not strict, as in chat, so that every valid schema is accepted."""

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    without_effect: ClassVar[frozenset[str]] = frozenset({"output_schema"})  # only hosted code reads it
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"allowed_callers": ["direct"]}

    def translate(self, param: str, namespace: str | None = None) -> Tool:
        name = qualified_name(namespace, self.name)
        return Tool(
            name, self.parameters, self.strict, self.description, f"{param}.name", f"{param}.parameters"
        )


class NamespaceTool(Fields, kw_only=True, tag_field="type", tag="namespace"):
    """A named group of functions. Codex sends one for each MCP server."""

    name: Name
    description: str = ""
    tools: list[FunctionTool]

    def translate(self, param: str) -> Iterator[Tool]:
        """Yields the functions. The first one's description begins with that of the group."""
        for index, function in enumerate(self.tools):
            tool = function.translate(f"{param}.tools[{index}]", self.name)
            if self.description and index == 0:
                tool = replace(tool, description=f"{self.description}\n\n{tool.description or ''}".rstrip())
            yield tool


class NamedChoice(Fields, kw_only=True, tag_field="type", tag="function"):
    name: Name


class AllowedTools(Fields, kw_only=True, tag_field="type", tag="allowed_tools"):
    tools: Annotated[list[NamedChoice], Meta(min_length=1)]
    mode: Literal["none", "auto", "required"] = "auto"


class TextFormat(Fields, tag_field="type", tag="text"):
    pass


class JsonObjectFormat(Fields, tag_field="type", tag="json_object"):
    pass


class JsonSchemaFormat(Fields, kw_only=True, tag_field="type", tag="json_schema"):
    name: str = "response"
    description: str | None = None
    schema: dict[str, Any]
    strict: bool = False


class TextOptions(Fields):
    format: TextFormat | JsonObjectFormat | JsonSchemaFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def constraint(self) -> Constraint | None:
        """Returns what the answer's text must match. It may block while a schema is converted."""
        if isinstance(self.format, JsonSchemaFormat):
            return json_schema_constraint(self.format.schema, "text.format.schema", strict=self.format.strict)
        return json_object_constraint("text.format") if isinstance(self.format, JsonObjectFormat) else None


class ReasoningOptions(Fields):
    effort: str | None = None  # `chat_template/thinking.py` checks it, because a template may have its own
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # the older name of `summary`

    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"context": "auto", "mode": "standard"}


class StreamOptions(Fields):
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"include_usage", "include_obfuscation", "reasoning_summary_delivery"}
    )


class PromptCacheOptions(Fields):
    without_effect: ClassVar[frozenset[str]] = frozenset({"mode", "ttl", "comparison_response_id"})
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"prewarm": False}


class ResponsesBody(GenerationBody, kw_only=True):
    """The fields of a Responses request. `GenerationBody` has the sampling fields."""

    input: str | Annotated[list[Item | ItemReference], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Sequence[FunctionTool | NamespaceTool] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    include: frozenset[_Include] = frozenset()
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: TemplateVariables | None = None
    stream_options: StreamOptions | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    # The response repeats the remaining fields, which have no other effect.
    metadata: Annotated[dict[str, str], Meta(max_length=MAX_METADATA_KEYS)] | None = None
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None  # it counts only the calls of hosted tools
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    without_effect: ClassVar[frozenset[str]] = GenerationBody.without_effect | {
        *("service_tier", "prompt_cache_retention", "storage_routing", "client_metadata", "request_id")
    }
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        **GenerationBody.unsupported_field_defaults,
        "background": False,
        "n": 1,
    }
    advice_for_fields: ClassVar[Mapping[str, str]] = reasoning_field_advice(
        '"reasoning": {"effort": "none"}', "reasoning.effort"
    )

    @property
    def needs_grammar_check(self) -> bool:
        has_format = isinstance(self.text.format, JsonObjectFormat | JsonSchemaFormat)
        return super().needs_grammar_check or has_format or bool(self.tools)

    @property
    def items(self) -> Sequence[Item | ItemReference]:
        """The request's own input items. A string is one message of the user."""
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input or ()

    @property
    def num_top_logprobs(self) -> int | None:
        """The number of alternatives for each token, or None if the request asks for no logprobs."""
        return self.top_logprobs if INCLUDE_LOGPROBS in self.include or self.top_logprobs else None

    def conversation(self, messages: list[Message]) -> Conversation:
        """Returns the conversation that has the request's `instructions`, and then `messages`."""
        if self.instructions:
            messages = [Message("system", self.instructions, param="instructions"), *messages]
        if not messages:
            raise ApiError(400, "`input` is required, with at least one item", "input")
        variables: dict[str, Any] = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        return Conversation(
            messages=messages,
            tools=list(self._translate_tools()),
            tool_choice=self._translate_tool_choice(),
            reasoning_effort=self.reasoning.effort or None,
            effort_param="reasoning.effort",
            template_variables=variables | (self.chat_template_kwargs or {}),
            images=self.images,
            param="input",
        )

    def namespaced_functions(self) -> dict[str, dict[str, str]]:
        """Maps the name that the model writes for a function in a namespace to the fields of its call."""
        return {
            qualified_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            if isinstance(group, NamespaceTool)
            for tool in group.tools
        }

    def _translate_tools(self) -> Iterator[Tool]:
        for index, tool in enumerate(self.tools):
            if isinstance(tool, NamespaceTool):
                yield from tool.translate(f"tools[{index}]")
            else:
                yield tool.translate(f"tools[{index}]")

    def _translate_tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedChoice):
            return ToolChoice("named", [choice.name], parallel)
        if isinstance(choice, AllowedTools):
            return ToolChoice(choice.mode, list({tool.name: None for tool in choice.tools}), parallel)
        return ToolChoice(choice, None, parallel)
