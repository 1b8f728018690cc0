"""Compiles a JSON schema to llguidance's Lark dialect, for schemas whose numbers llguidance would get wrong.

llguidance's own compiler holds bounds and constants as float64, and `multipleOf` in 32 bits. It offers no way
to replace one number's pattern, so this module compiles the whole structure around the numbers. Only strings
are left to llguidance, which also judges whether the schema is well formed and can be enforced.

Only a trial may run `lark_of_schema`: its cost has no bound.
"""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from .lark import JSON_SPACE, json_expression, quoted
from .number_terminals import (
    Bound,
    NumberSet,
    constant_expression,
    exact,
    nearest_multiples_expression,
    set_expression,
)
from .regex_rewriting import search_as_full_match
from .schema_numbers import BOUNDS, COUNTS, MAX_PLAIN_INTEGER, is_number

if TYPE_CHECKING:
    from referencing._core import Resolver

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_MAX_COUNT = 2**31 - 2  # the most that Lark can repeat, and more than any context holds
_MAX_DIVISOR = 2**17  # up to here, llguidance can afford to visit every remainder
_EXTRA_DIGITS = (40, 10)  # how many more digits than the smallest multiple an automaton allows, best first
_LARGEST_BOUND = Decimal("1e5000")
_MEMBERS_PER_RULE = 12
_SEARCH_FUEL = 100_000
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'
_UNESCAPED_STRING = r'/"[^"\\\x00-\x1F\x7F]*"/'


class _Node(NamedTuple):
    """A subschema, and the resolver for the `$ref`s in it."""

    schema: Any
    resolver: "Resolver[Any]"

    def child(self, schema: Any) -> "_Node":
        return _Node(schema, self.resolver)


def lark_of_schema(schema: dict[str, Any], strict: bool) -> str:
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
                kept[key] = -1  # which llguidance refuses, if this is a keyword and not data
        elif not (is_number(each) and (key in BOUNDS or key == "multipleOf")):
            kept[key] = _without_numbers(each)
    return kept


class _Compiler:
    """Makes one rule for each set of subschemas that a value must fit at once. None stands for no value."""

    def __init__(self, schema: dict[str, Any], strict: bool) -> None:
        self._strict = strict
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._root = _Node(schema, Registry[Any]().resolver_with_root(self._draft.create_resource(schema)))
        self._lines = [f"WS: /{JSON_SPACE}/", 'comma: WS? "," WS?', 'colon: WS? ":" WS?']
        self._names: dict[tuple[str, str], str] = {}
        # By the identities of the subschemas, which the entry therefore keeps alive.
        self._values: dict[tuple[int, ...], tuple[str | None, list[_Node]]] = {}
        self._strings: dict[str, str | None] = {}

    def compile(self) -> str:
        if (start := self._value([self._root])) is None:
            raise ValueError("no JSON value fits it")
        return "%lark {\n" + "\n".join([f"start: {start}", *self._lines]) + "\n}"

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def _rule(self, body: str) -> str:
        return self._define("r", body)

    def _terminal(self, body: str) -> str:
        return self._define("T", body)

    def _value(self, nodes: list[_Node]) -> str | None:
        nodes = list({id(node.schema): node for node in nodes if node.schema not in (True, {})}.values())
        key = tuple(id(node.schema) for node in nodes)
        if key not in self._values:
            name = f"value{len(self._values)}"
            self._values[key] = name, nodes  # a recursive schema refers to the rule before it is complete
            branches = _conjunction([self._branches(node, ()) for node in nodes])
            choices = dict.fromkeys(
                choice for branch in branches for choice in self._choices(branch) if choice
            )
            self._lines.append(f"{name}: {' | '.join(choices) or '/[a&&b]/'}")
            self._values[key] = name if choices else None, nodes
        return self._values[key][0]

    def _branches(self, node: _Node, enclosing: tuple[int, ...]) -> list[list[_Node]]:
        """Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf`, `const` and `enum`.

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
        schemas = [node.schema for node in branch]
        types, is_integer = set(_TYPES), False
        for given in (schema["type"] for schema in schemas if "type" in schema):
            names = {given} if isinstance(given, str) else set(given)
            is_integer |= "integer" in names and "number" not in names
            types &= names | ({"number"} if "integer" in names else set())
        constants = _common_constants(schemas)
        for kind, literal, value in (
            ("null", "null", None),
            ("boolean", "true", True),
            ("boolean", "false", False),
        ):
            if kind in types and (constants is None or any(each is value for each in constants)):
                yield f'"{literal}"'
        if "number" in types:
            yield self._number(schemas, is_integer, constants)
        if "string" in types:
            yield self._string(schemas, constants)
        if "array" in types and constants is None:
            yield self._array(branch)
        if "object" in types and constants is None:
            yield self._object(branch)

    def _number(self, schemas: list[Any], is_integer: bool, constants: list[Any] | None) -> str | None:
        numbers = _number_set(schemas, is_integer)
        if constants is not None:
            fitting = (each for each in constants if is_number(each) and exact(each) in numbers)
            body = " | ".join(constant_expression(each, is_integer) for each in fitting)
            return self._terminal(body) if body else None
        if numbers.is_empty:
            return None
        # llguidance can search for the multiples of a large divisor only if they all have one sign.
        is_split = numbers.step is not None and numbers.step > _MAX_DIVISOR
        zero = Bound(Fraction(0))
        parts = [numbers.above(zero), numbers.below(zero)] if is_split else [numbers]
        return " | ".join(self._numbers_in(part) for part in parts if not part.is_empty)

    def _numbers_in(self, numbers: NumberSet) -> str:
        """Uses the first construction that can express the set. The later ones omit the larger multiples."""
        if (
            numbers.is_integer
            and numbers.step != 1
            and numbers.is_unbounded
            and (native := _native_multiples(numbers))
        ):
            return self._rule(native)
        # A dry run defines no terminals, so an automaton that proves too large leaves nothing in the grammar.
        digits = next((each for each in _EXTRA_DIGITS if set_expression(numbers, lambda _: "T", each)), None)
        automaton = digits and set_expression(numbers, self._terminal, digits)
        terminal = automaton or nearest_multiples_expression(numbers)
        native = None if digits == _EXTRA_DIGITS[0] else _native_multiples(numbers)
        return self._terminal(terminal) + (f" | {self._rule(native)}" if native else "")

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
        expression = _leaf({"type": "string", "allOf": parts} if parts else {"type": "string"}, self._strict)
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
        """Listed properties come in the schema's order, and any others after them, as in llguidance."""
        least, most = _count_range(branch, "minProperties", "maxProperties")
        required = dict.fromkeys(name for node in branch for name in node.schema.get("required", ()))
        names = (
            dict.fromkeys(name for node in branch for name in node.schema.get("properties", ())) | required
        )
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
                rests.append(
                    choices
                    + (skipped if len(skipped) < _MEMBERS_PER_RULE else [self._rule(" | ".join(skipped))])
                )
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
            schemas = (
                node.schema.get("patternProperties", {}).get(
                    pattern, node.schema.get("additionalProperties", True)
                )
                for node in branch
            )
            if value := self._value([node.child(each) for node, each in zip(branch, schemas, strict=True)]):
                terms = [f"~{each}" for each in keys.values()] if pattern is None else [keys[pattern]]
                choices.append(f"{self._terminal(' & '.join([unlisted, *terms]))} colon {value}")
        return self._any_of(choices)


