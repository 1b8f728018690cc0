"""Writes a tool's schema as a grammar in Lark (llguidance's syntax) for arguments that are not JSON.

Both writers extend the one for JSON, and work on the same normal form (`structured_output/json_schema/`).
They replace its keys and strings, which these formats write as raw text. A raw string cannot escape the tag
that closes it, so the grammar keeps that tag out of strings.

llguidance's lexer is greedy and does not backtrack. So the terminal for a string includes the closing tag, up
to the first added token in that tag, which no terminal can hold.

Only the sandbox process (`structured_output/sandbox_process.py`) calls this module.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from ...structured_output.json_schema.normal_form import Alternative, Arrays, Constants, Objects, Union
from ...structured_output.json_schema.normalise import normalise
from ...structured_output.json_schema.number_terminals import (
    NumberSet,
    nearest_multiples_expression,
    set_expression,
)
from ...structured_output.json_schema.strings import ANY_KEY, Strings, has_keys, key_literal
from ...structured_output.json_schema.to_lark import LarkWriter, ObjectSyntax, constant_terminal
from ...structured_output.lark import ANY_TEXT, literal, quoted
from .syntax import AFTER_GEMMA_STRING, GEMMA_QUOTE, ArgumentSyntax, XmlSyntax, endings_pattern
from .value_types import NUMBER_PATTERN, PYTHON_LITERALS, ArgumentTypes, ValueTypes, kind_of

# The keys that a model may invent. JSON escapes none of their characters, so they equal their JSON text.
_XML_KEY = r'/[^<>"\\\x00-\x1F\x7F]+/'
_GEMMA_KEY = r'/[^\s:,{}\[\]<"\\\x00-\x1F\x7F]+( [^\s:,{}\[\]<"\\\x00-\x1F\x7F]+)*/'
# The listed keys that the parser reads back without quotes. Gemma 4's template quotes none.
_BARE_GEMMA_KEY = re.compile(r'[^\s:,{}\[\]<"][^:}<]*(:[^,{}\[\]<"]*)?(?<!\s)')
# All bytes. llguidance sees at once that the complement of this is empty. With `(?s:.*)`, which is only valid
# UTF-8, it would try every length up to a string's `maxLength`, and run out of fuel.
_ANY_BYTES = "(~/[a&&b]/)"
_MAX_MIN_LENGTH = 2000  # llguidance searches for a shortest match, one character at a time
_EXTRA_DIGITS = 10  # see `set_expression`


def arguments_to_lark(schema: dict[str, Any], strict: bool, syntax: ArgumentSyntax) -> str:
    """Returns a Lark expression for the arguments that fit the schema. Raises ValueError to refuse it."""
    root = normalise(schema, strict, only_objects=True)
    if syntax.xml:
        return _XmlWriter(syntax, syntax.xml, strict, ArgumentTypes(schema)).write(root)
    return _GemmaWriter(syntax, strict).write(root)


class _RawTextWriter(LarkWriter):
    """Writes the terminals for raw strings.

    `closer` follows each string. The parser ends a string at any tag in `endings` that one of that tag's
    followers comes after. A constant may hold such a tag elsewhere, but other strings never hold the closer.
    """

    def __init__(
        self, syntax: ArgumentSyntax, strict: bool, closer: str, endings: dict[str, tuple[str, ...]]
    ) -> None:
        super().__init__()
        self._added_tokens, self._strict, self._closer = syntax.added_tokens, strict, closer
        self._endings = re.compile(endings_pattern(endings))
        others = {tag: followers for tag, followers in endings.items() if tag != closer.strip()}
        reserved = "|".join(filter(None, [re.escape(closer.strip()), endings_pattern(others)]))
        self._reserved = f"({_ANY_BYTES} {_regex(reserved)} {_ANY_BYTES})"

    def _literal(self, text: str) -> str:
        return literal(text, self._added_tokens)

    def _with_closer(self, text: str) -> str:
        """Matches the text of a terminal, and then the closing tag."""
        closer = self._closer
        split = min((closer.find(each) for each in self._added_tokens if each in closer), default=len(closer))
        terminal = self._terminal(f"({text}) {quoted(closer[:split])}" if split else text)
        return f"{terminal} {self._literal(closer[split:])}".rstrip()

    def _raw_strings(self, strings: Strings, excluded: Sequence[str] = ()) -> list[str]:
        """Returns the terminal for the strings that match none of `excluded`, unless there are none."""
        if not strings.can_be_keys:
            if self._strict:
                raise ValueError("in this model's tool calls, a `pattern` may use only the flags i, s and u")
            strings = replace(strings, regexes=tuple(r for r in strings.regexes if Strings((r,)).can_be_keys))
        if strings.least > _MAX_MIN_LENGTH:
            if self._strict:
                raise ValueError(f"in this model's tool calls, `minLength` can be at most {_MAX_MIN_LENGTH}")
            strings = replace(strings, least=_MAX_MIN_LENGTH)
        limits = (f"~{self._terminal(each)}" for each in (self._reserved, *excluded))
        text = " & ".join([ANY_TEXT if strings == Strings() else strings.as_keys(), *limits])
        if strings.regexes and not has_keys(" & ~".join([strings.as_keys(), self._reserved, *excluded])):
            return []
        return [text]

    def _raw_constants(self, values: list[Any]) -> list[str]:
        return [quoted(each) for each in values if isinstance(each, str) and not self._endings.search(each)]

    def _fallback_strings(self, alternatives: Sequence[Alternative]) -> list[str]:
        """Allows any string where the format can write none of the values. Strict mode raises instead."""
        if not self._strict:
            return self._raw_strings(Strings())
        keyword = "`const` or `enum`" if isinstance(alternatives[0], Constants) else "`pattern`"
        raise ValueError(
            f"a {keyword} cannot be enforced, because this model's tool calls can hold none of its strings, "
            f"such as one that contains {self._closer.strip()!r}. Change it, or turn `strict` off"
        )

    def _check_unwritable_key(self, name: str) -> None:
        if self._strict:
            raise ValueError(
                f"`properties` cannot be enforced, because this model's tool calls cannot hold the key "
                f"{name!r:.100}. Rename it, or turn `strict` off"
            )

    def _with_writable_keys(self, objects: Objects, any_key: str) -> Objects:
        """Narrows the unlisted keys to those that the format can write."""
        others = []
        for keys, value in objects.others:
            if keys.startswith(ANY_KEY):
                others.append((any_key + keys.removeprefix(ANY_KEY), value))
            elif value and has_keys(f"{keys} & {any_key}"):
                others.append((f"{keys} & {any_key}", value))
        return replace(objects, others=others)


class _GemmaWriter(_RawTextWriter):
    """Matches Gemma 4's arguments, which differ from JSON in their keys and strings at every level."""

    def __init__(self, syntax: ArgumentSyntax, strict: bool) -> None:
        super().__init__(syntax, strict, GEMMA_QUOTE, {GEMMA_QUOTE: AFTER_GEMMA_STRING})

    def _union_body(self, union: Union) -> str:
        texts, others = [], []
        for each in union.alternatives:
            if isinstance(each, Strings):
                texts += self._raw_strings(each)
            elif isinstance(each, Constants):
                texts += self._raw_constants(list(each.values.values()))
                others += _without_strings(each)
            else:
                others.append(each)
        choices = [super()._union_body(Union(others))] if others else []
        if texts or not others:
            choices.append(self._quoted(texts or self._fallback_strings(union.alternatives)))
        return " | ".join(choices)

    def _quoted(self, texts: list[str]) -> str:
        return f"{self._literal(GEMMA_QUOTE)} {self._with_closer(' | '.join(dict.fromkeys(texts)))}"

    def _object(self, objects: Objects, syntax: ObjectSyntax | None = None) -> str:
        """The template sorts keys without regard to case, so the model writes them in that order."""
        listed = {name: objects.listed[name] for name in sorted(objects.listed, key=str.lower)}
        return super()._object(self._with_writable_keys(replace(objects, listed=listed), _GEMMA_KEY))

    def _listed_member(self, name: str, value: Union) -> str:
        if _BARE_GEMMA_KEY.fullmatch(name):
            return f"{quoted(name)} COLON {self._union(value)}"
        if not (key := self._raw_constants([name])):
            self._check_unwritable_key(name)
            key = self._raw_strings(Strings())
        return f"{self._quoted(key)} COLON {self._union(value)}"

    def _unlisted_member(self, keys: str, value: Union) -> str:
        return f"{self._terminal(keys)} COLON {self._union(value)}"


