"""Converts the `ebnf` field, which is in llama.cpp's GBNF syntax, to llguidance's Lark syntax.

It builds on llguidance's own GBNF parser, and corrects its handling of escapes, rule names and repeats. Only
the sandbox process may call `gbnf_to_lark`, because the conversion's time and memory have no bound.
"""

import re
from collections.abc import Iterator
from graphlib import TopologicalSorter

from llguidance import LLMatcher
from llguidance import gbnf_to_lark as ast

from .lark import quoted
from .pattern_cost import excess
from .repeats import Item, unambiguous_repeat

_MAX_REPEAT_COUNT = 2**31 - 2  # Lark reads the next integer as no limit
_SURROGATES = range(0xD800, 0xE000)
_LAST_CODE_POINT = 0x10FFFF
_SIMPLE_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {each: each for each in '"\\[]'}
_HEX_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_SURROGATE_PAIR = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")


class _Parser(ast.GrammarParser):
    """A GBNF parser that decodes literals and character classes to code points, and checks repeat counts.

    llguidance's parser copies their text unchanged into Lark or a regex, whose escapes and operators differ.
    """

    def _parse_literal(self, pos: ast.Position) -> tuple[ast.ASTNode, ast.Position]:
        characters, pos = [], pos.advance()
        while pos.current() != '"':
            code, end = _code_point(pos)
            if code in _SURROGATES:
                raise ast.GbnfToLarkError(pos, f"U+{code:04X} is half of a surrogate pair, and no character")
            characters.append(chr(code))
            pos = end
        return ast.LiteralNode(quoted("".join(characters))[1:-1]), pos.advance()

    def _parse_char_class(self, pos: ast.Position) -> tuple[ast.ASTNode, ast.Position]:
        is_negated = pos.peek(2) == "[^"
        ranges, pos = "", pos.advance(1 + is_negated)
        while pos.current() != "]":
            first, end = _code_point(pos)
            last = first
            if end.current() == "-" and end.peek(2) != "-]":
                last, end = _code_point(end.advance())
            if first > last:
                raise ast.GbnfToLarkError(pos, "the range ends before it begins")
            # A regex cannot name a surrogate, so an end that is one moves inwards. A range that spans them
            # stays whole: if it is split, llguidance's negation of it includes U+D7FF and U+E000.
            low = _SURROGATES.stop if first in _SURROGATES else first
            high = _SURROGATES.start - 1 if last in _SURROGATES else last
            if low <= high:
                ranges += _in_class(low) + (f"-{_in_class(high)}" if high > low else "")
            pos = end
        # The same holds for two ranges that meet at the surrogates, so a third one joins them.
        if all(_in_class(code) in ranges for code in (_SURROGATES.start - 1, _SURROGATES.stop)):
            ranges += f"{_in_class(_SURROGATES.start - 1)}-{_in_class(_SURROGATES.stop)}"
        if not ranges:
            ranges, is_negated = r"\s\S", not is_negated
        return ast.RegexNode(f"[{'^' * is_negated}{ranges}]"), pos.advance()

    def _parse_repetition(self, pos: ast.Position, nodes: list[ast.ASTNode]) -> ast.Position:
        end = super()._parse_repetition(pos, nodes)
        if end.pos > pos.pos and isinstance(repeat := nodes[-1], ast.RepetitionNode):
            if repeat.max_times is not None and repeat.max_times < repeat.min_times:
                raise ast.GbnfToLarkError(pos, "the repeat's upper count is below its lower count")
            if max(repeat.min_times, repeat.max_times or 0) > _MAX_REPEAT_COUNT:
                raise ast.GbnfToLarkError(pos, f"a repeat's count is over the limit of {_MAX_REPEAT_COUNT}")
        return end


def _code_point(pos: ast.Position) -> tuple[int, ast.Position]:
    """Decodes one character or escape, and returns it with the position after it."""
    if not pos.current():
        raise ast.GbnfToLarkError(pos, "the text ends inside a literal or a character class")
    if pos.current() != "\\":
        return ord(pos.current()), pos.advance()
    if simple := _SIMPLE_ESCAPES.get(pos.peek(2)[1:]):
        return ord(simple), pos.advance(2)
    if pair := _SURROGATE_PAIR.match(pos.text, pos.pos):
        return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")), pos.advance(len(pair[0]))
    escape = _HEX_ESCAPE.match(pos.text, pos.pos)
    if escape is None or (code := int(escape[0][2:], 16)) > _LAST_CODE_POINT:
        raise ast.GbnfToLarkError(pos, "Invalid escape sequence")
    return code, pos.advance(len(escape[0]))


