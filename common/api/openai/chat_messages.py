"""The schemas of a chat request's messages, and their translation into a `Conversation`'s.

Agents send replies back as their client library stored them, and a history may come from another provider.
So these schemas accept the bookkeeping that common clients add, and each of their names for reasoning.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from ..conversation.messages import Message, ToolCall, join_text
from ..errors import ApiError
from ..http.body import Fields
from ..images.sources import Detail, ImagePart, ImageSource

# Clients and gateways put these fields on messages, parts, calls and tools. None of them is input to a model.
BOOKKEEPING = frozenset(
    {
        *("cache_control", "cache_point", "cachePoint", "copilot_cache_control", "prompt_cache_breakpoint"),
        *("provider_specific_fields", "provider_data", "provider_options", "providerOptions"),
        *("provider_metadata", "providerMetadata", "additional_kwargs", "response_metadata"),
        *("metadata", "extra_content", "extras", "index", "status", "annotations", "citations", "logprobs"),
        *("signature", "thought_signature", "encrypted_content", "reasoning_opaque"),
    }
)


class _Part(Fields, tag_field="type"):
    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {"id"}


class TextPart(_Part, tag="text"):
    text: str

    implied_by: ClassVar[str | None] = "text"


class InputTextPart(TextPart, tag="input_text"):
    """Text under its name in the Responses API, which vLLM also accepts in a chat."""


class OutputTextPart(TextPart, tag="output_text"):
    """An assistant's text under its name in the Responses API."""


class ImageUrl(Fields):
    url: str
    detail: Detail = "auto"

    without_effect: ClassVar[frozenset[str]] = frozenset({"format", "mime_type"})  # the file itself says that


class ImageUrlPart(_Part, ImagePart, tag="image_url"):
    image_url: str | ImageUrl
    detail: Detail = "auto"

    implied_by: ClassVar[str | None] = "image_url"
    # vLLM takes a `uuid` in place of the image's hash, which this server always computes.
    without_effect: ClassVar[frozenset[str]] = _Part.without_effect | {"uuid"}
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"modalities": "image"}

    def image_source(self, param: str) -> ImageSource:
        given = ImageUrl(self.image_url) if isinstance(self.image_url, str) else self.image_url
        return ImageSource(
            self.text, param, given.url, self.detail if given.detail == "auto" else given.detail
        )


class InputImagePart(ImageUrlPart, tag="input_image"):
    """An image under its name in the Responses API."""


class RefusalPart(_Part, tag="refusal"):
    refusal: str


class ThinkingPart(_Part, tag="thinking"):
    """Reasoning in Anthropic's form, which is a string, or in Mistral's, which is a list of text parts."""

    thinking: str | list[TextPart] = ""

    without_effect: ClassVar[frozenset[str]] = _Part.without_effect | {"closed"}

    @property
    def reasoning(self) -> str:
        given = self.thinking
        return given if isinstance(given, str) else join_text(part.text for part in given)


class ReasoningPart(_Part, tag="reasoning"):
    """Reasoning as LangChain (`reasoning`) or the Vercel AI SDK (`text`) stores it."""

    reasoning: str = ""
    text: str = ""


class RedactedThinkingPart(_Part, tag="redacted_thinking"):
    """Reasoning that another provider has encrypted, which no other model can read."""

    without_effect: ClassVar[frozenset[str]] = _Part.without_effect | {"data"}


_ContentPart = (
    TextPart
    | InputTextPart
    | OutputTextPart
    | ImageUrlPart
    | InputImagePart
    | RefusalPart
    | ThinkingPart
    | ReasoningPart
    | RedactedThinkingPart
)


class ReasoningDetail(Fields):
    """An entry of OpenRouter's `reasoning_details`. An encrypted one has neither field."""

    text: str = ""
    summary: str = ""

    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {"type", "id", "format", "data"}


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"

    # The `openai` client adds `parsed_arguments`.
    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {"parsed_arguments"}
    holds_json: ClassVar[frozenset[str]] = frozenset({"arguments"})


class FunctionCall(Fields, tag_field="type", tag="function"):
    function: CalledFunction
    id: str | None = None

    # A client that merges the deltas of a stream, or converts from the Responses API, repeats these two.
    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {"name", "call_id"}
    implied_by: ClassVar[str | None] = "function"

    def translate(self) -> ToolCall:
        return ToolCall(self.function.name, self.function.arguments, self.id)


