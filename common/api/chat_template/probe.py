"""Finds out what a chat template can show, by rendering short sample conversations with it.

The other modules of this package ask a `ChatTemplate` before they change a message. Each text of a sample
holds a sentinel, which is a unique number. The template "shows" the sample if it raises no error and the
prompt has every sentinel. Nothing here names a model family, so a fine-tuned model's template is handled too.

A sample is described by its shape, a string with one letter for each message:

    S, U, A, T   a system, user, assistant or tool message with text; in lower case, with an empty text
    C, P         an assistant's message with one tool call, or with two parallel calls
    E            an assistant's message with one call that has no arguments
    B, R, X      an assistant's message with one call, and beside it text, reasoning or both

For example, "UCT" is a question, a call and its result. A shape that ends in ">" is rendered with
`continue_final_message`. Other modules spell a shape with the constants below:  `USER + CALL + RESULT`.
"""

import itertools
import os
import re
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import ApiError
from ..text.tokenizer import Tokenizer
from ..tool_formats.base import ToolFormat
from ..tool_formats.registry import TOOL_FORMATS, detect_tool_format

Json = dict[str, Any]

FIRST_SENTINEL = 730_510_000_000  # sentinels count up from here; digits survive escaping and changes of case
# The `reasoning_key` of a template that takes reasoning as a block of the content.
REASONING_BLOCK = "content"

# These are the letters of a shape.
SYSTEM, USER, ASSISTANT, RESULT = "S", "U", "A", "T"
CALL, PARALLEL_CALLS, CALL_WITHOUT_ARGUMENTS = "C", "P", "E"
CALL_WITH_TEXT, CALL_WITH_REASONING, CALL_WITH_TEXT_AND_REASONING = "B", "R", "X"
EMPTY_SYSTEM, EMPTY_USER, EMPTY_ASSISTANT, EMPTY_RESULT = "s", "u", "a", "t"
CONTINUED = ">"

_ROLES = {"S": "system", "U": "user", "T": "tool"}
_NUM_CALLS = {"C": 1, "P": 2, "E": 1, "B": 1, "R": 1, "X": 1}
_SHAPE_WITH_ROLE = {"system": "SU", "user": "U", "assistant": "UAU", "tool": "UAT"}
_TOOL_NAME = f"f{FIRST_SENTINEL - 1}"
_EXTRA_SENTINEL = str(FIRST_SENTINEL - 2)
_AROUND_IMAGE = str(FIRST_SENTINEL - 3), str(FIRST_SENTINEL - 4)
_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}

_TEMPLATES: "weakref.WeakKeyDictionary[Tokenizer, dict[object, ChatTemplate]]" = weakref.WeakKeyDictionary()


class _Sample(NamedTuple):
    messages: list[Json]
    sentinels: list[str]


