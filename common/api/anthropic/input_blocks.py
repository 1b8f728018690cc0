"""The schemas of a Messages request's messages and content blocks, and their translation into `Message`s.

`body.py` calls `InputMessage.translate`. A block type that has no class here, such as audio, is refused by
name when the body is parsed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from ..conversation.messages import Message, ToolCall, join_text
from ..errors import ApiError
from ..http.body import Fields
from ..images.sources import ImagePart, ImageSource
from .signature import reasoning_in

# Claude Code begins its system prompt with this line. The line changes with each request, so it would make
# the whole prompt miss the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_IMAGE_REFUSAL = "Could not process image: "


class Tagged(Fields, tag_field="type", kw_only=True):
    """An object whose `type` selects its schema. The prefix cache is automatic, so it needs no markers."""

    without_effect: ClassVar[frozenset[str]] = frozenset({"cache_control"})
    # On these words, Claude Code removes the block from its history and goes on. After any other error, the
    # block would stay there, and every later request of the session would fail too.
    refusal_prefixes: ClassVar[Mapping[str, str]] = {
        "image": _IMAGE_REFUSAL,
        "base64": "Could not process PDF: ",
    }


class TextBlock(Tagged, tag="text"):
    text: str

    # The `anthropic` client adds `parsed_output` to a reply that it has parsed.
    without_effect: ClassVar[frozenset[str]] = Tagged.without_effect | {"citations", "parsed_output"}


class Base64ImageSource(Tagged, tag="base64"):
    data: str

    without_effect: ClassVar[frozenset[str]] = frozenset({"media_type"})  # the file itself says that
    refusal_prefixes: ClassVar[Mapping[str, str]] = {"file": _IMAGE_REFUSAL}


class UrlImageSource(Tagged, tag="url"):
    url: str


class ImageBlock(Tagged, ImagePart, tag="image"):
    source: Base64ImageSource | UrlImageSource

    def image_source(self, param: str) -> ImageSource:
        if isinstance(source := self.source, UrlImageSource):
            return ImageSource(self.text, param, source.url, error_prefix=_IMAGE_REFUSAL)
        return ImageSource(self.text, param, source.data, is_base64=True, error_prefix=_IMAGE_REFUSAL)


class Citations(Fields):
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"enabled": False}


class TextSource(Tagged, tag="text"):
    data: str
    media_type: Literal["text/plain"] = "text/plain"


class ContentSource(Tagged, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(Tagged, tag="document"):
    source: TextSource | ContentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    @property
    def text(self) -> str:
        source = self.source
        content = source.data if isinstance(source, TextSource) else _text_of(source.content)
        return _labelled(content, Title=self.title, Context=self.context)


class SearchResultBlock(Tagged, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Citations | None = None

    @property
    def text(self) -> str:
        return _labelled(_text_of(self.content), Title=self.title, Source=self.source)


class ToolReferenceBlock(Tagged, tag="tool_reference"):
    """A result of the client's own tool search. It loads a tool that has `defer_loading`."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class ToolResultBlock(Tagged, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def translate(self, param: str) -> Message:
        """Chat templates have no field for a failure, so the text says it."""
        text = self.content if isinstance(self.content, str) else join_text(b.text for b in self.content)
        prefix = "Error: " if self.is_error or self.status == "failed" else ""
        return Message("tool", prefix + text, call_id=self.tool_use_id, param=param)


class DirectCaller(Tagged, tag="direct"):
    """Says that the model made a call itself, and not from code that a server tool ran."""


class ToolUseBlock(Tagged, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: DirectCaller | None = None


class ThinkingBlock(Tagged, tag="thinking"):
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(Tagged, tag="redacted_thinking"):
    """Reasoning that Anthropic has encrypted. No model here can read it, so it adds nothing to the prompt."""

    data: str


Block = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolResultBlock
    | ToolUseBlock
    | ThinkingBlock
    | RedactedThinkingBlock
)
_BlockWithText = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
_BLOCKS_BY_ROLE = {
    "system": (TextBlock,),
    "user": (TextBlock, ImageBlock, DocumentBlock, SearchResultBlock, ToolResultBlock),
    "assistant": (TextBlock, ImageBlock, ToolUseBlock, ThinkingBlock, RedactedThinkingBlock),
}


class EffortConfig(Fields, kw_only=True):
    effort: str | None = None  # `chat_template/thinking.py` checks it, because a template may have its own


class InputMessage(Fields):
    """One entry of `messages`. Only a system message may have `clear_at` or `output_config`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: EffortConfig | None = None

    @property
    def blocks(self) -> list[Block]:
        return [TextBlock(self.content)] if isinstance(self.content, str) else self.content or []

    def translate(self, param: str) -> list[Message]:
        """Returns the entry as neutral messages. Each tool result is one, and comes before the text."""
        self._check(param)
        blocks = self.blocks
        texts = [b.text for b in blocks if isinstance(b, _BlockWithText)]
        if self.role == "system":
            return system_messages(texts, param)
        if self.role == "user":
            results = [block.translate(param) for block in blocks if isinstance(block, ToolResultBlock)]
            return results + (
                [Message("user", join_text(texts), param=param)] if texts or not results else []
            )
        thoughts = [b.thinking or reasoning_in(b.signature) for b in blocks if isinstance(b, ThinkingBlock)]
        calls = [ToolCall(b.name, b.input, b.id) for b in blocks if isinstance(b, ToolUseBlock)]
        reasoning = join_text(filter(None, thoughts)) or None
        return [Message("assistant", join_text(texts), reasoning, tuple(calls), param=param)]

    def loaded_tools(self) -> Iterator[str]:
        """Yields the name of each tool that the message calls or has found by a tool search."""
        for block in self.blocks:
            if isinstance(block, ToolUseBlock):
                yield block.name
            elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                yield from (each.tool_name for each in block.content if isinstance(each, ToolReferenceBlock))

    def _check(self, param: str) -> None:
        def refusal(field: str, problem: str) -> ApiError:
            return ApiError(400, f"`{param}.{field}` {problem}", f"{param}.{field}")

        if self.content is None and not self.output_config:
            raise refusal("content", "is required")
        for name in ("clear_at", "output_config"):
            if getattr(self, name) and self.role != "system":
                raise refusal(name, "is supported only in a message with the role 'system'")
        for index, block in enumerate(self.blocks):
            if not isinstance(block, _BLOCKS_BY_ROLE[self.role]):
                problem = f'is "{block.__struct_config__.tag}", which the role {self.role!r} cannot have'
                raise refusal(f"content[{index}].type", problem)


def system_messages(texts: list[str], param: str) -> list[Message]:
    """Returns one system message with the texts, or none if they hold only Claude Code's billing header."""
    kept = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
    text = join_text(filter(None, kept))
    return [Message("system", text, param=param)] if text else []


def _text_of(content: str | Sequence[TextBlock | ImageBlock]) -> str:
    return content if isinstance(content, str) else join_text(block.text for block in content)


def _labelled(text: str, **labels: str | None) -> str:
    """Puts a line such as `Title: Rivers` before the text, for each label that has a value."""
    return join_text([*(f"{label}: {value}" for label, value in labels.items() if value), text])
