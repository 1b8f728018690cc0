"""Reads a JSON schema document: its drafts, the keywords of each subschema, and the targets of references.

`normalise.py` walks a document through its `Node`s. A subschema is checked only when it is reached, and
annotations such as `description` are never checked, because clients often send them in the wrong type.
A reference to another document is never fetched; only the drafts' own metaschemas are known.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from .numbers import is_number

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_LATEST_DRAFT = 2020
_DRAFT_URI = re.compile(r"https?://json-schema\.org/draft(?:-0([467])|/(2019|2020)-\d\d)/schema#?")
_LAST_DRAFT_WHERE_REF_HIDES_SIBLINGS = 7  # the keywords beside a `$ref` then have no effect


class _ExpectedValue(NamedTuple):
    """What the value of a keyword must be."""

    description: str
    fits: Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and (value > 2**64 or value == int(value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_type(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_names(names) and bool(names) and TYPES.issuperset(names)


_ANY = _ExpectedValue("a JSON value", lambda _: True)
_BOOLEAN = _ExpectedValue("true or false", lambda value: isinstance(value, bool))
_STRING = _ExpectedValue("a string", lambda value: isinstance(value, str))
_NUMBER = _ExpectedValue("a number", is_number)
_EXCLUSIVE_BOUND = _ExpectedValue(
    "a number", lambda value: is_number(value) or isinstance(value, bool)
)  # draft 4
_COUNT = _ExpectedValue("an integer that is not negative", _is_count)
_ARRAY = _ExpectedValue("an array", lambda value: isinstance(value, list))
_OBJECT = _ExpectedValue("an object", lambda value: isinstance(value, dict))
_SCHEMA = _ExpectedValue("a schema: an object, true or false", lambda value: isinstance(value, dict | bool))
_SCHEMA_LIST = _ExpectedValue("an array of schemas", _ARRAY.fits)
_SCHEMA_MAP = _ExpectedValue("an object of schemas", _OBJECT.fits)
_BRANCHES = _ExpectedValue(
    "an array of one or more schemas", lambda value: isinstance(value, list) and bool(value)
)
_ITEMS = _ExpectedValue(
    "a schema or an array of schemas", lambda value: isinstance(value, dict | bool | list)
)


class Keyword(NamedTuple):
    """A keyword that affects which instances are valid."""

    expected: _ExpectedValue
    instance_type: str | None = None  # the only type of instance that it restricts
    first_draft: int = 4


KEYWORDS = {
    "type": Keyword(_ExpectedValue(f"one or more of {', '.join(sorted(TYPES))}", _is_type)),
    "const": Keyword(_ANY),
    "enum": Keyword(_ARRAY),
    "$ref": Keyword(_STRING),
    "$recursiveRef": Keyword(_STRING, None, 2019),
    "$dynamicRef": Keyword(_STRING, None, 2020),
    "allOf": Keyword(_SCHEMA_LIST),
    "anyOf": Keyword(_BRANCHES),
    "oneOf": Keyword(_BRANCHES),
    "not": Keyword(_SCHEMA),
    "if": Keyword(_SCHEMA, None, 7),
    "then": Keyword(_SCHEMA, None, 7),
    "else": Keyword(_SCHEMA, None, 7),
    "minimum": Keyword(_NUMBER, "number"),
    "maximum": Keyword(_NUMBER, "number"),
    "exclusiveMinimum": Keyword(_EXCLUSIVE_BOUND, "number"),
    "exclusiveMaximum": Keyword(_EXCLUSIVE_BOUND, "number"),
    "multipleOf": Keyword(
        _ExpectedValue("a number above 0", lambda value: is_number(value) and value != 0), "number"
    ),
    "minLength": Keyword(_COUNT, "string"),
    "maxLength": Keyword(_COUNT, "string"),
    "pattern": Keyword(_STRING, "string"),
    "format": Keyword(_STRING, "string"),
    "items": Keyword(_ITEMS, "array"),
    "prefixItems": Keyword(_SCHEMA_LIST, "array", 2020),
    "additionalItems": Keyword(_SCHEMA, "array"),
    "unevaluatedItems": Keyword(_SCHEMA, "array", 2019),
    "minItems": Keyword(_COUNT, "array"),
    "maxItems": Keyword(_COUNT, "array"),
    "uniqueItems": Keyword(_BOOLEAN, "array"),
    "contains": Keyword(_SCHEMA, "array", 6),
    "properties": Keyword(_SCHEMA_MAP, "object"),
    "patternProperties": Keyword(_SCHEMA_MAP, "object"),
    "additionalProperties": Keyword(_SCHEMA, "object"),
    "unevaluatedProperties": Keyword(_SCHEMA, "object", 2019),
    "propertyNames": Keyword(_SCHEMA, "object", 6),
    "required": Keyword(_ExpectedValue("an array of strings", _is_names), "object"),
    "minProperties": Keyword(_COUNT, "object"),
    "maxProperties": Keyword(_COUNT, "object"),
    "dependencies": Keyword(_SCHEMA_MAP, "object"),
    "dependentRequired": Keyword(_OBJECT, "object", 2019),
    "dependentSchemas": Keyword(_SCHEMA_MAP, "object", 2019),
}
_EXPECTED_VALUES = {name: keyword.expected for name, keyword in KEYWORDS.items()}
_EXPECTED_VALUES |= {"$defs": _SCHEMA_MAP, "definitions": _SCHEMA_MAP}


def type_names(schema: dict[str, Any]) -> frozenset[str]:
    """Returns the types that a schema's valid `type` allows. `number` brings `integer` with it."""
    given = schema.get("type", TYPES)
    names = frozenset([given] if isinstance(given, str) else given)
    return names | {"integer"} if "number" in names else names


