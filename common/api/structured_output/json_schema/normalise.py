"""Reduces a JSON schema to the unions of `normal_form.py`, and decides which keywords cannot be enforced.

`to_lark.py` calls `normalise`. In strict mode, a keyword that cannot be enforced refuses the schema.
Otherwise it is skipped, which must only ever allow more values. So nothing that may have been skipped is
negated: `oneOf` becomes `anyOf`, and `not` is enforced only if it names nothing but types.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .document import TYPES, Node, type_names
from .formats import MAX_FORMAT_LENGTHS, format_regexes
from .normal_form import (
    Alternative,
    Arrays,
    Constants,
    DisjointnessProver,
    Objects,
    Union,
    contains,
    equality_key,
    possibly_overlapping,
    remove_empty_alternatives,
)
from .numbers import number_set
from .strings import (
    ANY_KEY,
    MAX_COUNT,
    UNESCAPED_KEY,
    Strings,
    enforceable_regex,
    finds_match,
    key_literal,
    split_keys,
)

_MAX_BRANCHES = 10_000  # of the product of several `anyOf`s that apply to one value
_MAX_LENIENT_BRANCHES = 1000
_MAX_LENIENT_COUNTING_RULES = 2000  # counting optional properties takes a rule for each property and count
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_EXPANDED = frozenset({*_REFERENCES, "allOf", "anyOf", "oneOf", "const", "enum", "not", "if", "then", "else"})
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The keywords that can mark a property or an item as evaluated from another subschema.
_EVALUATING = frozenset({*_REFERENCES, "allOf", "anyOf", "oneOf", "if", "contains", *_DEPENDENCIES})
_PATTERN_LIMITS = "look-around, back-references, word boundaries and long ambiguous repeats are not supported"


class _Branch(NamedTuple):
    """One way to fit a schema: a value must fit the keywords of these nodes, other than the `_EXPANDED`."""

    nodes: tuple[Node, ...] = ()
    scalars: tuple[Constants, ...] = ()  # from `const` and `enum`; the value must be in each
    one_of_choices: frozenset[tuple[Node, int]] = frozenset()  # its subschema in each `oneOf`


class _KeyRules(NamedTuple):
    """What one subschema says about the values of an object's keys, apart from its `properties`."""

    node: Node
    patterns: list[tuple[str, Node]]  # a regex, and the subschema for the keys that it matches
    additional: list[Node]  # the subschema for any other key, if there is one

    def subschemas(self, matched: frozenset[str], name: str | None = None) -> list[Node]:
        """Returns the subschemas for a key that matches these regexes."""
        found = [node for regex, node in self.patterns if regex in matched]
        if name is not None and name in self.node.keywords.get("properties", ()):
            found.insert(0, self.node.child("properties", name))
        return found or self.additional


def unenforceable(keyword: str, path: str, reason: str = "") -> ValueError:
    """Returns the error with which strict mode refuses a keyword."""
    because = f": {reason}" if reason else ""
    return ValueError(f"`{keyword}` at {path} cannot be enforced{because}. Remove it, or turn `strict` off")


def normalise(schema: dict[str, Any], strict: bool, only_objects: bool) -> Union:
    """Returns the values that fit the schema, which are never none. Raises ValueError to refuse the schema.

    If no value fits and the mode is not strict, a required property that contradicts itself may have any
    value. If that is not enough, only the schema's `type` is kept.
    """
    normaliser, root = _Normaliser(strict), Node(schema)
    objects = [Node({"type": "object"})] if only_objects else []
    if union := normaliser.build([root, *objects]):
        return union
    if strict:
        raise ValueError(
            f"no JSON {'object' if only_objects else 'value'} fits it{normaliser.describe_contradiction()}"
        )
    normaliser.free_contradictory_properties()
    return union or _Normaliser(strict).build(
        objects or [Node({"type": root.keywords.get("type", [*TYPES])})]
    )


