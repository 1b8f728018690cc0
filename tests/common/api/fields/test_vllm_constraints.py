"""What the constraints in vLLM's `structured_outputs` allow, as llguidance follows them."""

import pytest

from support.grammar_checks import accepts, matcher_of
from support.servers.replies import COMPLETIONS, ask, assert_error

NESTED = {"properties": {"a": {"type": "array", "items": {"properties": {"b": {}}}}}}
SQL = """
?start: statement  // the rule `start` need not be first
statement: "SELECT " root ["," root] ' FROM ' NAME -> select
    | "DROP" "!"~2..3
root: NAME | DIGIT+
NAME: /[a-z_](\\w|\\.x)*/
DIGIT: "0".."9"
"""


@pytest.mark.parametrize(
    ("constraint", "allowed", "forbidden"),
    [
        ({"choice": ["a", "ab", "", 'é"\\\n', ".*"]}, ["a", "ab", "", 'é"\\\n', ".*"], ["b", "aab", "x"]),
        (
            {"grammar": SQL},
            ["SELECT a FROM b_1", "SELECT 12,a.x FROM _", "DROP!!!"],
            ["SELECT a,b,c FROM d", "SELECT a.y FROM b", "DROP!", "a"],
        ),
        ({"grammar": "pair: '(' pair ')' | 'it\\'s \"::=\"'"}, ['((it\'s "::="))'], ["(", "()"]),
        ({"grammar": '# a comment\nroot ::= "a: " [0-9]'}, ["a: 1"], ["a: "]),
        ({"json": NESTED}, ['{ "a": [{"b": 1, "c": 2}]}'], ['{"a":1}']),
        ({"json": NESTED, "disable_any_whitespace": True}, ['{"a":[{"b":" "}]}'], ['{"a": []}', "{ }"]),
        ({"json_object": True, "whitespace_pattern": "[\n ]?"}, ['{\n"a": 1}', "{}"], ["{  }", "{\t}"]),
        ({"json": NESTED, "disable_additional_properties": True}, ['{"a": [{"b": 1}]}'], ['{"a":[{"c":1}]}']),
    ],
)
def test_a_constraint_allows_exactly_its_texts(servers, constraint, allowed, forbidden):
    ask(servers.router, COMPLETIONS, {"prompt": "a", "structured_outputs": constraint})
    matcher = matcher_of(servers.engine.submits[0].sampling.grammar)
    assert [text for text in allowed + forbidden if accepts(matcher, text)] == allowed


def test_the_older_whitespace_pattern_applies_to_response_format(servers):
    body = {"prompt": "a", "response_format": {"type": "json_object"}, "guided_whitespace_pattern": ""}
    ask(servers.router, COMPLETIONS, body)
    matcher = matcher_of(servers.engine.submits[0].sampling.grammar)
    assert accepts(matcher, '{"a":1}') and not accepts(matcher, '{"a": 1}')


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "a"\n%ignore " "', "'%ignore"),
        ('start: "a"i', "unsupported syntax"),
        ("start: /a(?=b)/", "look-around"),
        ("start: /(/", "cannot be used"),
        ("start: missing", "'missing' is not defined"),
        ('"a"', "defines no rule"),
    ],
)
def test_unsupported_lark_is_refused_with_its_cause(servers, grammar, cause):
    result = servers.router.post(COMPLETIONS, {"prompt": "a", "guided_grammar": grammar})
    assert_error(result, 400, cause, "guided_grammar")
