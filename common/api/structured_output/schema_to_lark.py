"""Compiles a JSON schema to Lark (llguidance's grammar syntax) if llguidance would round its numbers.

llguidance's own schema compiler offers no way to replace the pattern for one number, so this module compiles
the whole structure around the numbers, and `schema_numbers.py` the numbers themselves. Only strings are left
to llguidance, which also decides whether the schema is well formed and can be enforced.

Only the sandbox process may call `schema_to_lark`, because its time and memory have no bound.
"""

import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark
from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from .lark import JSON_SPACE, json_expression, quoted, scalar_expression
from .number_terminals import exact
from .regex_rewriting import search_as_full_match
from .schema_numbers import BOUNDS, COUNTS, byte_tokenizer, is_number, number_choices

if TYPE_CHECKING:
    from referencing._core import Resolver

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_MAX_COUNT = 2**31 - 2  # the most that Lark can repeat, and more than any context holds
_MEMBERS_PER_RULE = 12
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'
_UNESCAPED_STRING = r'/"[^"\\\x00-\x1F\x7F]*"/'


class _Node(NamedTuple):
    """A subschema, and the resolver for the `$ref`s in it."""

    schema: Any
    resolver: "Resolver[Any]"

    def child(self, schema: Any) -> "_Node":
        return _Node(schema, self.resolver)


def schema_to_lark(schema: dict[str, Any], strict: bool) -> str:
    """Returns a Lark expression for the JSON that fits the schema. Raises ValueError if it is invalid."""
    if error := _compile_error(json_expression(_without_numbers(schema), strict)):
        raise ValueError(error)
    return _Compiler(schema, strict).compile()


def _compile_error(expression: str) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
    return messages[0] if failed else None


def _without_numbers(value: Any) -> Any:
    """Returns a looser schema of the same structure, which holds no number that llguidance could fail on."""
    if isinstance(value, list):
        return [_without_numbers(each) for each in value]
    if not isinstance(value, dict):
        return 0 if is_number(value) else value
    kept = {}
    for key, each in value.items():
        if key in COUNTS and is_number(each):
            if each < 0 or (each < _MAX_COUNT and each != int(each)):
                kept[key] = -1  # llguidance refuses this, if the key is a keyword and not data
        elif not (is_number(each) and (key in BOUNDS or key == "multipleOf")):
            kept[key] = _without_numbers(each)
    return kept


