"""Any EBNF text is served or gets a 400, and a valid grammar means what it says."""

import os
import random

import pytest

from support.grammar_checks import accepts, matcher_of
from twostroke.common.api.errors import ApiError
from twostroke.common.api.structured_output.grammar import build_grammar, ebnf_constraint, regex_constraint

SEEDS = int(os.environ.get("FUZZ_SEEDS", "20"))
CHARACTERS = 'ab09 -^&~/\\"[]{}#.|\n\t\x00\x7f\x85\xe9\u2028\ud7ff\ue000\U0001f600\U0010ffff'
FRAGMENTS = [
    *'()[]{}|*+?"\\^-#.,\n\r\x00\xb2\u0663\u2028\U0001f600',
    *("::=", "root", "{0}", "{9,2}", "{99999999999}", "[]", "[^]", '""', "()", "%json", "start:", "<[1]>"),
    *(r"\x", r"\xff", r"\u12", r"\ud800", r"\udfff", r"\ud83d\ude00", r"\U00110000", r"\UFFFFFFFF", r"\d"),
]


def matcher_for(ebnf):
    return matcher_of(build_grammar(ebnf_constraint(ebnf, "ebnf"), None, {}))


@pytest.mark.parametrize(
    ("ebnf", "allowed", "refused"),
    [
        (r'root ::= "\ud83d\ude00"', "😀", "😁"),
        (r"root ::= [^\ud800-\udfff]{3}", "a\n😀", "ab"),
        (r"root ::= [\ud83d\ude00-\ud83d\ude4f]", "😁", "a"),
        (r"root ::= [\u0000-\ud900]", "\ud7ff", "\ue000"),
        (r'root ::= "\[\xe9\]"', "[é]", "é"),
        ("root ::= [a&&b~~+--]+", "a&b~,", "c"),
        ('root ::= ("a"+)? "b" "c"{0}', "aab", "a"),
    ],
)
def test_escapes_and_classes_mean_their_characters(ebnf, allowed, refused):
    matcher = matcher_for(ebnf)
    assert accepts(matcher, allowed) and not accepts(matcher, refused)


@pytest.mark.parametrize(
    "ranges", [r"\x80-\U0010ffff", r"\ud7ff-\ue000", r"\x80-\ud900\udc00-\uffff", r"\ud7ff\ue000"]
)
def test_a_negated_class_excludes_the_characters_on_both_sides_of_the_surrogates(ranges):
    plain, negated = matcher_for(f"root ::= [{ranges}]"), matcher_for(f"root ::= [^{ranges}]")
    for text, is_in_class in [("\ud7ff", True), ("\ue000", True), ("a", False)]:
        assert (accepts(plain, text), accepts(negated, text)) == (is_in_class, not is_in_class)


@pytest.mark.parametrize(
    ("make", "text", "reason"),
    [
        (ebnf_constraint, r'root ::= "\ud83d"', "surrogate"),
        (ebnf_constraint, r"root ::= [\ud800-\udfff]", "no text matches"),
        (ebnf_constraint, r'root ::= "\U00110000"', "escape"),
        (ebnf_constraint, "root ::= [z-a]", "range"),
        (ebnf_constraint, 'root ::= "a"{3,2}', "count"),
        (ebnf_constraint, 'root ::= "a\\', "escape"),
        (regex_constraint, r"\ud83d", "Unicode"),
        (regex_constraint, "(a+ ?){9,4}", "range"),
        (regex_constraint, "a?" * 1000, "Simplify"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_work_gets_a_400_with_the_reason(make, text, reason):
    with pytest.raises(ApiError, match=reason) as caught:
        build_grammar(make(text, "field"), None, {})
    assert caught.value.status == 400


def spelled(rng, character, special):
    code = ord(character)
    units = character.encode("utf-16-be").hex()
    forms = [f"\\U{code:08X}", "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))]
    forms += [f"\\x{code:02x}"] * (code < 256) + [character] * 3 * (character not in special)
    return rng.choice(forms)


def random_expression(rng, depth, rules):
    """Returns EBNF and one text that it matches. Any rules that it names are added to `rules`."""
    kind = rng.choice(["literal", "class"] + ["sequence", "choice", "repeat", "rule"] * depth)
    if kind == "literal":
        text = "".join(rng.choices(CHARACTERS, k=rng.randrange(4)))
        return '"' + "".join(spelled(rng, each, '"\\') for each in text) + '"', text
    if kind == "class":
        low, member, high = sorted(rng.choices(CHARACTERS, k=3))
        return "[" + "-".join(spelled(rng, each, "]\\^-") for each in (low, high)) + "]", member
    ebnf, text = random_expression(rng, depth - 1, rules)
    if kind == "rule":
        rules.append(
            f"{(name := rng.choice(['r-', 'R_', 'é', '9']) + str(len(rules)))} ::= {ebnf} # a comment"
        )
        return name, text
    if kind == "repeat":
        repeat, count = rng.choice([("*", 0), ("+", 2), ("?", 1), ("{2}", 2), ("{1,}", 3), ("{1,5}", 5)])
        return f"({ebnf}){repeat}", text * count
    other, other_text = random_expression(rng, depth - 1, rules)
    return (f"({other} |\n {ebnf})", text) if kind == "choice" else (f"{ebnf} {other}", text + other_text)


def mutated(rng, ebnf):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(ebnf) + 1)
        ebnf = ebnf[:start] + rng.choice(["", *FRAGMENTS]) + ebnf[start + rng.choice([0, 0, 1, 4]) :]
    return ebnf


def test_random_grammars_match_their_texts_and_their_mutations_never_get_a_5xx():
    for seed in range(SEEDS):
        rng, rules = random.Random(seed), []
        root, text = random_expression(rng, 3, rules)
        ebnf = "\n".join([*rules, f"root ::= {root}"])
        assert accepts(matcher_for(ebnf), text), (seed, ebnf, text)
        for mutation in (mutated(rng, ebnf) for _ in range(3)):
            try:
                matcher_for(mutation)
            except ApiError as error:
                assert error.status == 400 and "limit of 128" not in str(error), (seed, mutation)
