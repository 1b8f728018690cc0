"""The reasoning parser: splits a model's output into `reasoning_content` and `content` as it streams.

The chat route picks a `ReasoningFormat` by `--reasoning-parser` or from the chat template, asks it what the
rendered prompt leaves open, and runs one `ReasoningSplitter` for each answer.
"""

import re
from dataclasses import dataclass
from typing import Literal

from .text_reader import SPACE, Parse, TextReader

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class ReasoningSection:
    """The reasoning section that an answer may begin with.

    `state` is "optional" if the model may open the section, "opened" if the answer begins inside it, and
    "continued" if the answer resumes reasoning that the final message began.
    """

    opener: str
    closer: str
    state: Literal["optional", "opened", "continued"]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers that a family of models puts around its reasoning."""

    opener: str
    closer: str
    always_reasons: bool = False  # even if neither the model nor the prompt writes the opener

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def section_after(self, prompt: str, continued: str = "") -> ReasoningSection | None:
        """Returns the section that follows a rendered prompt, or None if, say, thinking is turned off.

        `continued` is the final message's text under `continue_final_message`. Otherwise only the end of the
        prompt counts, because a user may have written a marker further up.
        """
        if continued.strip():
            inside = continued.rfind(self.opener) > continued.rfind(self.closer)
            return ReasoningSection(self.opener, self.closer, "continued") if inside else None
        prompt = prompt.rstrip()
        if prompt.endswith(self.closer):
            return None
        opened = self.always_reasons or prompt.endswith(self.opener)
        return ReasoningSection(self.opener, self.closer, "opened" if opened else "optional")


REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "qwen3-thinking": ReasoningFormat("<think>", "</think>", always_reasons=True),
    "deepseek-r1": ReasoningFormat("<think>", "</think>", always_reasons=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


def detect_reasoning_format(template: str) -> str | None:
    """Returns the name of the format that a chat template uses, for `--reasoning-parser auto`.

    It never needs a format that always reasons: a template that opens the section does so in every prompt.
    """
    if "[THINK]" in template:
        return "mistral"
    return "qwen3" if "<think>" in template or "</think>" in template else None


class ReasoningSplitter:
    """Splits the text of one answer into reasoning and content, as it is generated.

    Newlines after a marker are dropped, and markers after the reasoning section count as content.
    """

    def __init__(self, reasoning: ReasoningSection) -> None:
        self._reader = TextReader()
        self._parser = self._read(reasoning)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._is_inside = reasoning.state != "optional"
        self._num_tokens = 0
        self._num_tokens_at_close = 0

    @property
    def reasoning_tokens(self) -> int:
        """The number of tokens up to and including the one that closed the section, or 0 if it had none."""
        return self._num_tokens if self._is_inside else self._num_tokens_at_close

    def add(self, piece: str, num_tokens: int = 1) -> tuple[str, str]:
        """Returns the new reasoning and the new content. Call it for every token, even one with no text."""
        self._num_tokens += num_tokens
        self._reader.feed(self._parser, piece)
        return self._pop_output()

    def finish(self) -> tuple[str, str]:
        """Ends the answer, and returns the text that was held back as the possible start of a marker."""
        self._reader.feed(self._parser, "", is_last=True)
        return self._pop_output()

    def _pop_output(self) -> tuple[str, str]:
        texts = "".join(self._reasoning), "".join(self._content)
        self._reasoning.clear()
        self._content.clear()
        return texts

    def _read(self, reasoning: ReasoningSection) -> Parse[None]:
        reader = self._reader
        if reasoning.state != "continued":
            space: list[str] = []
            yield from reader.read_run(SPACE, space.append)
            if (yield from reader.read(reasoning.opener)):
                self._is_inside = True
                yield from reader.read_run(_NEWLINES)
            elif self._is_inside:
                self._reasoning.append("".join(space).lstrip("\n"))
            else:
                self._content += space
        if self._is_inside and (yield from reader.read_until(reasoning.closer, self._reasoning.append)):
            yield from reader.read(reasoning.closer)
            self._is_inside, self._num_tokens_at_close = False, self._num_tokens
            yield from reader.read_run(_NEWLINES)
        yield from reader.read_rest(self._content.append)
