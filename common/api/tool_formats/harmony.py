"""The tool call format of gpt-oss: a Harmony message whose recipient is `functions.NAME`.

`parsers/harmony.py` describes Harmony. `<|call|>` ends the model's turn, so one reply holds one call.
"""

from collections.abc import Sequence

from ..conversation.messages import ToolCall
from ..parsers.harmony import (
    BODY_ENDS,
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MARKERS,
    MESSAGE,
    NEXT_MESSAGE,
    RETURN,
    HarmonyParser,
)
from ..structured_output.lark import (
    ANY_TEXT,
    AddedTokens,
    limited_text_through,
    literal,
    quoted,
    text_through,
)
from .base import ArgumentRules, ToolFormat, json_arguments

# The parser would end a body at any of these markers, even one that is spelled out of ordinary tokens.
_BODY_TEXT = f"({ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(quoted, BODY_ENDS))}) {ANY_TEXT}))"


class HarmonyFormat(ToolFormat):
    markers = MARKERS
    parser_class = HarmonyParser
    end_of_turn = (CALL, RETURN)

    def matches_template(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return NEXT_MESSAGE.join(
            f" to=functions.{call.name}{CHANNEL}commentary json{MESSAGE}{json_arguments(call)}{CALL}"
            for call in calls
        )

    def format_preamble(self, text: str) -> str:
        return f"{CHANNEL}commentary{MESSAGE}{text}{END}{NEXT_MESSAGE}"

    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        """Here `calls` is a whole message, because its first marker does not tell a call from a text."""
        channel, constrain, message = (literal(each, added_tokens) for each in (CHANNEL, CONSTRAIN, MESSAGE))
        calls = []
        for name, rule in tools.items():
            recipient = quoted(f" to=functions.{name}")
            calls.append(f"(commentary {recipient} | {recipient} commentary) content_type {rule}")
        end = (
            "" if CALL in added_tokens else f" {quoted(CALL)}?"
        )  # `turn.py` allows the token after any answer
        return (
            f'commentary: {channel} "commentary"\n'
            f'content_type: (" "? {constrain} "json" | " " "json")? {message}\n'
            f"calls: ({' | '.join(calls)}){end}\n"
        )

    def opened_calls(self, added_tokens: AddedTokens) -> str:
        return "calls"

    def optional_calls(self, added_tokens: AddedTokens) -> tuple[str, str]:
        preamble = (
            f"commentary {literal(MESSAGE, added_tokens)} preamble {literal(NEXT_MESSAGE, added_tokens)}"
        )
        final = f"{literal(f'{CHANNEL}final{MESSAGE}', added_tokens)} PREAMBLE_TEXT"
        return f"({preamble})? (calls | {final})", body_rules("preamble", added_tokens)


def body_rules(rule: str, added_tokens: AddedTokens, max_tokens: int | None = None) -> str:
    """Defines a rule for a message's text and its `<|end|>`, and the terminal `RULE_TEXT` for the text.

    A limit on the text's tokens needs `<|end|>` to be an added token.
    """
    terminal = f"{rule.upper()}_TEXT"
    if max_tokens is None:
        rules = text_through(rule, END, added_tokens, terminal)
    else:
        rules = limited_text_through(rule, END, added_tokens, max_tokens, terminal)
    return f"{terminal}: {_BODY_TEXT}\n{rules}"
