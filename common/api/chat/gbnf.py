"""From GBNF to llguidance's Lark dialect. Only a trial may run this: its cost has no bound."""

import re
from collections.abc import Iterator
from graphlib import TopologicalSorter

from llguidance import LLMatcher
from llguidance import gbnf_to_lark as ast

from .pattern_cost import excess


class _Parser(ast.GrammarParser):
    def _parse_char(self, pos: ast.Position) -> tuple[str, ast.Position]:
        """llguidance drops the leading zeros of a Unicode escape, which then means something else."""
        text, end = super()._parse_char(pos)
        if text.startswith(("\\u", "\\U")):
            code = int(text[2:] or "0", 16)
            text = f"\\x{code:02x}" if code < 128 else chr(code)
        return text, end


def lark_of(text: str) -> str:
    rules = _Parser().parse(text)
    # Lark's names are fewer than GBNF's: `start` is taken, case has a meaning, and `-` is not allowed.
    names = {name: name if name == "root" else f"rule_{index}" for index, name in enumerate(rules)}
    for rule in rules.values():
        rule.name, rule.comment = names[rule.name], ""
        for reference in _references(rule):
            if reference.name not in names:
                raise ValueError(f"the rule {reference.name!r} is not defined")
            reference.name = names[reference.name]
    ast.resolve({rule.name: rule for rule in rules.values()})
    _check_cost({rule.name: rule for rule in rules.values()})
    lark = "".join(f"{rule}\n" for rule in rules.values())
    # The lexer is greedy, so `[a-z]+ "x"` never ends as two lexemes. Without recursion it can be one.
    single = re.sub(r"(?m)^start:", "start: WHOLE\nWHOLE:", lark, count=1)
    failed, _ = LLMatcher.validate_grammar_with_warnings(single)
    return lark if failed else single


def _references(node: ast.ASTNode) -> Iterator[ast.RuleRefNode]:
    if isinstance(node, ast.RuleRefNode):
        yield node
    for child in node.children():
        yield from _references(child)


def _check_cost(rules: dict[str, ast.RuleNode]) -> None:
    """The lexer writes out every rule without recursion wherever it is used."""
    sizes: dict[str, tuple[int, int]] = {}

    def size(node: ast.ASTNode) -> tuple[int, int]:
        """The optional parts and the length."""
        if isinstance(node, ast.RuleRefNode) and node.is_terminal():
            return sizes[str(node)]
        if not node.children():
            return 0, 1 + len(str(node)) // 16  # literals are stored in pieces
        optional, lengths = zip(*map(size, node.children()), strict=True)
        if isinstance(node, ast.AlternativeNode):
            return max(optional) + 1, max(lengths)
        return sum(optional) + isinstance(node, ast.RepetitionNode), sum(lengths)

    uses = {name: [str(each) for each in _references(rules[name]) if each.is_terminal()] for name in rules}
    for name in TopologicalSorter(uses).static_order():
        sizes[name] = size(rules[name])
        if reason := excess(*sizes[name]):
            raise ValueError(f"with its rules written out, {reason}")
