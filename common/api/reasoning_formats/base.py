"""The interface of a reasoning format, and the base class of those that put reasoning between two markers.

To add a format, subclass one of the two in a file of its own, and list it in `registry.py` and in the names
of `--reasoning-parser` (`common/config/parser_names.py`). `conversation/turn.py` asks the format what the
prompt leaves open, and the resulting `ReasoningSection` supplies the answer's parser and the start of its
grammar. Rules are in Lark, llguidance's grammar syntax.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from ..parsers.reasoning import NewToolParser, ReasoningParser, SectionState
from ..parsers.stream_parser import StreamParser
from ..structured_output.lark import (
    AddedTokens,
    free_text_with,
    limited_text_through,
    literal,
    quoted,
    text_through,
)

_NEWLINES = r"/\n{1,2}/?"


class ReasoningSection(NamedTuple):
    """The reasoning that one answer may begin with."""

    format: "ReasoningFormat"
    state: SectionState
    budget: int | None = None  # the most tokens of reasoning; it needs `format.can_enforce_budget`

    def rules(self, added_tokens: AddedTokens) -> str:
        """Defines the rule `reasoning`, which matches all that comes before a constrained answer."""
        return self.format.rules(self, added_tokens)


class ReasoningFormat(ABC):
    """How one family of models sets its reasoning apart from its answer."""

    # The format's delimiters. The detokenizer keeps the special tokens that they contain.
    markers: ClassVar[tuple[str, ...]]

    @abstractmethod
    def matches_template(self, template: str) -> bool:
        """Returns whether `--reasoning-parser auto` chooses this format for the chat template."""

    @abstractmethod
    def section_after(self, prompt: str, continued: str = "") -> ReasoningSection | None:
        """Returns the section that follows a rendered prompt, or None if the answer needs no parsing for it.

        `continued` is the final message's text under `continue_final_message`. Otherwise only the end of the
        prompt counts, because a user may have written a marker further up.
        """

    @abstractmethod
    def skip_reasoning(self, prompt: str) -> str:
        """Ends a prompt with an empty section, to turn reasoning off where the template has no switch."""

    @abstractmethod
    def parser(
        self, state: SectionState, keeps_markers: bool, new_tool_parser: NewToolParser | None
    ) -> StreamParser:
        """Returns the parser of one whole answer. With `keeps_markers`, the reasoning has its markers."""

    @abstractmethod
    def rules(self, section: ReasoningSection, added_tokens: AddedTokens) -> str:
        """Defines the rule `reasoning` for an answer that begins with this section."""

    @abstractmethod
    def can_enforce_budget(self, added_tokens: AddedTokens) -> bool:
        """Returns whether `rules` can end the reasoning after a number of tokens."""

    def free_answer(self, added_tokens: AddedTokens) -> str:
        """Returns the expression for any text and any calls, but no further section of reasoning."""
        markers = "\n".join(self.markers)
        return free_text_with(token for content, token in added_tokens.items() if content not in markers)

    def text_header(self, state: SectionState, added_tokens: AddedTokens) -> str:
        """Returns the expression for what stands between the reasoning and a text, but not before a call."""
        return ""


class TaggedReasoning(ReasoningFormat):
    """A format whose two `markers` open and close one section of reasoning at the start of the answer."""

    begins_with_newline: ClassVar[bool] = False  # the model writes one before the opener and before its text

    @property
    def opener(self) -> str:
        return self.markers[0]

    @property
    def closer(self) -> str:
        return self.markers[1]

    def matches_template(self, template: str) -> bool:
        return self.opener in template or self.closer in template

    def section_after(self, prompt: str, continued: str = "") -> ReasoningSection | None:
        if continued.strip():
            is_inside = continued.rfind(self.opener) > continued.rfind(self.closer)
            return ReasoningSection(self, "continued") if is_inside else None
        prompt = prompt.rstrip()
        if prompt.endswith(self.closer):
            return ReasoningSection(self, "closed") if self.begins_with_newline else None
        return ReasoningSection(self, "opened" if self._is_opened_by(prompt) else "optional")

    def _is_opened_by(self, prompt: str) -> bool:
        """Returns whether the answer to this prompt begins inside the reasoning section."""
        return prompt.endswith(self.opener)

    def skip_reasoning(self, prompt: str) -> str:
        if prompt.endswith(f"{self.opener}\n"):
            return f"{prompt}\n{self.closer}\n\n"
        if prompt.rstrip().endswith(self.closer):
            return prompt
        return prompt + ("" if prompt.rstrip().endswith(self.opener) else self.opener) + self.closer

    def parser(
        self, state: SectionState, keeps_markers: bool, new_tool_parser: NewToolParser | None
    ) -> StreamParser:
        return ReasoningParser(self.opener, self.closer, state, keeps_markers, new_tool_parser)

    def can_enforce_budget(self, added_tokens: AddedTokens) -> bool:
        return self.closer in added_tokens

    def rules(self, section: ReasoningSection, added_tokens: AddedTokens) -> str:
        state = section.state
        if state == "closed":
            return f"reasoning: {_NEWLINES}\n"
        opener = literal(self.opener, added_tokens)
        has_token = opener != quoted(self.opener)
        if section.budget is None:
            rules = text_through("reasoning_text", self.closer, added_tokens)
        else:
            rules = limited_text_through("reasoning_text", self.closer, added_tokens, section.budget)
        text = f"reasoning_text {_NEWLINES}"
        if state != "optional":
            return rules + f"reasoning: {f'({opener})?' if has_token else ''} {text}\n"
        # An opener of ordinary tokens is lazy, so that it wins over an answer of free text.
        newline = '"\\n"? ' if self.begins_with_newline else ""
        rules += f"opener[lazy]: {newline}{quoted(self.opener)}\n"
        return rules + f"reasoning: ((opener{f' | {newline}{opener}' if has_token else ''}) {text})?\n"