class _Compiler:
    """Writes one Lark rule for each set of subschemas that a value must fit at the same time.

    Most methods return the name of a rule or a terminal, or None if no JSON value can fit.
    """

    def __init__(self, schema: dict[str, Any], strict: bool) -> None:
        self._strict = strict
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._root = _Node(schema, Registry[Any]().resolver_with_root(self._draft.create_resource(schema)))
        self._lines = [f"WS: /{JSON_SPACE}/", 'comma: WS? "," WS?', 'colon: WS? ":" WS?']
        self._names: dict[tuple[str, str], str] = {}
        # The key is the `id` of each subschema. The entry holds the nodes, so that no `id` is reused.
        self._values: dict[tuple[int, ...], tuple[str | None, list[_Node]]] = {}
        self._strings: dict[str, str | None] = {}

    def compile(self) -> str:
        if (start := self._value([self._root])) is None:
            raise ValueError("no JSON value fits it")
        return "%lark {\n" + "\n".join([f"start: {start}", *self._lines]) + "\n}"

    def _define(self, prefix: str, body: str) -> str:
        """Adds a definition to the grammar, unless it has an equal one, and returns its name."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def _rule(self, body: str) -> str:
        return self._define("r", body)

    def _terminal(self, body: str) -> str:
        return self._define("T", body)

    def _value(self, nodes: list[_Node]) -> str | None:
        """Returns the rule for a value that fits all the nodes."""
        nodes = list({id(node.schema): node for node in nodes if node.schema not in (True, {})}.values())
        key = tuple(id(node.schema) for node in nodes)
        if key not in self._values:
            name = f"value{len(self._values)}"
            self._values[key] = name, nodes  # a recursive schema refers to the rule before it is complete
            branches = _conjunction([self._branches(node, ()) for node in nodes])
            choices = dict.fromkeys(each for branch in branches for each in self._choices(branch) if each)
            self._lines.append(f"{name}: {' | '.join(choices) or '/[a&&b]/'}")  # that class is empty
            self._values[key] = name if choices else None, nodes
        return self._values[key][0]

    def _branches(self, node: _Node, enclosing: tuple[int, ...]) -> list[list[_Node]]:
        """Expands `$ref`, `allOf`, `anyOf`, `oneOf`, `const` and `enum` into disjunctive normal form.

        A value fits the node if it fits the remaining keywords of every node in one branch.
        """
        schema = node.schema
        if isinstance(schema, bool) or id(schema) in enclosing:
            return [[]] if schema is True else []
        enclosing += (id(schema),)
        if schema is not self._root.schema:
            node = _Node(schema, node.resolver.in_subresource(self._draft.create_resource(schema)))
        factors = [[[node]]]
        if "$ref" in schema:
            target = node.resolver.lookup(schema["$ref"])
            factors.append(self._branches(_Node(target.contents, target.resolver), enclosing))
        factors += (self._branches(node.child(each), enclosing) for each in schema.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):  # llguidance has refused a strict `oneOf` whose branches overlap
            if keyword in schema:
                options = (self._branches(node.child(each), enclosing) for each in schema[keyword])
                factors.append([branch for option in options for branch in option])
        for keyword in ("const", "enum"):
            if keyword in schema:
                values = [schema["const"]] if keyword == "const" else schema["enum"]
                factors.append([[node.child(each)] for each in _schemas_of_constants(values)])
        return _conjunction(factors)

    def _choices(self, branch: list[_Node]) -> Iterator[str | None]:
        """Yields an alternative for each JSON type that the branch allows."""
        schemas = [node.schema for node in branch]
        types, is_integer = set(_TYPES), False
        for given in (schema["type"] for schema in schemas if "type" in schema):
            names = {given} if isinstance(given, str) else set(given)
            is_integer |= "integer" in names and "number" not in names
            types &= names | ({"number"} if "integer" in names else set())
        constants = _common_constants(schemas)
        for kind, value in (("null", None), ("boolean", True), ("boolean", False)):
            if kind in types and (constants is None or any(each is value for each in constants)):
                yield quoted(json.dumps(value))
        if "number" in types:
            yield from number_choices(schemas, is_integer, constants, self._terminal, self._rule)
        if "string" in types:
            yield self._string(schemas, constants)
        if "array" in types and constants is None:
            yield self._array(branch)
        if "object" in types and constants is None:
            yield self._object(branch)

    def _string(self, schemas: list[Any], constants: list[Any] | None) -> str | None:
        parts: list[dict[str, Any]] = []
        for schema in schemas:
            part = {keyword: schema[keyword] for keyword in _STRING_KEYWORDS if keyword in schema}
            for keyword in part.keys() & COUNTS:
                part[keyword] = int(min(part[keyword], _MAX_COUNT))
            if part.get("maxLength") == _MAX_COUNT:
                del part["maxLength"]
            parts += [part] if part else []
        if constants is not None:
            if not (strings := [each for each in constants if isinstance(each, str)]):
                return None
            parts.append({"enum": strings})
        expression = scalar_expression(
            {"type": "string", "allOf": parts} if parts else {"type": "string"}, self._strict
        )
        if expression not in self._strings:
            is_empty = "Unsatisfiable" in (_compile_error(expression) or "")
            self._strings[expression] = None if is_empty else self._rule(expression)
        return self._strings[expression]

    def _array(self, branch: list[_Node]) -> str | None:
        least, most = _count_range(branch, "minItems", "maxItems")
        layouts = [(node, *_item_schemas(node.schema)) for node in branch]

        def item(index: int) -> str | None:
            return self._value([node.child([*prefix[index:], rest][0]) for node, prefix, rest in layouts])

        items: list[str] = []
        num_listed = max([1, *(len(prefix) for _, prefix, _ in layouts)])
        while len(items) < min(num_listed, most) and (rule := item(len(items))):
            items.append(rule)
        further = item(num_listed) if len(items) == num_listed < most else None
        if least > (most if further else len(items)):
            return None
        tail = _more(further, least - len(items), most - len(items)) if further else ""
        for index in range(len(items) - 1, max(least, 1) - 1, -1):
            tail = self._rule(f"(comma {items[index]} {tail})?")
        body = f"({' comma '.join(items[: max(least, 1)])} {tail} WS?){'' if least else '?'}" if items else ""
        return self._rule(f'"[" WS? {body} "]"')

    def _object(self, branch: list[_Node]) -> str | None:
        """Matches an object. As in llguidance, listed properties come in the schema's order, then others."""
        least, most = _count_range(branch, "minProperties", "maxProperties")
        required = dict.fromkeys(name for node in branch for name in node.schema.get("required", ()))
        listed = dict.fromkeys(name for node in branch for name in node.schema.get("properties", ()))
        names = listed | required
        members: list[tuple[str, bool]] = []
        for name in names:
            if value := self._value([each for node in branch for each in _property_nodes(node, name)]):
                members.append((f"{self._terminal(_string_literal(name))} colon {value}", name in required))
            elif name in required:
                return None
        other = self._other_member(branch, list(names))
        if other is None and most >= len(members):
            most = _MAX_COUNT

        # A run of required members is one step, which keeps the chain of rules short.
        steps: list[tuple[list[str], bool]] = []
        for is_required, run in itertools.groupby(members, lambda member: member[1]):
            texts = [text for text, _ in run]
            steps += [(texts, True)] if is_required else [([text], False) for text in texts]
        # `rests[count]` lists what may follow `count` members. All counts from `cap` up are alike.
        cap = min(len(members), max(least, 1) if most == _MAX_COUNT else most + 1)
        rests = [self._other_members(other, count, least, most) for count in range(cap + 1)]
        for texts, is_required in reversed(steps):
            later, rests = rests, []
            for count in range(cap + 1):
                after = self._any_of(later[min(count + len(texts), cap)])
                choices = [f"{'comma ' if count else ''}{' comma '.join(texts)} {after}"] if after else []
                skipped = [] if is_required else later[count]
                # llguidance's parser holds 2,000 items at once. An alternative takes one and a rule another,
                # so one rule holds the alternatives for several optional members.
                is_full = len(skipped) >= _MEMBERS_PER_RULE
                rests.append(choices + ([self._rule(" | ".join(skipped))] if is_full else skipped))
        body = self._any_of(rests[0])
        return body and self._rule(f'"{{" WS? {body}')

    def _any_of(self, choices: list[str]) -> str | None:
        return self._rule(" | ".join(choices)) if choices else None

    def _other_members(self, other: str | None, count: int, least: int, most: int) -> list[str]:
        """Matches the unlisted members and the closing brace, after `count` listed members."""
        choices = ['WS? "}"' if count else '"}"'] if least <= count <= most else []
        if other and count < most and least <= most:
            more = _more(other, least - count - 1, most - count - 1)
            choices.append(f'{"comma " if count else ""}{other} {more} WS? "}}"')
        return choices

    def _other_member(self, branch: list[_Node], names: list[str]) -> str | None:
        """Matches one member that no schema lists. llguidance has checked that no key fits two patterns."""
        patterns = dict.fromkeys(key for node in branch for key in node.schema.get("patternProperties", ()))
        keys = {pattern: _key_expression(pattern) for pattern in patterns}
        unlisted = _UNESCAPED_STRING if keys else _STRING
        if names:
            unlisted += f" & ~({' | '.join(map(_string_literal, names))})"
        choices = []
        for pattern in (*keys, None):
            if value := self._value([_unlisted_node(node, pattern) for node in branch]):
                terms = [f"~{each}" for each in keys.values()] if pattern is None else [keys[pattern]]
                choices.append(f"{self._terminal(' & '.join([unlisted, *terms]))} colon {value}")
        return self._any_of(choices)