class _Normaliser:
    """Builds one union for each set of subschemas that a value must fit at the same time."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._unions: dict[tuple[Node, ...], Union] = {}
        self._unbuilt: deque[tuple[Node, ...]] = deque()
        self._branches: dict[Node, list[_Branch]] = {}
        self._alternatives_by_nodes: dict[tuple[Node, ...], list[Alternative]] = {}
        self._key_rules: dict[Node, _KeyRules] = {}
        self._one_ofs: list[tuple[Union, list[tuple[_Branch, Alternative]]]] = []
        self._before_removal: dict[Union, list[Alternative]] = {}
        self._anything = self._union([])

    def build(self, nodes: list[Node]) -> Union:
        root = self._union(nodes)
        while self._unbuilt:
            key = self._unbuilt.popleft()
            branches = self._conjunction((node, "allOf", self._expand(node)) for node in key)
            found = [(branch, each) for branch in branches for each in self._alternatives(branch)]
            self._unions[key].alternatives = list(dict.fromkeys(each for _, each in found))
            if any(branch.one_of_choices for branch in branches):
                self._one_ofs.append((self._unions[key], found))
        self._before_removal = remove_empty_alternatives(list(self._unions.values()))
        for union, found in self._one_ofs:
            kept = set(union.alternatives)
            _check_one_of(
                [(branch, each) for branch, each in found if branch.one_of_choices and each in kept]
            )
        return root

    def describe_contradiction(self) -> str:
        """Names a required property that has no value, for the error about a schema that nothing fits."""
        empty = {objects.listed[name] for objects, name in self._contradictory_properties()}
        paths = [nodes[0].path for nodes, union in self._unions.items() if union in empty]
        return f", because none fits the required {paths[0]}" if paths else ""

    def free_contradictory_properties(self) -> None:
        for objects, name in list(self._contradictory_properties()):
            objects.listed[name] = self._anything
        for union, alternatives in self._before_removal.items():
            union.alternatives = alternatives
        remove_empty_alternatives(list(self._unions.values()))

    def _contradictory_properties(self) -> Iterator[tuple[Objects, str]]:
        for objects in itertools.chain.from_iterable(self._before_removal.values()):
            if isinstance(objects, Objects):
                for name in objects.required:
                    if not objects.listed[name] and objects.listed[name] not in self._before_removal:
                        yield objects, name

    def _skip(self, node: Node, keyword: str, reason: str = "") -> None:
        if self._strict:
            raise unenforceable(keyword, node.path, reason)

    def _union(self, nodes: Iterable[Node]) -> Union:
        """Returns the union for values that fit all the nodes. `build` fills it in later."""
        key = tuple(dict.fromkeys(node for node in nodes if node.keywords))
        if key not in self._unions:
            self._unions[key] = Union()
            self._unbuilt.append(key)
        return self._unions[key]

    def _expand(self, node: Node) -> list[_Branch]:
        """Expands the references, combinators and constants of a subschema into disjunctive normal form."""
        if node not in self._branches:
            self._branches[node] = []  # a subschema that only refers to itself describes no value
            factors = [(node, each, self._keyword_branches(node, each)) for each in node.keywords]
            if node.keywords.keys() - _EXPANDED:
                # Properties are generated in the order of the schema's text, also around an `allOf`.
                index = list(node.keywords).index("properties") if "properties" in node.keywords else 0
                factors.insert(index, (node, "properties", [_Branch((node,))]))
            self._branches[node] = self._conjunction(factors)
        return self._branches[node]

    def _keyword_branches(self, node: Node, keyword: str) -> list[_Branch]:
        """Returns the branches of one keyword. One empty branch allows every value."""
        if keyword in _REFERENCES:
            if target := node.target(keyword):
                return self._expand(target)
            self._skip(node, keyword, f"{node.keywords[keyword]!r:.100} names no one place in this schema")
        elif keyword == "allOf":
            return self._conjunction((node, keyword, self._expand(each)) for each in node.children(keyword))
        elif keyword in ("anyOf", "oneOf"):
            is_checked = keyword == "oneOf" and self._strict
            return [
                branch._replace(one_of_choices=branch.one_of_choices | {(node, index)})
                if is_checked
                else branch
                for index, child in enumerate(node.children(keyword))
                for branch in self._expand(child)
            ]
        elif keyword in ("const", "enum"):
            values = node.keywords[keyword]
            return list(_constant_branches([values] if keyword == "const" else values, node))
        elif keyword == "not":
            if (others := _other_types(node.child(keyword))) is not None:
                return [_Branch((Node({"type": others}, node.path),))] if others else []
            self._skip(node, keyword)
        elif keyword == "if" and node.keywords.keys() & {"then", "else"}:
            self._skip(node, keyword)
        return [_Branch()]

    def _conjunction(self, factors: Iterable[tuple[Node, str, list[_Branch]]]) -> list[_Branch]:
        """Returns every way to take one branch from each factor, which is a keyword of a node."""
        product, limit = [_Branch()], _MAX_BRANCHES if self._strict else _MAX_LENIENT_BRANCHES
        for node, keyword, branches in factors:
            if product == [_Branch()]:
                product = branches
            elif min(len(product), len(branches)) > 1 and len(product) * len(branches) > limit:
                self._skip(node, keyword, f"its subschemas combine in over {limit} ways")
            elif branches != [_Branch()]:
                product = list(
                    dict.fromkeys(
                        itertools.starmap(_intersect_branches, itertools.product(product, branches))
                    )
                )
        return product

    def _alternatives(self, branch: _Branch) -> list[Alternative]:
        types = TYPES.intersection(*(type_names(node.keywords) for node in branch.nodes))
        if not branch.scalars:
            if branch.nodes not in self._alternatives_by_nodes:
                self._alternatives_by_nodes[branch.nodes] = list(self._of_types(branch.nodes, types))
            return self._alternatives_by_nodes[branch.nodes]
        first, *others = branch.scalars
        needed = {"string"} if any(isinstance(each, str) for each in first.values) else set()
        allowed = list(
            self._of_types(branch.nodes, types & {"null", "boolean", "integer", "number", *needed})
        )
        values = {
            key: value
            for key, value in first.values.items()
            if all(key in each.values for each in others) and any(contains(each, value) for each in allowed)
        }
        return [Constants(values, "number" not in types)] if values else []

    def _of_types(self, nodes: tuple[Node, ...], types: frozenset[str]) -> Iterator[Alternative]:
        literals = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        if literals:
            yield Constants({value: value for value in literals})
        if "integer" in types:
            numbers = number_set([node.keywords for node in nodes], is_integer="number" not in types)
            yield from [] if numbers.is_empty else [numbers]
        if "string" in types and not (strings := self._strings(nodes)).is_empty:
            yield strings
        if "array" in types:
            yield self._arrays(nodes)
        if "object" in types:
            yield self._objects(nodes)

    def _strings(self, nodes: tuple[Node, ...]) -> Strings:
        strings = Strings((), *_count_range(nodes, "minLength", "maxLength"))
        for keyword, node in itertools.product(("format", "pattern"), nodes):
            if (text := node.keywords.get(keyword)) is None:
                continue
            if keyword == "format":
                regexes, reason = (
                    format_regexes(text, self._strict),
                    f"{text!r:.60} is not a supported format",
                )
                strings = replace(strings, most=min(strings.most, MAX_FORMAT_LENGTHS.get(text, MAX_COUNT)))
            else:
                regex = _regex(text, node, keyword)
                regexes, reason = [] if regex is None else [regex], _PATTERN_LIMITS
            narrowed = replace(strings, regexes=tuple(dict.fromkeys((*strings.regexes, *regexes))))
            if regexes and narrowed.is_enforceable:
                strings = narrowed
            else:
                self._skip(
                    node, keyword, "it is too complex beside the other keywords" if regexes else reason
                )
        return strings

    def _subschema_for_unlisted(self, node: Node, keyword: str, unevaluated: str) -> list[Node]:
        """Returns the subschema, if any, for the items or properties that the node does not list."""
        if keyword in node.keywords:
            return [node.child(keyword)]
        if unevaluated not in node.keywords or not node.child(unevaluated).keywords:
            return []
        if evaluating := sorted(node.keywords.keys() & _EVALUATING):
            self._skip(node, unevaluated, f"it depends on `{evaluating[0]}`")
            return []
        return [node.child(unevaluated)]

    def _arrays(self, nodes: tuple[Node, ...]) -> Arrays:
        least, most = _count_range(nodes, "minItems", "maxItems")
        layouts = []
        for node in nodes:
            if node.keywords.get("uniqueItems") and most > 1:
                self._skip(node, "uniqueItems")
            if "contains" in node.keywords:
                self._skip(node, "contains")
            is_old_tuple = isinstance(node.keywords.get("items"), list)  # the spelling before draft 2020-12
            prefix, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
            layouts.append(
                (node.children(prefix), self._subschema_for_unlisted(node, rest, "unevaluatedItems"))
            )
        num_listed = max((len(listed) for listed, _ in layouts), default=0)
        *first, further = (
            self._union(node for listed, rest in layouts for node in listed[index : index + 1] or rest)
            for index in range(num_listed + 1)
        )
        return Arrays(first, further, least, most)

    def _objects(self, nodes: tuple[Node, ...]) -> Objects:
        for node, keyword in itertools.product(nodes, _DEPENDENCIES):
            if node.keywords.get(keyword):
                self._skip(node, keyword)
        required = dict.fromkeys(name for node in nodes for name in node.keywords.get("required", ()))
        names = (
            dict.fromkeys(name for node in nodes for name in node.keywords.get("properties", ())) | required
        )
        rules = [self._rules_for_keys(node) for node in nodes]
        regexes = list(dict.fromkeys(regex for each in rules for regex, _ in each.patterns))
        allowed_names = self._property_names(nodes)

        def value(matched: frozenset[str], name: str | None = None) -> Union:
            return self._union(node for each in rules for node in each.subschemas(matched, name))

        listed = {
            name: value(frozenset(regex for regex in regexes if finds_match(regex, name)), name)
            if any(contains(each, name) for each in allowed_names)
            else Union()
            for name in names
        }
        others = []
        is_closed = not regexes and any(node.schema is False for each in rules for node in each.additional)
        if not is_closed and (keys := _unlisted_keys(allowed_names, names, bool(regexes))):
            if (parts := split_keys(keys, regexes)) is not None:
                others = [(part, value(matched)) for part, matched in parts]
            else:
                owner = next(each.node for each in rules if each.patterns)
                self._skip(owner, "patternProperties", "too many of its patterns can match the same key")
                widened = (
                    self._with_skipped_patterns(each.additional, [n for _, n in each.patterns])
                    for each in rules
                )
                others = [(keys, self._union(itertools.chain.from_iterable(widened)))]
        least, most = _count_range(nodes, "minProperties", "maxProperties")
        num_optional = len(names) - len(required)
        if not self._strict:
            max_counted = len(required) + max(1, _MAX_LENIENT_COUNTING_RULES // max(num_optional, 1))
            least = least if least <= max_counted else 0
            most = most if min(most, len(names)) <= max_counted else MAX_COUNT
        path = next((node.path for node in nodes if self._strict and "minProperties" in node.keywords), None)
        return Objects(listed, frozenset(required), others, least, most, path)

    def _rules_for_keys(self, node: Node) -> _KeyRules:
        if node not in self._key_rules:
            patterns, skipped = [], []
            for pattern in node.keywords.get("patternProperties", ()):
                child, regex = (
                    node.child("patternProperties", pattern),
                    _regex(pattern, node, "patternProperties"),
                )
                if regex is not None and Strings((regex,)).can_be_keys:
                    patterns.append((regex, child))
                else:
                    self._skip(node, "patternProperties", f"in {pattern!r:.60}, {_PATTERN_LIMITS}")
                    skipped.append(child)
            additional = self._subschema_for_unlisted(node, "additionalProperties", "unevaluatedProperties")
            self._key_rules[node] = _KeyRules(
                node, patterns, self._with_skipped_patterns(additional, skipped)
            )
        return self._key_rules[node]

    def _with_skipped_patterns(self, additional: list[Node], skipped: list[Node]) -> list[Node]:
        """Lets an additional key also have the values of skipped patterns, because it may match one."""
        if not (additional and skipped):
            return additional
        either = Node({"anyOf": [True]}, additional[0].path)
        self._branches[either] = [branch for each in skipped + additional for branch in self._expand(each)]
        return [either]

    def _property_names(self, nodes: tuple[Node, ...]) -> list[Alternative]:
        """Returns the strings and constants that every `propertyNames` allows."""
        owners = [node for node in nodes if "propertyNames" in node.keywords]
        if not owners:
            return [Strings()]
        children = [Node({"type": "string"}), *(node.child("propertyNames") for node in owners)]
        branches = self._conjunction((owners[0], "propertyNames", self._expand(each)) for each in children)
        found = [(branch, each) for branch in branches for each in self._alternatives(branch)]
        _check_one_of([(branch, each) for branch, each in found if branch.one_of_choices])
        if all(each.can_be_keys for _, each in found if isinstance(each, Strings)):
            return [each for _, each in found]
        self._skip(owners[0], "propertyNames", "its pattern may use only the flags i, s and u")
        return [Strings()]


def _intersect_branches(first: _Branch, second: _Branch) -> _Branch:
    """Returns the branch for the values that fit both branches."""
    nodes = tuple(dict.fromkeys(first.nodes + second.nodes))
    return _Branch(
        nodes,
        tuple(dict.fromkeys(first.scalars + second.scalars)),
        first.one_of_choices | second.one_of_choices,
    )


def _constant_branches(values: list[Any], node: Node) -> Iterator[_Branch]:
    """Yields one branch for the scalars of an `enum`, and one for each of its arrays and objects."""
    if scalars := {equality_key(each): each for each in values if not isinstance(each, dict | list)}:
        yield _Branch(scalars=(Constants(scalars),))
    for value in values:
        schema: dict[str, Any]
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        elif isinstance(value, dict):
            keys = {name: {"const": each} for name, each in value.items()}
            schema = {
                "type": "object",
                "properties": keys,
                "required": [*keys],
                "additionalProperties": False,
            }
        else:
            continue
        yield _Branch((Node(schema, node.path),))


def _other_types(node: Node) -> list[str] | None:
    """Returns the types of the values that do not fit a subschema, or None if types cannot express that."""
    if node.schema is False:
        return sorted(TYPES)
    types = type_names(node.keywords)
    if node.keywords.keys() - {"type"} or ("integer" in types and "number" not in types):
        return None
    return sorted(TYPES - types)


def _regex(pattern: str, node: Node, keyword: str) -> str | None:
    try:
        return enforceable_regex(pattern)
    except ValueError as error:
        raise ValueError(f"`{keyword}` at {node.path} is not a regular expression: {error}") from None


def _count_range(nodes: tuple[Node, ...], least: str, most: str) -> tuple[int, int]:
    """Returns the tightest bounds on a count. `MAX_COUNT` stands for no upper bound."""
    low = max((node.keywords.get(least, 0) for node in nodes), default=0)
    high = min((node.keywords.get(most, MAX_COUNT) for node in nodes), default=MAX_COUNT)
    return int(min(low, MAX_COUNT - 1)), int(min(high, MAX_COUNT))


def _unlisted_keys(allowed: list[Alternative], listed: Iterable[str], has_patterns: bool) -> str | None:
    """Returns the Lark terminal for the allowed keys that are not listed, or None if no key is allowed."""
    if Strings() in allowed:
        keys = UNESCAPED_KEY if has_patterns else ANY_KEY
    else:
        choices = [each.as_keys() for each in allowed if isinstance(each, Strings)]
        choices += [
            key_literal(n) for each in allowed if isinstance(each, Constants) for n in each.values.values()
        ]
        if not choices:
            return None
        keys = f"{UNESCAPED_KEY} & ({' | '.join(choices)})"
    return f"{keys} & ~({' | '.join(map(key_literal, listed))})" if listed else keys


def _check_one_of(found: list[tuple[_Branch, Alternative]]) -> None:
    """Raises ValueError unless the alternatives from different subschemas of a `oneOf` are disjoint."""
    prover = DisjointnessProver()
    for indices in possibly_overlapping([each for _, each in found]):
        (first, a), (second, b) = (found[index] for index in indices)
        one_of_choices = first.one_of_choices | second.one_of_choices
        if len(dict(one_of_choices)) < len(one_of_choices) and not prover.are_disjoint(a, b):
            path = min(node.path for node, index in one_of_choices if dict(one_of_choices)[node] != index)
            raise unenforceable(
                "oneOf", path, "a value may fit two of its subschemas, which `anyOf` would allow"
            )