class _XmlWriter(_RawTextWriter):
    """Matches a call's XML elements. Each holds a raw string, or JSON for any other value."""

    def __init__(self, syntax: ArgumentSyntax, xml: XmlSyntax, strict: bool, types: ArgumentTypes) -> None:
        endings = xml.value_endings | {xml.key_opener: ("",)}
        super().__init__(syntax, strict, xml.padding + xml.value_closer, endings)
        self._xml, self._types = xml, types

    def _start(self, root: Union) -> str:
        syntax = ObjectSyntax(self._listed_element, self._unlisted_element, "", "", "", '""')
        branches = (
            self._with_all_listed_keys(each) for each in root.alternatives if isinstance(each, Objects)
        )
        return " | ".join(self._object(self._with_writable_keys(each, _XML_KEY), syntax) for each in branches)

    def _with_all_listed_keys(self, objects: Objects) -> Objects:
        """Lists the keys that other branches of the schema list, since the parser types a key by them all."""
        foreign = [key for key in self._types.listed_keys if key not in objects.listed]
        others = [(keys, value) for keys, value in objects.others if value]
        if not (foreign and others):
            return objects
        listed = {
            key: value
            for key in foreign
            for keys, value in others
            if has_keys(f"{keys} & {key_literal(key)}")
        }
        others = [(f"{keys} & ~({' | '.join(map(key_literal, foreign))})", value) for keys, value in others]
        return replace(objects, listed=objects.listed | listed, others=others)

    def _listed_element(self, name: str, value: Union) -> str:
        if not self._xml.can_hold_key(name):
            self._check_unwritable_key(name)
            return '""'
        return self._element(quoted(name), value, self._types.of(name))

    def _unlisted_element(self, keys: str, value: Union) -> str:
        if self._strict or not _is_unconstrained(value):
            return self._element(self._terminal(keys), value, self._types.of(None))
        # Most schemas allow further arguments of any type. Any text is one, which halves a tool's grammar.
        openers = dict.fromkeys(map(self._value_opener, (self._xml.string_opener, self._xml.json_opener)))
        text = self._with_closer(*self._raw_strings(Strings()))
        return self._element_rule(self._terminal(keys), [f"({' | '.join(openers)}) {text}"])

    def _element(self, key: str, value: Union, types: ValueTypes) -> str:
        """Matches one argument. `types` says how the parser will read its value."""
        xml = self._xml
        texts = self._string_values(value, types) if "string" in types else []
        json_values = self._json_values(value, types)
        if not (texts or json_values):
            texts = self._fallback_strings(value.alternatives)
        choices = [f"{self._value_opener(xml.json_opener)} {each}" for each in json_values]
        if texts:
            choices.append(f"{self._value_opener(xml.string_opener)} {self._with_closer(' | '.join(texts))}")
        return self._element_rule(key, choices)

    def _element_rule(self, key: str, values: list[str]) -> str:
        opener = self._rule(self._literal(self._xml.key_opener))
        return self._rule(f'{opener} {key} ({" | ".join(values)}) "\\n"?')

    def _value_opener(self, opener: str) -> str:
        """GLM-4.5 begins a new line between a key's tag and a value's, and GLM-4.7 does not."""
        xml = self._xml
        if opener.startswith("<"):
            return self._rule(f'{self._literal(xml.key_closer)} "\\n"? {self._literal(opener)}')
        return self._rule(self._literal(xml.key_closer + opener + xml.padding))

    def _string_values(self, value: Union, types: ValueTypes) -> list[str]:
        """Returns the terminals for the strings that the parser reads as strings."""
        is_declared, texts = self._xml.declares_types, []
        for each in value.alternatives:
            if isinstance(each, Strings):
                texts += self._raw_strings(each, [] if is_declared else self._non_string_texts(types))
            elif isinstance(each, Constants):
                values = [v for v in each.values.values() if is_declared or self._is_read_as_string(v, types)]
                texts += self._raw_constants(values)
        return list(dict.fromkeys(texts))

    def _is_read_as_string(self, value: Any, types: ValueTypes) -> bool:
        if not isinstance(value, str) or types.allows_container(value[:1]):
            return False
        return types.as_json(value, self._xml.python_literals) is None

    def _non_string_texts(self, types: ValueTypes) -> list[str]:
        """Returns terminals for the text that the parser may read as something other than a string."""
        words = {word: word for word in PYTHON_LITERALS.values()}
        words |= PYTHON_LITERALS if self._xml.python_literals else {}
        patterns = [text for text, word in words.items() if word in types]
        if types.has_numbers:
            patterns.append(NUMBER_PATTERN if "fraction" in types or types.numbers else "-?(0|[1-9][0-9]*)")
        containers = [f'("{bracket}" {_ANY_BYTES})' for bracket in "[{" if types.allows_container(bracket)]
        return [_regex("|".join(patterns)), *containers] if patterns else containers

    def _json_values(self, value: Union, types: ValueTypes) -> list[str]:
        """Matches the values that are not strings, each with the closing tag.

        In the lexer, a scalar competes with the strings that begin like it. So its terminal has the tag too.
        """
        is_ambiguous = "string" in types and not self._xml.declares_types
        scalars: list[str] = []
        others: list[Alternative] = []
        for each in _non_string_values(value, types):
            if isinstance(each, Constants):
                scalars += (constant_terminal(constant, each.is_integer) for constant in each.values.values())
            elif isinstance(each, NumberSet) and is_ambiguous:
                numbers = set_expression(each, self._terminal, _EXTRA_DIGITS)
                scalars.append(numbers or nearest_multiples_expression(each))
            else:
                others.append(each)
        if self._xml.python_literals:
            scalars += [quoted(python) for python, word in PYTHON_LITERALS.items() if quoted(word) in scalars]
        choices = [self._with_closer(" | ".join(dict.fromkeys(scalars)))] if scalars else []
        if others:
            union = value if others == value.alternatives else Union(others)
            choices.append(f"{self._union(union)} {self._literal(self._closer)}")
        return choices