def _conjunction(factors: list[list[list[_Node]]]) -> list[list[_Node]]:
    """Returns every way to pick one branch from each factor, as one combined branch."""
    return [list(itertools.chain(*branches)) for branches in itertools.product(*factors)]


class _Scalars(dict[str, Any]):
    """A schema that allows only the listed numbers, strings, booleans and null."""

    def __init__(self, values: list[Any]) -> None:
        self.values_allowed = values


def _schemas_of_constants(values: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields one schema for the scalars of an `enum`, and one for each of its arrays and objects."""
    if scalars := [value for value in values if not isinstance(value, dict | list)]:
        yield _Scalars(scalars)
    for value in values:
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            yield {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        elif isinstance(value, dict):
            keys = {name: {"const": each} for name, each in value.items()}
            yield {"type": "object", "properties": keys, "required": [*keys], "additionalProperties": False}


def _common_constants(schemas: list[Any]) -> list[Any] | None:
    """Returns the scalars that every `const` and `enum` allows, or None if the schemas have no such list."""

    def identity(value: Any) -> object:
        return ("number", exact(value)) if is_number(value) else value

    lists = [each.values_allowed for each in schemas if isinstance(each, _Scalars)]
    if not lists:
        return None
    allowed = [set(map(identity, other)) for other in lists[1:]]
    return [value for value in lists[0] if all(identity(value) in each for each in allowed)]


def _count_range(branch: list[_Node], least: str, most: str) -> tuple[int, int]:
    """Returns the tightest bounds on a count. `_MAX_COUNT` stands for no upper bound."""
    low = max((node.schema.get(least, 0) for node in branch), default=0)
    high = min((node.schema.get(most, _MAX_COUNT) for node in branch), default=_MAX_COUNT)
    return int(min(low, _MAX_COUNT - 1)), int(min(high, _MAX_COUNT))


def _more(rule: str, least: int, most: int) -> str:
    """Matches further items, each after a comma. A `most` near `_MAX_COUNT` stands for no upper bound."""
    upper = "" if most > _MAX_COUNT // 2 >= least else most
    return f"(comma {rule}){{{max(least, 0)},{upper}}}" if most else ""


def _item_schemas(schema: dict[str, Any]) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and the schema of all later ones."""
    if isinstance(schema.get("items"), list):  # the spelling before draft 2020-12
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _property_nodes(node: _Node, name: str) -> list[_Node]:
    """Returns the subschemas that apply to the property of this name."""
    schema = node.schema
    found = [schema["properties"][name]] if name in schema.get("properties", ()) else []
    for pattern, subschema in schema.get("patternProperties", {}).items():
        matcher = LLMatcher(byte_tokenizer(), f"start: KEY\nKEY: {_key_expression(pattern)}", log_level=0)
        if matcher.consume_tokens(list(f'"{name}"'.encode())) and matcher.is_accepting():
            found.append(subschema)
    return list(map(node.child, found)) or [_unlisted_node(node, None)]


def _unlisted_node(node: _Node, pattern: str | None) -> _Node:
    """Returns the subschema for an unlisted key that matches this pattern or, for None, no pattern."""
    additional = node.schema.get("additionalProperties", True)
    return node.child(node.schema.get("patternProperties", {}).get(pattern, additional))


def _key_expression(pattern: str) -> str:
    """Matches a quoted key in which the pattern finds a match."""
    return f'("\\"" /{regex_to_lark(search_as_full_match(pattern), "dw")}/ "\\"")'


def _string_literal(text: str) -> str:
    return quoted(json.dumps(text, ensure_ascii=False))
