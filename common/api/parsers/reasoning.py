"""Splits a model's reasoning from its answer."""

import re
from dataclasses import dataclass
from typing import Literal

from .tool_calls import SPACE, Reader, Reading

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class Reasoning:
    """The section that one answer may begin with."""

    opener: str
    closer: str
    state: Literal["optional", "opened", "continued"]


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    implied: bool = False  # the model reasons even when neither it nor the prompt writes the opener

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def after(self, prompt: str, continued: str = "") -> Reasoning | None:
        """What follows a rendered prompt; None if it is all answer, as when thinking was turned off.

        `continued` is the final message's text under `continue_final_message`. Otherwise only the prompt's
        end counts, because a marker further up may be a user's.
        """
        if continued.strip():
            inside = continued.rfind(self.opener) > continued.rfind(self.closer)
            return Reasoning(self.opener, self.closer, "continued") if inside else None
        prompt = prompt.rstrip()
        if prompt.endswith(self.closer):
            return None
        opened = self.implied or prompt.endswith(self.opener)
        return Reasoning(self.opener, self.closer, "opened" if opened else "optional")


REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "qwen3-thinking": ReasoningFormat("<think>", "</think>", implied=True),
    "deepseek-r1": ReasoningFormat("<think>", "</think>", implied=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


def detect_reasoning_format(template: str) -> str | None:
    """A key of `REASONING_FORMATS`. A template that opens the section shows that in each prompt."""
    if "[THINK]" in template:
        return "mistral"
    return "qwen3" if "<think>" in template or "</think>" in template else None


class ReasoningSplitter:
    """Splits one sample's text. Newlines that follow a marker are dropped, and later markers are text."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._reader = Reader()
        self._parser = self._read(reasoning)
        self._thought: list[str] = []
        self._content: list[str] = []
        self._inside = reasoning.state != "optional"
        self._tokens = 0
        self._tokens_at_close = 0

    @property
    def reasoning_tokens(self) -> int:
        """From the answer's first token to the one that closed the section; 0 if there was no section."""
        return self._tokens if self._inside else self._tokens_at_close

    def add(self, piece: str, tokens: int = 1) -> tuple[str, str]:
        """New reasoning and new content. Call it for every token, even one that gave no text."""
        self._tokens += tokens
        self._reader.feed(self._parser, piece)
        return self._drain()

    def finish(self) -> tuple[str, str]:
        """What was held back as the possible start of a marker."""
        self._reader.feed(self._parser, "", last=True)
        return self._drain()

    def _drain(self) -> tuple[str, str]:
        texts = "".join(self._thought), "".join(self._content)
        self._thought.clear()
        self._content.clear()
        return texts

    def _read(self, reasoning: Reasoning) -> Reading[None]:
        reader = self._reader
        if reasoning.state != "continued":
            space: list[str] = []
            yield from reader.take_run(SPACE, space.append)
            if (yield from reader.take(reasoning.opener)):
                self._inside = True
                yield from reader.take_run(_NEWLINES)
            elif self._inside:
                self._thought.append("".join(space).lstrip("\n"))
            else:
                self._content += space
        if self._inside and (yield from reader.take_until(reasoning.closer, self._thought.append)):
            yield from reader.take(reasoning.closer)
            self._inside, self._tokens_at_close = False, self._tokens
            yield from reader.take_run(_NEWLINES)
        yield from reader.take_rest(self._content.append)
