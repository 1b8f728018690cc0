"""The reasoning format of gpt-oss: the messages on Harmony's `analysis` channel.

`parsers/harmony.py` describes Harmony. One parser reads all of its channels, so this format goes only with
the tool format in `tool_formats/harmony.py`.
"""

from ..parsers.harmony import CHANNEL, END, MARKERS, MESSAGE, NEXT_MESSAGE, START, HarmonyParser
from ..parsers.reasoning import NewToolParser, SectionState
from ..parsers.stream_parser import StreamParser
from ..structured_output.lark import AddedTokens, free_text_with, literal
from ..tool_formats.harmony import HarmonyFormat, body_rules
from .base import ReasoningFormat, ReasoningSection

_ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"


class HarmonyReasoning(ReasoningFormat):
    markers = MARKERS

    def matches_template(self, template: str) -> bool:
        return HarmonyFormat().matches_template(template)

    def section_after(self, prompt: str, continued: str = "") -> ReasoningSection | None:
        """A prompt usually ends before a message's channel, but it may end inside the message's body."""
        body_at = prompt.rfind(MESSAGE)
        if body_at <= max(prompt.rfind(START), prompt.rfind(END)):
            return ReasoningSection(self, "optional")
        is_analysis = prompt.endswith(_ANALYSIS_HEADER, 0, body_at + len(MESSAGE))
        return ReasoningSection(self, "continued" if is_analysis else "closed")

    def skip_reasoning(self, prompt: str) -> str:
        """The next header stays open, so that the model can choose between an answer and a call."""
        return f"{prompt}{_ANALYSIS_HEADER}{END}{NEXT_MESSAGE}"

    def parser(
        self, state: SectionState, keeps_markers: bool, new_tool_parser: NewToolParser | None
    ) -> StreamParser:
        parser = new_tool_parser() if new_tool_parser else HarmonyFormat().parser(())
        assert isinstance(parser, HarmonyParser)
        parser.begin(state, keeps_markers)
        return parser

    def rules(self, section: ReasoningSection, added_tokens: AddedTokens) -> str:
        state = section.state
        if state == "closed":
            return 'reasoning: ""\n'
        body = f"analysis_body {literal(NEXT_MESSAGE, added_tokens)}"
        analysis = f"({literal(_ANALYSIS_HEADER, added_tokens)} {body})?" if state == "optional" else body
        return f"reasoning: {analysis}\n{body_rules('analysis_body', added_tokens, section.budget)}"

    def can_enforce_budget(self, added_tokens: AddedTokens) -> bool:
        return END in added_tokens and CHANNEL in added_tokens

    def free_answer(self, added_tokens: AddedTokens) -> str:
        header = f'<[{added_tokens[CHANNEL]}]> ("final" | "commentary") | " to="'
        return f"({header}) {free_text_with(added_tokens.values())}"

    def text_header(self, state: SectionState, added_tokens: AddedTokens) -> str:
        if state == "closed":
            return ""
        # gpt-oss announces a JSON answer with `<|constrain|>json`.
        constrain = literal("<|constrain|>json", added_tokens)
        channel, message = literal(f"{CHANNEL}final", added_tokens), literal(MESSAGE, added_tokens)
        return f'{channel} (" "? {constrain})? {message}'
