"""Carries text past a chat template that would cut it or leave it out.

`render.py` uses both classes for one prompt. Each puts random placeholders into the messages before they are
rendered, and replaces them in the rendered prompt.
"""

import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..conversation.messages import Message
from ..reasoning_formats.base import TaggedReasoning
from .probe import ChatTemplate


class MarkerEscaper:
    """Hides the template's markers, such as `</think>`, where a reply merely quotes them.

    Templates search a reply for their own markers, and then drop part of it or raise an error. A placeholder
    inside each marker keeps them from finding it.
    """

    def __init__(
        self, template: ChatTemplate, reasoning_format: TaggedReasoning | None, variables: Mapping[str, Any]
    ) -> None:
        self._template = template
        self._format = reasoning_format
        self._variables = variables
        self._placeholder = f"{secrets.token_hex(8)};"

    def escape(self, text: str) -> str:
        if "<" in text or "[" in text:
            for marker in self._template.markers:  # one pattern for all would hold the GIL for much longer
                text = text.replace(marker, marker[0] + self._placeholder + marker[1:])
        return text

    def escape_reply(self, reply: Message) -> str:
        """Escapes a reply's text, except for reasoning at its start, which the template may drop."""
        start = 0 if reply.reasoning else self._inline_reasoning_end(reply.text)
        return reply.text[:start] + self.escape(reply.text[start:])

    def unescape(self, prompt: str) -> str:
        return prompt.replace(self._placeholder, "")

    def _inline_reasoning_end(self, text: str) -> int:
        """Returns the length of reasoning at the start of a text, as under `separate_reasoning: false`."""
        if self._format is None:
            return 0
        opener, closer = self._format.opener, self._format.closer
        reasoning, found, _ = text.partition(closer)
        if not found or not self._template.drops_inline_reasoning(opener, closer):
            return 0
        # If the prompt opens the section, a reply has only the closer. After a space or quote, that is prose.
        is_quoted = reasoning.endswith((" ", "`", "'", '"'))
        is_reasoning = reasoning.lstrip().startswith(opener) or (
            not is_quoted and self._prompt_opens_reasoning
        )
        return len(reasoning + closer) if is_reasoning else 0

    @cached_property
    def _prompt_opens_reasoning(self) -> bool:
        prompt = self._template.render_question(self._variables)
        section = self._format.section_after(prompt) if self._format else None
        return section is not None and section.state == "opened"


class CallPreambles:
    """Inserts the text that precedes a reply's tool calls, for a template that ignores such text.

    A numbered placeholder in front of the first call's name shows where the template has put that call.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._placeholder = secrets.token_hex(8)
        self._preambles: dict[str, str] = {}  # the keys are the placeholders' numbers

    def add(self, text: str) -> str:
        """Keeps the text, and returns the placeholder to put in front of the call's name."""
        number = str(len(self._preambles))
        self._preambles[number] = self._template.tool_format.format_preamble(text)
        return f"{self._placeholder}{number};"

    def insert_into(self, prompt: str) -> str:
        """Removes the placeholders from a rendered prompt, and inserts each text once, before its call."""
        first, *rest = prompt.split(self._placeholder)
        pieces, pending = [first], dict(self._preambles)
        for piece in rest:
            number, _, following = piece.partition(";")
            if number in pending and pieces[-1].endswith(prefix := self._template.call_prefix):
                pieces[-1] = pieces[-1].removesuffix(prefix) + pending.pop(number) + prefix
            pieces.append(following)
        return "".join(pieces)
