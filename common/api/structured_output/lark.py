"""Pieces of llguidance's Lark dialect for text that may hold added tokens.

To llguidance a special token is not its text, and an added token in angle brackets is always special. So
added tokens are named by id.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

AddedTokens = Mapping[str, int]

ANY_TEXT = "/(?s:.*)/"
JSON_SPACE = r"[ \t\r\n]{1,40}"  # room for indentation, but not for padding without end


def json_expression(schema: dict[str, Any], strict: bool) -> str:
    """Leaves a schema to llguidance's compiler, which resolves no `$ref` outside the schema."""
    # These replace any options of the schema's own.
    options = {"whitespace_pattern": JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def literal(text: str, added_tokens: AddedTokens) -> str:
    """Matches the text as the tokenizer would write it."""
    present = sorted((token for token in added_tokens if token in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    return " ".join(
        f"<[{added_tokens[part]}]>" if part in added_tokens else quoted(part) for part in parts if part
    )


def text_through(rule: str, marker: str, added_tokens: AddedTokens, text: str = ANY_TEXT) -> str:
    """Defines a rule for free text and the first marker in it.

    A marker that is spelled out counts even where it has a token, because the parsers see only text.
    """
    token = f" | {text} <[{added_tokens[marker]}]>" if marker in added_tokens else ""
    return f"{rule}: {rule}_spelled{token}\n{rule}_spelled[lazy]: {text} {quoted(marker)}\n"