def _non_string_values(value: Union, types: ValueTypes) -> list[Alternative]:
    """Returns the values other than strings that the parser reads back, which as a rule are all of them."""
    found: list[Alternative] = []
    for each in value.alternatives:
        if isinstance(each, Constants):
            kept = {key: constant for key, constant in each.values.items() if kind_of(constant) in types}
            found += _without_strings(replace(each, values=kept))
        elif isinstance(each, NumberSet) and "integer" in types:
            numbers = each if "fraction" in types else each.integers()
            found += [] if numbers.is_empty else [numbers]
        elif isinstance(each, Arrays | Objects) and types.allows_container(
            "[" if isinstance(each, Arrays) else "{"
        ):
            found.append(each)
    return found


def _is_unconstrained(value: Union) -> bool:
    """Recognises the union of an empty schema, whose arrays and objects hold that same union."""
    found = value.alternatives
    has_any_array = any(isinstance(each, Arrays) and each.rest is value for each in found)
    has_any_object = any(isinstance(each, Objects) and each.others == [(ANY_KEY, value)] for each in found)
    return has_any_array and has_any_object and Strings() in found and NumberSet() in found


def _without_strings(constants: Constants) -> list[Alternative]:
    values = {key: value for key, value in constants.values.items() if not isinstance(value, str)}
    return [replace(constants, values=values)] if values else []


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"
