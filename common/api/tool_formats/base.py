"""The interface of a tool call format.

To add a format, subclass `ToolFormat` in a file of its own, and list it in `registry.py` and in the names of
`--tool-call-parser` (`common/config/parser_names.py`). `parsers/answer_parser.py` parses answers with the
format's parser, `constraint.py` assembles a grammar from its rules, and `conversation/` asks it to write the
calls that a chat template cannot render. Rules are in Lark, llguidance's grammar syntax.
"""

import json
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ..conversation.messages import Tool, ToolCall
from ..http.json_decoding import encode_exactly
from ..parsers.tool_calls import ToolCallParser
from ..structured_output.grammar import Constraint, json_arguments_constraint
from ..structured_output.lark import ANY_TEXT, AddedTokens, literal, quoted, text_through

# Maps the name of each tool that may be called to the Lark rule for its arguments.
ArgumentRules = Mapping[str, str]


class ToolFormat(ABC):
    """How one family of models writes tool calls.

    Its parser must read back all that its grammar allows, and all that `format_calls` writes.
    """

    # The format's delimiters, of which the first opens a call. The detokenizer keeps the special tokens that
    # they contain.
    markers: ClassVar[tuple[str, ...]]
    parser_class: ClassVar[type[ToolCallParser]]
    # The tokens with which the model ends a turn after its calls. They stop generation like an EOS token,
    # because many checkpoints do not list them as one.
    end_of_turn: ClassVar[tuple[str, ...]] = ()

    @property
    def opener(self) -> str:
        return self.markers[0]

    @abstractmethod
    def matches_template(self, template: str) -> bool:
        """Returns whether this chat template teaches its model the format."""

    def parser(self, tools: Sequence[Tool], first_position: int = 0) -> ToolCallParser:
        """Returns a streaming parser for one answer, whose first call gets the id for `first_position`."""
        return self.parser_class(
            self.markers, tools, lambda name, index: self.new_call_id(name, first_position + index)
        )

    @abstractmethod
    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        """Writes the calls of one reply as the model would. Their ids are from `prompt_call_id`."""

    def format_preamble(self, text: str) -> str:
        """Writes the text that precedes the calls in one reply."""
        return f"{text}\n"

    def new_call_id(self, name: str, position: int) -> str:
        """Returns the id that the client gets for a call. `position` counts a conversation's calls from 0."""
        return f"call_{random_id(24)}"

    def next_call_position(self, earlier: Sequence[ToolCall]) -> int:
        """Returns the position of a reply's first call, after the conversation's earlier calls."""
        return len(earlier)

    def prompt_call_id(self, given: str | None, name: str, position: int) -> str:
        """Returns the id that the chat template gets for an earlier call, whose id in the request is `given`.

        The id depends on nothing that follows the call, so a growing conversation keeps its prefix.
        """
        return given or f"call_{position}"

    def arguments_constraint(
        self, tool: Tool, schema: dict[str, Any], rule: str, added_tokens: AddedTokens
    ) -> Constraint:
        """Returns the constraint on a tool's arguments, given its `schema`. By default they are JSON.

        The constraint's expression becomes the rule named `rule`. The names of any further rules must begin
        with `rule`, and the constraint must define all that it uses, because it is also checked alone.
        """
        return json_arguments_constraint(schema, tool.parameters_param, strict=tool.strict)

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


def json_arguments(call: ToolCall) -> str:
    """Returns a call's arguments as JSON, spaced as chat templates space it. Text is returned unchanged."""
    if isinstance(call.arguments, str):
        return call.arguments or "{}"
    return json.dumps(json.loads(encode_exactly(call.arguments)), ensure_ascii=False)


def json_call(call: ToolCall, arguments_key: str = "arguments") -> str:
    """Writes a call as `{"name": ..., "arguments": ...}`."""
    name = json.dumps(call.name, ensure_ascii=False)
    return f'{{"name": {name}, "{arguments_key}": {json_arguments(call)}}}'


def json_call_rule(tools: ArgumentRules, arguments_key: str = "arguments") -> str:
    """Defines the rule `call`, which matches `{"name": ..., "arguments": ...}` for any of the tools."""
    heads = {rule: quoted(f'{{"name": "{name}", "{arguments_key}": ') for name, rule in tools.items()}
    return "call: " + " | ".join(f'{head} {rule} "}}"' for rule, head in heads.items()) + "\n"


def call_list(call: str, separator: str, parallel: bool) -> str:
    """Returns the expression for one call or, with parallel tool calls, for one or more."""
    return f"{call} ({separator} {call})*" if parallel else call
