"""Recognises the schemas for which llguidance's own compiler is exact, so that they need no conversion.

`../grammar.py` calls `plain_schema` in the API server, so it takes time in proportion to the schema's size.
It refuses nothing. A schema that is malformed, contradictory or merely unusual is just not plain.
"""

import re
from typing import Any

from .document import KEYWORDS, Node, type_names
from .numbers import MAX_PLAIN_INTEGER, is_plain, number_set
from .patterns import is_simple

_MAX_SUBSCHEMAS = 5000  # llguidance gives up after 50,000 steps, and a subschema takes up to 9
_MAX_PROPERTIES = 450  # of one object; llguidance's parser holds 2,000 items, 4 for each optional property
_MAX_COUNT = 10_000
_MAX_URI_CHARS = 1000  # the URI of each anchor repeats the root's
# llguidance follows `$ref`s by recursion. A chain passes each one once, so their summed depths bound it.
_MAX_REFERENCE_LEVELS = 1000  # about 1,900 levels overflow a stack of 8 MiB
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")  # it has two spellings in a key
_NUMBER_KEYWORDS = frozenset(name for name, keyword in KEYWORDS.items() if keyword.instance_type == "number")
_COUNT_PAIRS = (("minLength", "maxLength"), ("minItems", "maxItems"))
_KEYWORDS = _NUMBER_KEYWORDS.union(
    *_COUNT_PAIRS, ("type", "items", "properties", "required", "additionalProperties")
)
_SCALAR_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string"}


class _NotPlain(Exception):
    """The schema needs Twostroke's own compiler."""


def plain_schema(schema: dict[str, Any], only_objects: bool) -> dict[str, Any] | None:
    """Returns an equivalent schema for llguidance, without annotations, or None if it is not plain."""
    if any(isinstance(uri := schema.get(key), str) and len(uri) > _MAX_URI_CHARS for key in ("$id", "id")):
        return None
    try:
        copy = _Copier(Node(schema)).copy_document()
    except (_NotPlain, ValueError):
        return None
    if not only_objects or copy.get("type") == "object":
        return copy
    return None if copy.keys() & {"type", "$ref", "anyOf", "enum"} else copy | {"type": "object"}


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlain


class _Copier:
    """Copies the subschemas that the root can reach. Raises `_NotPlain` at the first that is not plain."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._num_subschemas = self._reference_levels = 0
        self._references: dict[str, str] = {}  # the copy's reference for each of the client's
        self._uncopied: list[tuple[str, Node]] = []

    def copy_document(self) -> dict[str, Any]:
        copy, definitions = self._copy(self._root), {}
        while self._uncopied:
            name, node = self._uncopied.pop()
            definitions[name] = self._copy(node)
        return copy | {"$defs": definitions} if definitions else copy

    def _copy(self, node: Node) -> dict[str, Any]:
        self._num_subschemas += 1
        _require(self._num_subschemas <= _MAX_SUBSCHEMAS)
        keywords = node.keywords
        if node is not self._root and isinstance(node.schema, dict):
            _require(not node.schema.keys() & {"$id", "id"})  # it would change what `#` means
        if keywords.keys() == {"$ref"}:
            return {"$ref": self._reference(node)}
        if keywords.keys() == {"anyOf"}:
            _require(len(keywords["anyOf"]) <= _MAX_SUBSCHEMAS)
            return {"anyOf": [self._copy(each) for each in node.children("anyOf")]}
        if keywords.keys() - {"type"} in ({"enum"}, {"const"}):
            return {"enum": _constants(keywords)}
        if keywords.keys() - {"type"} == {"pattern"} and is_simple(keywords["pattern"]):
            return keywords
        _require(keywords.keys() <= _KEYWORDS)
        _check_numbers(keywords)
        copy = dict(keywords)
        if "items" in keywords:
            copy["items"] = self._copy(node.child("items"))
        return copy | self._object_keywords(node)

    def _reference(self, node: Node) -> str:
        reference = node.keywords["$ref"]
        if reference not in self._references:
            _require(_REFERENCE.fullmatch(reference))
            target = self._root
            for key in reference.split("/")[1:]:
                _require(isinstance(target.schema, dict) and key in target.schema)
                target = target.child(key)
            _require("type" in target.keywords)  # without a type, it might be a loop that describes no value
            self._reference_levels += node.depth
            _require(self._reference_levels <= _MAX_REFERENCE_LEVELS)
            name = str(len(self._references))
            self._references[reference] = "#" if target is self._root else f"#/$defs/{name}"
            self._uncopied += [] if target is self._root else [(name, target)]
        return self._references[reference]

    def _object_keywords(self, node: Node) -> dict[str, Any]:
        keywords = node.keywords
        listed = keywords.get("properties", {})
        names = {*listed, *keywords.get("required", ())}
        _require(len(names) <= _MAX_PROPERTIES and not any(map(_CONTROL_CHARACTER.search, names)))
        copy: dict[str, Any] = {}
        if listed:
            copy["properties"] = {name: self._copy(node.child("properties", name)) for name in listed}
        if keywords.get("additionalProperties") is False:
            _require(len(names) == len(listed))
            return copy
        others = self._copy(node.child("additionalProperties")) if "additionalProperties" in keywords else {}
        if not names:
            return copy | ({"additionalProperties": others} if "additionalProperties" in keywords else {})
        # llguidance lets an additional key spell a listed name with an escape, as in "\u0061" for "a", and so
        # evade that property's schema. The keys of `patternProperties` cannot have such escapes.
        _require(not others)
        return copy | {"patternProperties": {"": {}}, "additionalProperties": False}


def _constants(keywords: dict[str, Any]) -> list[Any]:
    values: list[Any] = keywords["enum"] if "enum" in keywords else [keywords["const"]]
    types = type_names(keywords)
    _require(values and all(_SCALAR_TYPES.get(type(value)) in types for value in values))
    _require(all(abs(value) <= MAX_PLAIN_INTEGER for value in values if isinstance(value, int)))
    return values


def _check_numbers(keywords: dict[str, Any]) -> None:
    for pair in _COUNT_PAIRS:
        counts = [keywords[name] for name in pair if name in keywords]
        _require(
            all(type(each) is int and each <= _MAX_COUNT for each in counts) and counts == sorted(counts)
        )
    if given := [keywords[name] for name in keywords.keys() & _NUMBER_KEYWORDS]:
        _require(all(type(each) in (int, float) and abs(each) <= MAX_PLAIN_INTEGER for each in given))
        _require(all(each == int(each) for each in given))
        numbers = number_set([keywords], is_integer="number" not in type_names(keywords))
        _require(is_plain(numbers) and not numbers.is_empty)