def _conjunction(factors: list[list[list[_Node]]]) -> list[list[_Node]]:
    return [list(itertools.chain(*branches)) for branches in itertools.product(*factors)]


class _Scalars(dict[str, Any]):
    """A schema that allows only the listed numbers, strings, booleans and null."""

    def __init__(self, values: list[Any]) -> None:
        self.values_allowed = values


def _schemas_of_constants(values: list[Any]) -> Iterator[dict[str, Any]]:
    if scalars := [value for value in values if not isinstance(value, dict | list)]:
        yield _Scalars(scalars)
    for value in values:
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            yield {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        elif isinstance(value, dict):
            properties = {name: {"const": each} for name, each in value.items()}
            yield {
                "type": "object",
                "properties": properties,
                "required": [*value],
                "additionalProperties": False,
            }


def _common_constants(schemas: list[Any]) -> list[Any] | None:
    """Returns the scalars that every `const` and `enum` allows, or None if the schemas have no such list."""

    def identity(value: Any) -> object:
        return ("number", exact(value)) if is_number(value) else value

    lists = [each.values_allowed for each in schemas if isinstance(each, _Scalars)]
    if not lists:
        return None
    allowed = [set(map(identity, other)) for other in lists[1:]]
    return [value for value in lists[0] if all(identity(value) in each for each in allowed)]


def _with_writable_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """Tightens a bound such as a maximum of 1e999999, whose digits would take too long to write out."""
    return schema | {
        key: tighter(schema[key], limit)
        for keys, tighter, limit in (
            (("minimum", "exclusiveMinimum"), max, -_LARGEST_BOUND),
            (("maximum", "exclusiveMaximum"), min, _LARGEST_BOUND),
        )
        for key in keys
        if is_number(schema.get(key))
    }


def _number_set(schemas: list[Any], is_integer: bool) -> NumberSet:
    numbers = NumberSet().integers() if is_integer else NumberSet()
    for schema in map(_with_writable_bounds, schemas):
        for inclusive, exclusive, narrow in (
            ("minimum", "exclusiveMinimum", NumberSet.above),
            ("maximum", "exclusiveMaximum", NumberSet.below),
        ):
            if inclusive in schema:  # in draft 4, the exclusive keyword is a flag on this one
                numbers = narrow(numbers, Bound(exact(schema[inclusive]), schema.get(exclusive) is True))
            if is_number(schema.get(exclusive)):
                numbers = narrow(numbers, Bound(exact(schema[exclusive]), True))
        if "multipleOf" in schema:
            if not schema["multipleOf"]:
                raise ValueError("`multipleOf` must be greater than 0")
            numbers = numbers.multiples_of(abs(exact(schema["multipleOf"])))
    return numbers


@functools.cache
def _native_multiples(numbers: NumberSet) -> str | None:
    """Returns llguidance's own `multipleOf` for the set, or None if that would be wrong or too slow.

    llguidance's bounds are float64, so the expression omits any multiples beyond `MAX_PLAIN_INTEGER`.
    """
    assert numbers.step is not None
    step = Decimal(numbers.step.numerator) / numbers.step.denominator
    if step != numbers.step or len(f"{step:f}") > (10 if numbers.step.denominator == 1 else 8):
        return None
    divisor = int(f"{step:f}".replace(".", ""))
    # A remainder times ten must fit in 32 bits. Only for a power of two is the overflow harmless.
    if divisor > 2**32 // 10 and 2**31 % divisor:
        return None
    schema = {"type": "integer" if numbers.step.denominator == 1 else "number", "multipleOf": float(step)}
    bounds = {}
    if low := numbers.low:
        least = math.floor(low.value) + 1 if low.is_exclusive else math.ceil(low.value)
        bounds["minimum"] = max(least, -MAX_PLAIN_INTEGER)
    if high := numbers.high:
        most = math.ceil(high.value) - 1 if high.is_exclusive else math.floor(high.value)
        bounds["maximum"] = min(most, MAX_PLAIN_INTEGER)
    if any(abs(bound) > MAX_PLAIN_INTEGER for bound in bounds.values()):
        return None
    if divisor > _MAX_DIVISOR:
        # llguidance's fuel limits its search for a multiple only if zero is none, so test without zero first.
        nonzero = {key: bound or (1 if key == "minimum" else -1) for key, bound in bounds.items()}
        if (
            len(bounds) != 1
            or not numbers.is_unbounded
            or not _is_affordable(_leaf(schema | nonzero, strict=True))
        ):
            return None
    expression = _leaf(schema | bounds, strict=True)
    return expression if _is_affordable(expression) else None


def _is_affordable(expression: str) -> bool:
    """Writes a long number, since llguidance may search the remainders at every digit until its fuel ends."""
    limits = LLParserLimits(initial_lexer_fuel=_SEARCH_FUEL, step_lexer_fuel=_SEARCH_FUEL)
    matcher = LLMatcher(_byte_tokenizer(), f"start: {expression}", log_level=0, limits=limits)
    for _ in str(MAX_PLAIN_INTEGER):
        mask = matcher.compute_logit_bias()
        if digits := [digit for digit in b"123456789-0" if mask[digit]]:
            matcher.consume_token(digits[0])
    return not matcher.is_error()


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _leaf(schema: dict[str, Any], strict: bool) -> str:
    options = {"whitespace_flexible": False, "lenient": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def _count_range(branch: list[_Node], least: str, most: str) -> tuple[int, int]:
    """Returns the tightest bounds on a count. `_MAX_COUNT` stands for no upper bound."""
    low = max((node.schema.get(least, 0) for node in branch), default=0)
    high = min((node.schema.get(most, _MAX_COUNT) for node in branch), default=_MAX_COUNT)
    return int(min(low, _MAX_COUNT - 1)), int(min(high, _MAX_COUNT))


def _more(rule: str, least: int, most: int) -> str:
    """Matches further items, each after a comma. A `most` near `_MAX_COUNT` stands for no upper bound."""
    return (
        f"(comma {rule}){{{max(least, 0)},{'' if most > _MAX_COUNT // 2 >= least else most}}}" if most else ""
    )


def _item_schemas(schema: dict[str, Any]) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and the schema of all later ones."""
    if isinstance(schema.get("items"), list):  # the spelling before draft 2020-12
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _property_nodes(node: _Node, name: str) -> list[_Node]:
    schema = node.schema
    found = [schema["properties"][name]] if name in schema.get("properties", ()) else []
    for pattern, subschema in schema.get("patternProperties", {}).items():
        matcher = LLMatcher(_byte_tokenizer(), f"start: KEY\nKEY: {_key_expression(pattern)}", log_level=0)
        if matcher.consume_tokens(list(f'"{name}"'.encode())) and matcher.is_accepting():
            found.append(subschema)
    return [node.child(each) for each in found or [schema.get("additionalProperties", True)]]


def _key_expression(pattern: str) -> str:
    return f'("\\"" /{regex_to_lark(search_as_full_match(pattern), "dw")}/ "\\"")'


def _string_literal(text: str) -> str:
    return quoted(json.dumps(text, ensure_ascii=False))