class ChatTemplate:
    """A model's chat template, with cached answers about what it can show."""

    def __init__(
        self, tokenizer: Tokenizer, override: str | None, tool_format: ToolFormat, has_tools: bool
    ) -> None:
        self.source = override or tokenizer.template_text
        self.tool_format = tool_format
        # The template's own format knows which ids it accepts, whatever `--tool-call-parser` says.
        self.call_id = TOOL_FORMATS.get(detect_tool_format(self.source) or "", tool_format).prompt_call_id
        self.tool_findings: dict[bytes, int] = {}  # the cache of `tool_definitions.py`
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)  # the cache must not keep a tokenizer alive
        self._override = override
        self._sample_tools = [_TOOL] if has_tools else None
        self._findings: dict[object, bool] = {}
        self._image_samples: dict[str, str] = {}  # by role

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, override: str | None, tool_format: ToolFormat, has_tools: bool
    ) -> "ChatTemplate":
        """Returns the shared instance for the tokenizer's template, or for the `override` in its place.

        Requests with and without tools have an instance each, since tools change how some templates behave.
        """
        instances, key = _TEMPLATES.setdefault(tokenizer, {}), (override, tool_format, has_tools)
        return instances.get(key) or instances.setdefault(key, cls(tokenizer, *key))

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        variables: Mapping[str, Any],
        continues: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """Returns the prompt. Raises a 400 if the template refuses its input."""
        return self._tokenizer.render_chat(
            list(map(_with_text_as_part, messages)) if self._takes_only_parts else messages,
            template=self._override,
            tools=tools,
            continue_final_message=continues,
            add_generation_prompt=add_generation_prompt,
            variables=variables,
        )

    def render_question(self, variables: Mapping[str, Any], tool: Json | None = None) -> str:
        """Returns the prompt for one user message and at most one tool, or "" if the template refuses it."""
        return self._try_render(self._sample("U").messages, variables, [tool] if tool else None)

    def shows(self, shape: str) -> bool:
        """Returns whether the template renders a conversation of this shape whole, and its tools with it."""
        if shape not in self._findings:
            sample = self._sample(shape.removesuffix(">"))
            self._findings[shape] = self._shows(sample, continues=shape.endswith(">"))
        return self._findings[shape]

    def shows_name(self, role: str) -> bool:
        """Returns whether the template shows the `name` of a message with this role."""
        if ("name", role) not in self._findings:
            messages = self._sample(_SHAPE_WITH_ROLE[role]).messages
            next(each for each in messages if each["role"] == role)["name"] = _EXTRA_SENTINEL
            self._findings["name", role] = _EXTRA_SENTINEL in self._try_render(messages)
        return self._findings["name", role]

    def shows_image(self, role: str, placeholder: str) -> bool:
        """Returns whether the template writes the placeholder for an image part in a message of this role."""
        prompt = self._render_image(role)
        return prompt.count(placeholder) == 1 and all(each in prompt for each in _AROUND_IMAGE)

    def text_around_image(self, placeholder: str) -> tuple[str, str]:
        """Returns what the template writes before and after the placeholder of a user's image."""
        between = self._render_image("user").partition(_AROUND_IMAGE[0])[2].rpartition(_AROUND_IMAGE[1])[0]
        before, found, after = between.partition(placeholder)
        return (before, after) if found else ("", "")

    def drops_inline_reasoning(self, opener: str, closer: str) -> bool:
        """Returns whether the template removes a reasoning section from the text of an earlier reply."""
        if (opener, closer) not in self._findings:
            messages, sentinels = self._sample("UAU")
            messages[1]["content"] = opener + _EXTRA_SENTINEL + closer + sentinels[1]
            prompt = self._try_render(messages)
            self._findings[opener, closer] = sentinels[1] in prompt and _EXTRA_SENTINEL not in prompt
        return self._findings[opener, closer]

    @cached_property
    def takes_object_arguments(self) -> bool:
        """Whether a call's arguments may be an object, and the template does not print it as Python would."""
        sample = self._sample("UC", text_arguments=False)
        return self._shows(sample) and "{'key'" not in self._try_render(sample.messages)

    @cached_property
    def takes_text_arguments(self) -> bool:
        return self._shows(self._sample("UC", text_arguments=True))

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template writes calls, and writes a later turn's call as it writes the first.

        DeepSeek-R1's template, for example, opens the section of calls only once in a conversation.
        """
        if not self.shows("UC"):
            return False
        messages = self._sample("UCTAUCTAU").messages
        prompt = self._try_render(messages)
        layouts = {
            re.sub(r"\d", "", prompt.partition(question["content"])[2].partition(_called_name(reply))[0])
            for question, reply in (messages[0:2], messages[4:6])
        }
        return len(layouts) == 1

    @cached_property
    def shows_call_ids(self) -> bool:
        """Whether the prompt has the id of a call both at the call and at its result."""
        messages = self._sample("UCT").messages
        return self._try_render(messages).count(messages[2]["tool_call_id"]) > 1

    @cached_property
    def call_prefix(self) -> str:
        """The text that the template writes between the start of a reply and the name of its first call."""
        messages = self._sample("UC").messages
        before_name = self._try_render(messages).partition(_called_name(messages[1]))[0]
        shared = os.path.commonprefix([before_name, self._try_render(messages[:1])])  # noqa: RUF071
        # Two different markers may begin with the same characters.
        return before_name[len(re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)) :]

    @cached_property
    def writes_text_before_results(self) -> bool:
        """Whether the text beside a call precedes the call's result. Gemma 4's template puts it last."""
        messages = self._sample("UBT").messages
        return messages[1]["content"] in self._try_render(messages).partition(messages[2]["content"])[0]

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template reads earlier reasoning, or None if it shows none."""
        shape = "UCT" if self.shows_calls else "UA"
        for key in ("reasoning_content", "thinking", "reasoning", REASONING_BLOCK):
            messages = self._sample(shape).messages
            add_reasoning(messages[1], key, _EXTRA_SENTINEL)
            prompt = self._try_render(messages, {"enable_thinking": True, "thinking": True})
            if (
                _EXTRA_SENTINEL in prompt
                and f"'{_EXTRA_SENTINEL}'" not in prompt
                and '"thinking"' not in prompt
            ):
                return key
        return None

    @cached_property
    def markers(self) -> frozenset[str]:
        """The markers that the template's source spells out, such as `</think>`."""
        return frozenset(re.findall(r"<[^<>\s]{2,40}>|\[/?[A-Z_]{2,40}\]", self.source))

    @cached_property
    def _shows_tool_names(self) -> bool:
        return _TOOL_NAME in self._try_render(self._sample("U").messages)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template loses a message's text unless it is in a list of parts, as LLaVA's does."""

        def shows(message: Json) -> bool:
            try:
                return _EXTRA_SENTINEL in self._tokenizer.render_chat([message], template=self._override)
            except ApiError:
                return False

        question = {"role": "user", "content": _EXTRA_SENTINEL}
        return "image" in self.source and not shows(question) and shows(_with_text_as_part(question))

    def _render_image(self, role: str) -> str:
        """Returns the prompt of a sample in which a message of this role has an image between two texts."""
        if role not in self._image_samples:
            messages = self._sample(
                "UCT" if role == "tool" and self.shows_calls else _SHAPE_WITH_ROLE[role]
            ).messages
            before, after = ({"type": "text", "text": each} for each in _AROUND_IMAGE)
            next(each for each in messages if each["role"] == role)["content"] = [
                before,
                {"type": "image"},
                after,
            ]
            self._image_samples[role] = self._try_render(messages)
        return self._image_samples[role]

    def _shows(self, sample: _Sample, continues: bool = False) -> bool:
        prompt = self._try_render(sample.messages, continues=continues)
        has_tools = _TOOL_NAME in prompt or not self._shows_tool_names
        return bool(prompt) and has_tools and all(sentinel in prompt for sentinel in sample.sentinels)

    def _try_render(
        self,
        messages: list[Json],
        variables: Mapping[str, Any] | None = None,
        tools: list[Json] | None = None,
        continues: bool = False,
    ) -> str:
        try:
            return self.render(messages, tools or self._sample_tools, variables or {}, continues)
        except ApiError:
            return ""

    def _sample(self, shape: str, text_arguments: bool | None = None) -> _Sample:
        """Builds a conversation of the shape. A tool message answers the oldest call without a result."""
        sample, unanswered, positions = _Sample([], []), list[str](), itertools.count(1001)

        def sentinel() -> str:
            sample.sentinels.append(str(FIRST_SENTINEL + len(sample.sentinels)))
            return sample.sentinels[-1]

        def call(has_arguments: bool) -> Json:
            name, value = f"f{sentinel()}", sentinel() if has_arguments else None
            is_text = not self.takes_object_arguments if text_arguments is None else text_arguments
            arguments = (f'{{"key": "{value}"}}' if is_text else {"key": value}) if value else {}
            unanswered.append(self.call_id(None, name, next(positions)))
            return {
                "type": "function",
                "function": {"name": name, "arguments": arguments},
                "id": unanswered[-1],
            }

        for letter in shape:
            role = _ROLES.get(letter.upper(), "assistant")
            message: Json = {"role": role, "content": sentinel() if letter in "SUATBX" else ""}
            if letter in _NUM_CALLS:
                message["tool_calls"] = [call(letter != "E") for _ in range(_NUM_CALLS[letter])]
            if letter in "RX":
                add_reasoning(message, self.reasoning_key, "Reasoning, which a template may drop.")
            if role == "tool":
                stray_id = self.call_id(None, "f", 1000)
                message["tool_call_id"] = unanswered.pop(0) if unanswered else stray_id
            sample.messages.append(message)
        return sample


def add_reasoning(message: Json, key: str | None, reasoning: str) -> None:
    """Puts reasoning into a template's message, for a template with that `reasoning_key`."""
    if key != REASONING_BLOCK:
        message[key or "reasoning_content"] = reasoning
    elif reasoning:
        blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        message["content"] = blocks


def _with_text_as_part(message: Json) -> Json:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _called_name(message: Json) -> str:
    return str(message["tool_calls"][0]["function"]["name"])