def _in_class(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def gbnf_to_lark(text: str) -> str:
    """Returns the Lark grammar. Raises an exception that gives the reason if the GBNF is invalid."""
    rules = _Parser().parse(text)
    # The rules are renamed, because Lark reserves `start`, gives case a meaning, and does not allow `-`.
    names = {name: name if name == "root" else f"rule_{index}" for index, name in enumerate(rules)}
    for rule in rules.values():
        rule.name, rule.comment = names[rule.name], ""
        for reference in _references(rule):
            if reference.name not in names:
                raise ValueError(f"the rule {reference.name!r} is not defined")
            reference.name = names[reference.name]
    ast.resolve({rule.name: rule for rule in rules.values()})
    _check_cost({rule.name: rule for rule in rules.values()})
    # llguidance's lexer is greedy, so `[a-z]+ "x"` never matches if it is two lexemes. A grammar without
    # recursion is therefore written as a single lexeme, which llguidance compiles as one regex.
    single = re.sub(r"(?m)^start:", "start: WHOLE\nWHOLE:", _write_rules(rules, as_one_lexeme=True), count=1)
    failed, _ = LLMatcher.validate_grammar_with_warnings(single)
    return _write_rules(rules, as_one_lexeme=False) if failed else single


def _write_rules(rules: dict[str, ast.RuleNode], as_one_lexeme: bool) -> str:
    return "".join(
        f"{rule.name}: {_write(rule.alternatives, as_one_lexeme or rule.rule_is_terminal)}\n"
        for rule in rules.values()
    )


def _write(node: ast.ASTNode, in_lexeme: bool) -> str:
    if isinstance(node, ast.AlternativeNode):
        return " | ".join(_write(each, in_lexeme) for each in node.alternatives)
    if isinstance(node, ast.SequenceNode):
        parts = ((_write(each, in_lexeme), isinstance(each, ast.AlternativeNode)) for each in node.nodes)
        return " ".join(f"({text})" if is_choice else text for text, is_choice in parts) or '""'
    if not isinstance(node, ast.RepetitionNode):
        return str(node)
    if node.max_times == 0:  # Lark refuses a count of zero
        return '""'
    if in_lexeme and node.max_times is not None and node.max_times > 1:
        body = _items(node.node)
        if rewritten := unambiguous_repeat(body, node.min_times, node.max_times, " "):
            return rewritten
    inner = _write(node.node, in_lexeme)
    return str(Item(f"({inner})" if node.node.children() else inner, node.min_times, node.max_times))


def _items(node: ast.ASTNode) -> list[Item]:
    """Returns a repeat's body as items for `unambiguous_repeat`, with short rules written out in place."""
    if isinstance(node, ast.RuleRefNode) and node.target is not None and node.is_terminal():
        items = _items(node.target.alternatives)
        return items if len(items) <= 4 else [Item(str(node))]
    if isinstance(node, ast.SequenceNode):
        return [item for each in node.nodes for item in _items(each)]
    if isinstance(node, ast.RepetitionNode):
        return [Item(f"({_write(node.node, in_lexeme=False)})", node.min_times, node.max_times)]
    return [Item(f"({_write(node, in_lexeme=False)})")]


def _references(node: ast.ASTNode) -> Iterator[ast.RuleRefNode]:
    if isinstance(node, ast.RuleRefNode):
        yield node
    for child in node.children():
        yield from _references(child)


def _check_cost(rules: dict[str, ast.RuleNode]) -> None:
    """Applies the limit of `pattern_cost.py` to each rule, with the lexemes that it uses written out."""
    sizes: dict[str, tuple[int, int]] = {}

    def size(node: ast.ASTNode) -> tuple[int, int]:
        """Returns the number of optional parts and the length."""
        if isinstance(node, ast.RuleRefNode) and node.is_terminal():
            return sizes[str(node)]
        if not node.children():
            return 0, 1 + len(str(node)) // 16  # llguidance stores a literal in chunks
        optional, lengths = zip(*map(size, node.children()), strict=True)
        if isinstance(node, ast.AlternativeNode):
            return max(optional) + 1, max(lengths)
        return sum(optional) + isinstance(node, ast.RepetitionNode), sum(lengths)

    uses = {name: [str(each) for each in _references(rules[name]) if each.is_terminal()] for name in rules}
    for name in TopologicalSorter(uses).static_order():
        sizes[name] = size(rules[name])
        if reason := excess(*sizes[name]):
            raise ValueError(f"with its rules written out, {reason}")