def _metaschema(uri: str) -> Any:
    """Returns the metaschema with this URI from the installed copies, or None."""
    if "//json-schema.org/" not in uri:
        return None
    from jsonschema_specifications import REGISTRY  # which takes 0.1 s, and few schemas need it

    return REGISTRY.contents(uri) if uri in REGISTRY else None


class Node:
    """One place in a document. Each place has one node, so nodes are compared by identity."""

    def __init__(self, schema: Any, step: str = "#", parent: "Node | None" = None) -> None:
        self.schema = schema
        self.depth: int = parent.depth + 1 if parent else 1
        self._step, self._parent = step, parent
        self._children: dict[str | int, Node] = {}
        self._root: Node = parent._root if parent else self
        self._draft: int = parent._draft if parent else _LATEST_DRAFT
        self._base_uri: str = parent._base_uri if parent else ""
        self._uris = [] if parent else [""]  # the names by which a reference can find this node
        if isinstance(schema, dict):
            self._read_identifiers()

    @property
    def path(self) -> str:
        """The JSON pointer to this place, for errors."""
        return self._parent.path + self._step if self._parent and self._step[0] == "/" else self._step

    def child(self, *keys: str | int) -> "Node":
        node = self
        for key in keys:
            if key not in node._children:
                step = str(key).replace("~", "~0").replace("/", "~1")
                node._children[key] = Node(node.schema[key], f"/{step}", node)
            node = node._children[key]
        return node

    def children(self, keyword: str) -> list["Node"]:
        """Returns the subschemas in a keyword's array, or none if the keyword is absent."""
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that restrict an instance here. Raises ValueError if one of them is malformed."""
        if isinstance(self.schema, bool):
            return {} if self.schema else {"enum": []}
        if not isinstance(self.schema, dict):
            raise ValueError(f"{self.path} must be {_SCHEMA.description}")
        if self._ref_hides_siblings:
            return {"$ref": self._checked("$ref")}
        if "type" in self.schema:
            self._checked("type")
        types = type_names(self.schema)
        applicable = {None, *types, *(["number"] if "integer" in types else [])}
        return {
            name: self._checked(name)
            for name in self.schema
            if (keyword := KEYWORDS.get(name))
            and keyword.instance_type in applicable
            and keyword.first_draft <= self._draft
        }

    def target(self, keyword: str) -> "Node | None":
        """Returns the subschema that a reference names, or None if the document does not settle that."""
        uri, fragment = self._resolve(self.keywords[keyword])
        index = self._root._index
        if uri not in index and (metaschema := _metaschema(uri)):
            Node(metaschema, f"{uri}#", self._root)._add_to(index)
        if fragment and not fragment.startswith("/"):
            found = index.get(f"{uri}#{fragment}")
        else:
            found = index[uri]._at_pointer(fragment) if uri in index else None
        if found is None or keyword == "$ref" or not isinstance(found.schema, dict):
            return found
        anchor = ("$dynamicAnchor", fragment) if keyword == "$dynamicRef" else ("$recursiveAnchor", True)
        same_anchor = {node for node in index.values() if anchor in node._anchors()}
        if found not in same_anchor or len(same_anchor) == 1:
            return found
        # The outermost resource with the anchor wins. Only the root's is outermost on every path to here.
        return next((node for node in same_anchor if node._base_uri == self._root._base_uri), None)

    @property
    def _ref_hides_siblings(self) -> bool:
        return "$ref" in self.schema and self._draft <= _LAST_DRAFT_WHERE_REF_HIDES_SIBLINGS

    def _checked(self, name: str) -> Any:
        value, expected = self.schema[name], KEYWORDS[name].expected
        if not expected.fits(value):
            raise ValueError(f"`{name}` at {self.path} must be {expected.description}, not {value!r:.60}")
        return value

    def _anchors(self) -> list[tuple[str, Any]]:
        names = ("$anchor", "$dynamicAnchor", "$recursiveAnchor")
        return [(name, self.schema[name]) for name in names if name in self.schema]

    def _read_identifiers(self) -> None:
        if isinstance(uri := self.schema.get("$schema"), str) and (draft := _DRAFT_URI.fullmatch(uri)):
            self._draft = int(draft[1] or draft[2])
        identifier = self.schema.get("id" if self._draft == 4 else "$id")
        anchors = [value for _, value in self._anchors() if isinstance(value, str)]
        if isinstance(identifier, str) and (self is self._root or not self._ref_hides_siblings):
            self._base_uri, fragment = self._resolve(identifier)
            self._uris += [] if identifier.startswith("#") else [self._base_uri]
            anchors += [fragment] if fragment else []
        self._uris += [f"{self._base_uri}#{anchor}" for anchor in anchors]

    def _resolve(self, reference: str) -> tuple[str, str]:
        """Returns the URI of the resource that a reference names, and the fragment."""
        uri, _, fragment = reference.partition("#")
        try:
            return urljoin(self._base_uri, uri), unquote(fragment)
        except ValueError:
            raise ValueError(f"{reference!r:.60} at {self.path} is not a URI") from None

    def _at_pointer(self, pointer: str) -> "Node | None":
        node = self
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node.schema, dict) and key in node.schema:
                node = node.child(key)
            elif isinstance(node.schema, list) and key.isdecimal() and int(key) < len(node.schema):
                node = node.child(int(key))
            else:
                return None
        return node

    @functools.cached_property
    def _index(self) -> dict[str, "Node"]:
        """The resources and anchors of the document by URI. Only the root has an index."""
        index: dict[str, Node] = {}
        self._add_to(index)
        return index

    def _add_to(self, index: dict[str, "Node"]) -> None:
        for node in self._subschemas():
            for uri in node._uris:
                index.setdefault(uri, node)

    def _subschemas(self) -> Iterator["Node"]:
        """Yields this node and the subschemas below it. It does not look inside `const` or `default`."""
        if not isinstance(self.schema, dict):
            return
        yield self
        for name, value in self.schema.items():
            expected = _EXPECTED_VALUES.get(name)
            if isinstance(value, list) and expected in (_SCHEMA_LIST, _BRANCHES, _ITEMS):
                children = [self.child(name, index) for index in range(len(value))]
            elif isinstance(value, dict) and expected is _SCHEMA_MAP:
                children = [self.child(name, key) for key in value]
            else:
                children = [self.child(name)] if expected in (_SCHEMA, _ITEMS) else []
            for child in children:
                yield from child._subschemas()
