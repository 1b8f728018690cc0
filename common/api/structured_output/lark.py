"""Helpers that write expressions and rules in Lark, llguidance's grammar syntax.

llguidance does not let a special token match its own text, and it treats every added token in angle brackets
as special. So a marker such as `<tool_call>` is written by its token id, as `<[151657]>`, if it has one.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

AddedTokens = Mapping[str, int]  # the id of each added token, by its text

ANY_TEXT = "/(?s:.*)/"
JSON_SPACE = r"[ \t\r\n]{1,40}"  # enough for indentation, but a model cannot pad for ever


def json_expression(schema: dict[str, Any]) -> str:
    """Embeds a schema for llguidance's own compiler. It must be plain (see `json_schema/plain.py`)."""
    options = {"whitespace_pattern": JSON_SPACE}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def scalar_expression(schema: dict[str, Any]) -> str:
    """Embeds the schema of one string or number, which unlike `json_expression` allows no white space."""
    options = {"whitespace_flexible": False}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False, separators=(',', ':'))}"


def quoted(text: str) -> str:
    """Returns the Lark string literal for the text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def literal(text: str, added_tokens: AddedTokens) -> str:
    """Returns an expression for the text in which each added token must be generated as that token."""
    present = sorted((token for token in added_tokens if token in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    return " ".join(
        f"<[{added_tokens[part]}]>" if part in added_tokens else quoted(part) for part in parts if part
    )


def text_through(rule: str, marker: str, added_tokens: AddedTokens, text: str = ANY_TEXT) -> str:
    """Defines a rule that matches free text up to and including the first marker.

    A marker that the model spells out of ordinary tokens counts too, because the parsers see only text.
    """
    token = f" | {text} <[{added_tokens[marker]}]>" if marker in added_tokens else ""
    return f"{rule}: {rule}_spelled{token}\n{rule}_spelled[lazy]: {text} {quoted(marker)}\n"


def limited_text_through(
    rule: str, marker: str, added_tokens: AddedTokens, max_tokens: int, text: str = ANY_TEXT
) -> str:
    """Defines a rule that matches at most `max_tokens` tokens of free text, and then the marker's token.

    The text may not spell the marker out of ordinary tokens, because the parsers would see its end there.
    """
    text = f"{text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})"
    return f"{rule}: {rule}_body <[{added_tokens[marker]}]>\n{rule}_body[max_tokens={max_tokens}]: {text}\n"


def free_text_with(tokens: Iterable[int]) -> str:
    """Returns an expression for any text, in which these added tokens may also occur."""
    runs = [
        [token for _, token in run] for _, run in groupby(enumerate(sorted(tokens)), lambda at: at[1] - at[0])
    ]
    ranges = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
    return f"(/(?s:.+)/ | <[{ranges}]>)*" if ranges else ANY_TEXT
