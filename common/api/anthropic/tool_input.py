"""Checks a tool call's arguments as they are generated, for the `tool_use` blocks of `output_blocks.py`.

On OpenAI's APIs the arguments are a string, which may hold any text. A `tool_use` block has an object
instead, and Anthropic's clients parse the partial JSON after every delta and raise an exception if it is
invalid. So only text that can still become a valid JSON object is passed on.
"""

import math
import re

from ..http.json_decoding import MAX_NESTING

# A reply must be accepted back, and in a request a block's `input` lies inside five objects and arrays.
MAX_INPUT_NESTING = MAX_NESTING - 5
MAX_NUMBER_CHARS = 1000

_SPACE = re.compile(r"[ \t\r\n]+")
_PLAIN_CHARACTERS = re.compile(r'[^"\\\x00-\x1f]+')
_ESCAPE = re.compile(
    r'\\(["\\/bfnrt]|u(?i:(?!d[89a-f])[0-9a-f]{4})|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_WORD = re.compile(r"[\w.+-]+")
_SCALAR = re.compile(r"true|false|null|(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")


class ToolInput:
    """An incremental JSON parser that passes its input on, up to the first error.

    Control characters inside a string, which models often leave unescaped, are escaped. The object's closing
    brace is held back until `finish`, so the text that was passed on is complete only if the call is valid.
    """

    def __init__(self) -> None:
        self._accepted: list[str] = []
        self._num_complete = 0  # this many accepted pieces end with a whole value or an opening bracket
        self._held = ""  # an escape sequence, number or literal that the next text may continue
        self._closers: list[str] = []  # of the open objects and arrays
        # The characters that may come next outside a string. `0` stands for a number or a literal.
        self._expected = "{"
        self._is_in_string = self._is_in_key = self._has_error = False

    @property
    def is_valid(self) -> bool:
        """Whether the text so far is one whole JSON object. A call with no arguments at all is valid too."""
        return not (self._has_error or self._closers)

    def add(self, text: str) -> str:
        """Returns the text that can be passed on now."""
        if self._has_error:
            return ""
        if self._is_in_string and not self._held and _PLAIN_CHARACTERS.fullmatch(text):
            self._accepted.append(text)
            return text
        text, self._held = self._held + text, ""
        first, position = len(self._accepted), 0
        while position < len(text) and not (self._held or self._has_error):
            position = (self._read_in_string if self._is_in_string else self._read_token)(text, position)
        return "".join(self._accepted[first:])

    def finish(self) -> str:
        """Returns the rest of the text to pass on, once the call has ended."""
        return "}" if self.is_valid and self._accepted else ""

    def object_json(self) -> str:
        """Returns a JSON object with the values that are complete, as a client reads the partial text."""
        text = "".join(self._accepted[: self._num_complete]) or "{"
        return text + ("".join(reversed(self._closers)) or "}")

    def _read_in_string(self, text: str, position: int) -> int:
        """Reads one run of characters, escape sequence or closing quote. Returns the position after it."""
        if match := _PLAIN_CHARACTERS.match(text, position) or _ESCAPE.match(text, position):
            self._accepted.append(match[0])
            return match.end()
        character = text[position]
        if character == '"':
            self._accepted.append(character)
            self._is_in_string = False
            if self._is_in_key:
                self._expected = ":"
            else:
                self._end_value()
        elif character != "\\":
            self._accepted.append(f"\\u{ord(character):04x}")
        elif len(text) - position < _LONGEST_ESCAPE:
            self._held = text[position:]
        else:
            self._has_error = True
        return position + 1

    def _read_token(self, text: str, position: int) -> int:
        """Reads white space, a punctuation mark or a scalar. Returns the position after it."""
        if space := _SPACE.match(text, position):
            if self._closers:
                self._accepted.append(space[0])
            return space.end()
        if "0" in self._expected and (word := _WORD.match(text, position)):
            self._read_scalar(word[0], may_continue=word.end() == len(text))
            return word.end()
        mark = text[position]
        if mark not in self._expected or (mark in "{[" and len(self._closers) == MAX_INPUT_NESTING):
            self._has_error = True
        else:
            self._read_mark(mark)
        return position + 1

    def _read_scalar(self, word: str, *, may_continue: bool) -> None:
        if len(word) > MAX_NUMBER_CHARS:
            self._has_error = True
        elif may_continue:
            self._held = word
        elif (match := _SCALAR.fullmatch(word)) and math.isfinite(float(match[1] or 0)):
            self._accepted.append(word)
            self._end_value()
        else:
            self._has_error = True

    def _read_mark(self, mark: str) -> None:
        if mark == "}" and len(self._closers) == 1:
            self._closers, self._expected, self._num_complete = [], "", len(self._accepted)
            return
        self._accepted.append(mark)
        if mark == '"':
            self._is_in_string, self._is_in_key = True, "0" not in self._expected
        elif mark in "{[":
            self._closers.append("}" if mark == "{" else "]")
            self._expected, self._num_complete = '"}' if mark == "{" else '"{[0]', len(self._accepted)
        elif mark in "}]":
            self._closers.pop()
            self._end_value()
        else:
            self._expected = '"' if mark == "," and self._closers[-1] == "}" else '"{[0'

    def _end_value(self) -> None:
        self._expected, self._num_complete = "," + self._closers[-1], len(self._accepted)
