"""Decides from a tool's schema whether the raw text of an argument is a string or another JSON value.

Qwen3-Coder and GLM write the string "1" and the number 1 alike. `xml_parser.py` reads each value with the
`ValueTypes` of its key. `lark_writers.py` uses the same types to keep from a grammar's strings all text that
the parser would read as something else.

The parser runs on the event loop, and its schemas may never have been checked. So this module accepts any
JSON as a schema, runs none of a client's patterns, and bounds its work for one key.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any
from urllib.parse import unquote

import msgspec

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
NUMBER_PATTERN = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_NUMBER = re.compile(NUMBER_PATTERN)
_MAX_VISITS = 2000  # subschemas, for one key
_MAX_DEPTH = 64  # of references and combinators
_MAX_REFERENCE_CHARS = 512
_MAX_NUMBER_CONSTANTS = 64  # a longer `enum` counts as all numbers

# A kind of value is one of the names below, or one number. A "fraction" has a decimal point or an exponent.
Kind = str | Decimal
_KINDS_OF_TYPE = {
    "boolean": ("true", "false"),
    "number": ("integer", "fraction"),
    **{name: (name,) for name in ("null", "integer", "string", "array", "object")},
}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


@dataclass(frozen=True)
class ValueTypes:
    """The kinds of value that a schema may allow. Keywords such as `minimum` are not taken into account."""

    kinds: frozenset[Kind]

    def __contains__(self, kind: Kind) -> bool:
        if isinstance(kind, str) or kind in self.kinds:
            return kind in self.kinds
        return ("integer" if kind == kind.to_integral_value() else "fraction") in self.kinds

    def __and__(self, other: "ValueTypes") -> "ValueTypes":
        common = (kind for kind in self.kinds | other.kinds if kind in self and kind in other)
        return ValueTypes(frozenset(common))

    @property
    def numbers(self) -> list[Decimal]:
        """The numbers that `const` and `enum` list."""
        return sorted(kind for kind in self.kinds if isinstance(kind, Decimal))

    @property
    def has_numbers(self) -> bool:
        return "integer" in self or bool(self.numbers)

    def as_json(self, text: str, python_literals: bool) -> str | None:
        """Returns the JSON for a value's text, or None if the text is a string.

        Where a string is allowed, the text must be exactly a value of another allowed kind. Elsewhere any
        JSON is taken, so that the client sees what the model meant. Numbers keep their digits.
        """
        if "string" not in self:
            text = PYTHON_LITERALS.get(text.strip(), text.strip())
            return text if is_json(text) else None
        if python_literals:
            text = PYTHON_LITERALS.get(text, text)
        if text.startswith(("{", "[")):
            return text.rstrip() if self.allows_container(text[0]) and is_json(text) else None
        if number := _NUMBER.fullmatch(text):
            with contextlib.suppress(InvalidOperation):  # an exponent can be too large for a `Decimal`
                if ("fraction" if number[2] or number[3] else "integer") in self or Decimal(
                    text
                ) in self.kinds:
                    return text
        return text if text in PYTHON_LITERALS.values() and text in self else None

    def allows_container(self, bracket: str) -> bool:
        """Returns whether a value that begins with this character may be an array or an object."""
        return (bracket == "[" and "array" in self) or (bracket == "{" and "object" in self)


ANY_VALUE = ValueTypes(frozenset(kind for kinds in _KINDS_OF_TYPE.values() for kind in kinds))
ONLY_STRING = ValueTypes(frozenset({"string"}))
NOT_STRING = ValueTypes(ANY_VALUE.kinds - {"string"})

# Gets a subschema and the document that its `$ref`s point into. It returns None to restrict nothing.
_Visitor = Callable[[dict[str, Any], Any], ValueTypes | None]


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


class ArgumentTypes:
    """Finds the `ValueTypes` of each argument of one tool. They do not depend on the order of the lookups."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._by_key: dict[str | None, ValueTypes] = {}
        self._by_list: dict[int, ValueTypes] = {}  # the key is the `id` of an `enum` or a `type`
        self._num_visits = 0
        self.listed_keys: dict[str, None] = {}  # the keys in `properties`, over all branches of the schema
        self._listed_ids: set[int] = set()  # of the subschemas whose keys it has
        self._walk_root(self._list_keys)

    def of(self, key: str | None) -> ValueTypes:
        """Returns the types of an argument. None stands for any key that the schema does not list."""
        key = key if key in self.listed_keys else None
        if key not in self._by_key:
            self._by_key[key] = self._walk_root(lambda schema, base: self._member_types(schema, base, key))
        return self._by_key[key]

    def _walk_root(self, visit: _Visitor) -> ValueTypes:
        self._num_visits = 0
        try:
            return self._walk(self._schema, self._schema, visit, ()) or ANY_VALUE
        except OverflowError:
            return ANY_VALUE

    def _walk(self, schema: Any, base: Any, visit: _Visitor, enclosing: tuple[int, ...]) -> ValueTypes | None:
        """Combines what `visit` says of a schema and of those in its `$ref`, `allOf`, `anyOf` and `oneOf`."""
        self._num_visits += 1
        if self._num_visits > _MAX_VISITS or len(enclosing) > _MAX_DEPTH:
            raise OverflowError
        if schema is False or id(schema) in enclosing:
            return ValueTypes(frozenset())
        if not isinstance(schema, dict):
            return visit({}, base)
        base = schema if isinstance(schema.get("$id"), str) and schema["$id"][:1] != "#" else base

        def walk(subschema: Any) -> ValueTypes | None:
            return self._walk(subschema, base, visit, (*enclosing, id(schema)))

        factors = [visit(schema, base), *map(walk, _field(schema, "allOf", list))]
        if isinstance(reference := schema.get("$ref"), str):
            factors.append(walk(_follow_pointer(reference, base)))
        factors += (_union(map(walk, _field(schema, keyword, list))) for keyword in ("anyOf", "oneOf"))
        common = None
        for factor in filter(None, factors):
            common = factor & common if common else factor
        return common

    def _list_keys(self, schema: dict[str, Any], base: Any) -> None:
        if "properties" in schema and id(schema) not in self._listed_ids:
            self._listed_ids.add(id(schema))
            self.listed_keys |= dict.fromkeys(_field(schema, "properties", dict))

    def _member_types(self, schema: dict[str, Any], base: Any, key: str | None) -> ValueTypes | None:
        """An unlisted key may match any of `patternProperties`, so it gets the types of them all."""
        if key in (properties := _field(schema, "properties", dict)):
            subschemas = [properties[key]]
        else:
            subschemas = list(_field(schema, "patternProperties", dict).values())
            if (additional := schema.get("additionalProperties", True)) is not True:
                subschemas.append(additional)
        return _union(self._walk(each, base, self._types_from_keywords, ()) for each in subschemas)

    def _types_from_keywords(self, schema: dict[str, Any], base: Any) -> ValueTypes:
        types = ANY_VALUE
        if names := schema.get("type"):
            types = (
                self._cached(names, _types_of_names) if isinstance(names, list) else _types_of_names([names])
            )
        if "const" in schema:
            types &= _types_of_constants([schema["const"]])
        if isinstance(schema.get("enum"), list):
            types &= self._cached(schema["enum"], _types_of_constants)
        return ValueTypes(types.kinds | {"null"}) if schema.get("nullable") is True else types  # OpenAPI 3.0

    def _cached(self, items: list[Any], find: Callable[[list[Any]], ValueTypes]) -> ValueTypes:
        if id(items) not in self._by_list:
            self._by_list[id(items)] = find(items)
        return self._by_list[id(items)]


