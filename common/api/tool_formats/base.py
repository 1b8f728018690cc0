"""The interface of a tool call format.

To add a format, subclass `ToolFormat` in a file of its own, and list it in `registry.py` and in the choices
of `--tool-call-parser` (`common/config/api.py`). The chat route parses answers with `ToolFormat.parser`, and
`constraint.py` assembles a grammar from the format's rules. Rules are in Lark, llguidance's grammar syntax.
"""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar

from ..parsers.tool_calls import ToolCallParser
from ..structured_output.lark import ANY_TEXT, AddedTokens, literal, quoted, text_through

TOOL_NAME_CHARACTER = r"[\w.:/-]"

# Maps the name of each tool that may be called to the Lark rule for its JSON arguments.
ArgumentRules = Mapping[str, str]


class ToolFormat(ABC):
    """How one family of models writes tool calls. Its parser must read back all that its grammar allows."""

    # The format's delimiters, of which the first opens a call. The detokenizer keeps them in the text even
    # if they are special tokens.
    markers: ClassVar[tuple[str, ...]]
    parser_class: ClassVar[type[ToolCallParser]]

    @property
    def opener(self) -> str:
        return self.markers[0]

    @abstractmethod
    def matches_template(self, template: str) -> bool:
        """Returns whether this chat template teaches its model the format."""

    def parser(self, tool_names: Collection[str]) -> ToolCallParser:
        """Returns a streaming parser for one answer."""
        return self.parser_class(self.markers, tool_names, self.new_call_id)

    def new_call_id(self) -> str:
        return f"call_{random_id(24)}"

    @abstractmethod
    def call_rules(self, tools: ArgumentRules, added_tokens: AddedTokens, parallel: bool) -> str:
        """Defines the rule `calls`: everything after the first opener, laid out as the chat template does."""

    def opened_calls(self, added_tokens: AddedTokens) -> str:
        """Returns the expression for calls that begin with the opener, and so differ from any JSON answer."""
        return f"{literal(self.opener, added_tokens)} calls"

    def forced_calls(self, added_tokens: AddedTokens) -> str:
        """Returns the expression for an answer that must consist of calls."""
        return self.opened_calls(added_tokens)

    def optional_calls(self, added_tokens: AddedTokens) -> tuple[str, str]:
        """Returns the expression for free text that may end in calls, and the further rules that it needs."""
        return f"{ANY_TEXT} | preamble calls", text_through("preamble", self.opener, added_tokens)


def random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def json_call_rule(tools: ArgumentRules, arguments_key: str = "arguments") -> str:
    """Defines the rule `call`, which matches `{"name": ..., "arguments": ...}` for any of the tools."""
    heads = {rule: quoted(f'{{"name": "{name}", "{arguments_key}": ') for name, rule in tools.items()}
    return "call: " + " | ".join(f'{head} {rule} "}}"' for rule, head in heads.items()) + "\n"


def call_list(call: str, separator: str, parallel: bool) -> str:
    """Returns the expression for one call or, with parallel tool calls, for one or more."""
    return f"{call} ({separator} {call})*" if parallel else call
