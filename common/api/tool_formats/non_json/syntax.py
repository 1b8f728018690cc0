"""Describes the syntax of arguments that are not JSON, for their parsers, grammars and writers.

Qwen3-Coder, GLM and DeepSeek V3.2 write each argument as an XML element with raw text in it, and each has an
`XmlSyntax`. Gemma 4 writes an object much like JSON, with raw text between two `GEMMA_QUOTE`s for a string.
None of these formats escapes anything in a string.
"""

import re

from msgspec import Struct

GEMMA_QUOTE = '<|"|>'
AFTER_GEMMA_STRING = (
    ",",
    ":",
    "}",
    "]",
    "<tool_call|>",
)  # a quote before anything else is part of the string


class XmlSyntax(Struct, frozen=True, kw_only=True):
    """The fixed text in one call. A comment shows each piece in Qwen3-Coder's format."""

    name_opener: str  # `<function=`
    name_closer: str  # `>`
    key_opener: str  # `<parameter=`
    key_closer: str  # `>`
    string_opener: str = ""  # follows the key's closer, if the value is a string
    json_opener: str = ""  # follows the key's closer, if it is not
    value_closer: str  # `</parameter>`
    call_closer: str  # `</function>`
    after_call: tuple[str, ...]  # the tags that can follow `call_closer`
    padding: str = ""  # a newline on each side of a value, if the format adds one
    python_literals: bool = False  # whether the model writes `True`, `False` and `None`

    @property
    def declares_types(self) -> bool:
        """Whether the tags tell a string from another value. If they do not, the tool's schema must."""
        return self.string_opener != self.json_opener

    @property
    def value_endings(self) -> dict[str, tuple[str, ...]]:
        """Maps each tag that can end a value to the tags, one of which must follow it unless the text ends.

        In any other place the tag is part of the value, as in a file that describes the format. All but the
        first entry serve a model that omits a closing tag.
        """
        return {
            self.value_closer: (self.key_opener, self.call_closer, *self.after_call),
            self.call_closer: self.after_call,
            **dict.fromkeys(self.after_call, ()),
        }

    def can_hold_key(self, key: str) -> bool:
        return self.key_closer not in key and "\n" not in key


class ArgumentSyntax(Struct, frozen=True):
    """What the sandbox process needs to compile a tool's schema for one of these formats."""

    xml: XmlSyntax | None  # None stands for Gemma 4's syntax
    added_tokens: dict[str, int]  # only those that occur in the format's tags


def endings_pattern(endings: dict[str, tuple[str, ...]]) -> str:
    """Returns a regex for any of the tags, followed by one of the tags that make it end a value.

    A follower of "" stands for any text.
    """
    return "|".join(
        f"{re.escape(tag)}[ \\t\\r\\n]*({'|'.join(map(re.escape, followers))})"
        if any(followers)
        else re.escape(tag)
        for tag, followers in endings.items()
        if followers
    )