def _field(schema: dict[str, Any], keyword: str, expected: type) -> Any:
    """Returns a keyword's list or object, which is empty if the keyword is absent or malformed."""
    value = schema.get(keyword)
    return value if isinstance(value, expected) else expected()


def _union(options: Iterable[ValueTypes | None]) -> ValueTypes | None:
    known = [each.kinds for each in options if each]
    return _limit_listed_numbers(frozenset[Kind]().union(*known)) if known else None


def _limit_listed_numbers(kinds: frozenset[Kind]) -> ValueTypes:
    names = {kind for kind in kinds if isinstance(kind, str)}
    is_short = len(kinds) - len(names) <= _MAX_NUMBER_CONSTANTS
    return ValueTypes(kinds if is_short else frozenset(names | {"integer", "fraction"}))


def _types_of_names(names: list[Any]) -> ValueTypes:
    """Gemini's schemas have their types in capitals. An unknown type allows any value."""
    found = (_KINDS_OF_TYPE.get(name[:16].lower() if isinstance(name, str) else "") for name in names[:16])
    return ValueTypes(frozenset(kind for kinds in found for kind in kinds or ANY_VALUE.kinds))


def _types_of_constants(values: list[Any]) -> ValueTypes:
    """A long list is reduced to its Python types, which takes a small part of the time."""
    if len(values) <= _MAX_NUMBER_CONSTANTS:
        return ValueTypes(frozenset(map(kind_of, values)))
    return _types_of_names([_TYPE_NAMES.get(each, "number") for each in set(map(type, values))])


def kind_of(value: Any) -> Kind:
    if value is None or isinstance(value, bool):
        return PYTHON_LITERALS[str(value)]
    if isinstance(value, int | float | Decimal):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return number if number.is_finite() else "fraction"
    return "string" if isinstance(value, str) else "array" if isinstance(value, list) else "object"


def _follow_pointer(reference: str, base: Any) -> Any:
    """Returns the target of a `$ref` such as `#/$defs/a`. Any other reference allows every value."""
    if len(reference) > _MAX_REFERENCE_CHARS:
        return True
    first, *steps = unquote(reference).split("/")
    target = base if first == "#" else True
    for step in steps:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"), True)
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return True
    return target
