"""The schemas of a Responses request's input items, and their translation into a `Conversation`'s messages.

`request.py` calls `translate_items` with the stored history and the request's own items.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from ..conversation.messages import Message, ToolCall, join_text
from ..errors import ApiError
from ..http.body import Fields, parse
from ..images.sources import Detail, ImagePart, ImageSource

_ENCODED_REASONING_PREFIX = "twostroke."

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class TextPart(Fields, kw_only=True, tag_field="type", tag="text"):
    text: str

    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control", "id"}
    )


class InputText(TextPart, tag="input_text"):
    pass


class OutputText(TextPart, tag="output_text"):
    pass


class SummaryText(TextPart, tag="summary_text"):
    pass


class ReasoningText(TextPart, tag="reasoning_text"):
    pass


class Refusal(Fields, kw_only=True, tag_field="type", tag="refusal"):
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class InputImage(Fields, ImagePart, kw_only=True, tag_field="type", tag="input_image"):
    image_url: str
    detail: Detail = "auto"

    without_effect: ClassVar[frozenset[str]] = frozenset({"prompt_cache_breakpoint", "cache_control", "id"})
    advice_for_fields: ClassVar[Mapping[str, str]] = {
        "file_id": "this server stores no files, so give `image_url`"
    }

    def image_source(self, param: str) -> ImageSource:
        return ImageSource(self.text, param, self.image_url, self.detail)


Content = str | list[TextPart | InputText | OutputText | InputImage | Refusal]


class _Item(Fields, kw_only=True, tag_field="type", omit_defaults=True):
    """The fields that every input item has."""

    id: str | None = None

    # The Agents SDK and Codex keep their own notes in the last two.
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"status", "created_by", "provider_data", "internal_chat_message_metadata_passthrough"}
    )
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {"caller": {"type": "direct"}}


class MessageItem(_Item, kw_only=True, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Literal["commentary", "final_answer"] | None = None

    implied_by: ClassVar[str | None] = "role"


class ReasoningItem(_Item, kw_only=True, tag="reasoning"):
    summary: Sequence[SummaryText] = ()
    content: Sequence[ReasoningText | TextPart] = ()
    encrypted_content: str | None = None

    def text(self, param: str) -> str:
        """Returns the reasoning: the `content`, or else the `encrypted_content`, or else the `summary`."""
        if self.content:
            return join_text(part.text for part in self.content)
        if self.encrypted_content and (decoded := _decode_reasoning(self.encrypted_content)) is not None:
            return decoded
        if self.encrypted_content and not self.summary:
            param = f"{param}.encrypted_content"
            raise ApiError(400, f"`{param}` is not from a Twostroke server, and cannot be read", param)
        return join_text(part.text for part in self.summary)


class FunctionCall(_Item, kw_only=True, tag="function_call"):
    call_id: str
    name: Name
    arguments: str
    namespace: Name | None = None

    without_effect: ClassVar[frozenset[str]] = _Item.without_effect | {"parsed_arguments"}
    holds_json: ClassVar[frozenset[str]] = frozenset({"arguments"})


class FunctionCallOutput(_Item, kw_only=True, tag="function_call_output"):
    output: Content
    call_id: str | None = None
    name: Name | None = None
    namespace: Name | None = None


class ItemReference(Fields, kw_only=True, tag_field="type", tag="item_reference"):
    id: str

    implied_by: ClassVar[str | None] = "id"


Item = MessageItem | ReasoningItem | FunctionCall | FunctionCallOutput


class _StoredItems(Fields):
    input: list[Item]


def parse_stored_items(items: Iterable[bytes], param: str) -> list[Item]:
    """Parses items from the response store, under the same limits as a request's body."""
    try:
        return parse(b'{"input":[%b]}' % b",".join(items), _StoredItems).input
    except ApiError as error:
        raise ApiError(400, f"the stored items that `{param}` names cannot be used: {error}", param) from None


def qualified_name(namespace: str | None, name: str) -> str:
    """Returns the name under which the model knows a function. Chat templates have no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def encode_reasoning(text: str) -> str:
    """Returns a reasoning item's `encrypted_content`.

    It is only encoded, because the same item shows the reasoning as plain text. So every server can read it.
    """
    return _ENCODED_REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def _decode_reasoning(encoded: str) -> str | None:
    if not encoded.startswith(_ENCODED_REASONING_PREFIX):
        return None
    try:
        return base64.b64decode(encoded.removeprefix(_ENCODED_REASONING_PREFIX), validate=True).decode()
    except ValueError:
        return None


def translate_items(items: Iterable[tuple[Item, str]]) -> list[Message]:
    """Translates items, each with its path in the request, into messages."""
    messages: list[Message] = []
    for is_assistants, group in groupby(items, lambda entry: _is_assistants(entry[0])):
        if is_assistants:
            messages += map(_assistant_message, _split_replies(group))
            continue
        for item, param in group:
            if isinstance(item, MessageItem):
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                messages.append(Message(role, _text_of(item.content), param=param))
            elif isinstance(item, FunctionCallOutput):
                # Some templates print a result's name, so it is passed only if no id identifies the call.
                name = qualified_name(item.namespace, item.name) if item.name and not item.call_id else None
                text = _text_of(item.output)
                messages.append(Message("tool", text, call_id=item.call_id, name=name, param=param))
    return messages


def _is_assistants(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, FunctionCallOutput)


def _split_replies(items: Iterable[tuple[Item, str]]) -> list[list[tuple[Item, str]]]:
    """Divides a run of the assistant's items into replies. One reply never has two messages in a row."""
    replies: list[list[tuple[Item, str]]] = []
    for item, param in items:
        if not replies or (isinstance(item, MessageItem) and isinstance(replies[-1][-1][0], MessageItem)):
            replies.append([])
        replies[-1].append((item, param))
    return replies


def _assistant_message(reply: list[tuple[Item, str]]) -> Message:
    """Joins the items of one reply into the message that the chat API returns for the same tokens."""
    reasoning = "".join(item.text(param) for item, param in reply if isinstance(item, ReasoningItem))
    text = "".join(_text_of(item.content) for item, _ in reply if isinstance(item, MessageItem))
    calls = [
        ToolCall(qualified_name(item.namespace, item.name), item.arguments, item.call_id)
        for item, _ in reply
        if isinstance(item, FunctionCall)
    ]
    return Message("assistant", text, reasoning or None, calls, param=reply[0][1])


def _text_of(content: Content) -> str:
    return content if isinstance(content, str) else join_text(part.text for part in content)