class CustomInput(Fields):
    name: str
    input: str


class CustomCall(Fields, tag_field="type", tag="custom"):
    """A call with free text as its input. Templates know only functions, so the text is the one argument."""

    custom: CustomInput
    id: str | None = None

    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING

    def translate(self) -> ToolCall:
        return ToolCall(self.custom.name, {"input": self.custom.input}, self.id)


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | _ContentPart] | None = None
    refusal: str = ""
    name: str | None = None
    tool_calls: list[FunctionCall | CustomCall] | None = None
    function_call: CalledFunction | None = None  # OpenAI's older form of one call, which has no id
    tool_call_id: str | None = None
    prefix: bool = False  # DeepSeek's and Mistral's way to ask for `continue_final_message`

    # These all hold the reasoning, and a client often fills several of them with the same text.
    reasoning_content: str | None = None
    reasoning: str = ""
    reasoning_text: str = ""
    thinking: str = ""
    thinking_blocks: list[ThinkingPart | RedactedThinkingPart] | None = None
    reasoning_details: list[ReasoningDetail] | None = None

    without_effect: ClassVar[frozenset[str]] = BOOKKEEPING | {
        *("id", "type", "phase", "parsed", "model", "finish_reason", "usage", "usage_metadata"),
        *("timestamp", "created_at", "createdAt", "reasoning_items", "artifact", "is_error", "tool_name"),
    }
    absent_if_empty: ClassVar[frozenset[str]] = frozenset(
        {"refusal", "function_call", "prefix", "reasoning", "reasoning_text", "thinking"}
        | {"thinking_blocks", "reasoning_details"}
    )

    def joined_text(self) -> str:
        """Returns the message's text. A refusal is text that the assistant wrote, so it is included."""
        parts = [self.content] if self.content and isinstance(self.content, str) else self.content or []
        texts = [
            part if isinstance(part, str) else part.refusal if isinstance(part, RefusalPart) else part.text
            for part in parts
            if isinstance(part, str | TextPart | ImageUrlPart | RefusalPart)
        ]
        return join_text([*texts, self.refusal] if self.refusal and self.refusal not in texts else texts)

    def joined_reasoning(self) -> str | None:
        """Returns the reasoning from the first of its fields that has any."""
        details = self.reasoning_details or ()
        return (
            self.reasoning_content
            or self.reasoning
            or self.reasoning_text
            or self.thinking
            or _reasoning_in(self.thinking_blocks or ())
            or "".join(each.text for each in details)  # a stream leaves one entry for each delta
            or "".join(each.summary for each in details)
            or _reasoning_in(self.content if isinstance(self.content, list) else ())
            or self.reasoning_content
        )


def _reasoning_in(parts: Sequence[str | _ContentPart]) -> str:
    return join_text(
        part.reasoning if isinstance(part, ThinkingPart) else part.reasoning or part.text
        for part in parts
        if isinstance(part, ThinkingPart | ReasoningPart)
    )


def translate_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """Translates a history. A `function_call` gets an id, which the next `function` message answers."""
    translated, function_call_id = [], None
    for index, each in enumerate(messages):
        param = f"messages[{index}]"
        if each.content is None and each.role in ("system", "developer", "user"):
            raise ApiError(400, f"`{param}.content` is required", f"{param}.content")
        if each.role != "assistant" and (each.tool_calls or each.function_call):
            param += ".tool_calls" if each.tool_calls else ".function_call"
            raise ApiError(400, f"`{param}` is supported only in a message with the role 'assistant'", param)
        calls = [call.translate() for call in each.tool_calls or ()]
        # Some clients repeat the first of `tool_calls` in `function_call`.
        if (call := each.function_call) and all(call.name != other.name for other in calls):
            function_call_id = f"call_{index}"
            calls.append(ToolCall(call.name, call.arguments, function_call_id))
        call_id = each.tool_call_id or function_call_id if each.role == "function" else each.tool_call_id
        role = "system" if each.role == "developer" else "tool" if each.role == "function" else each.role
        translated.append(
            Message(role, each.joined_text(), each.joined_reasoning(), calls, call_id, each.name, param)
        )
    return translated
