"""A word limit is rewritten so that llguidance can enforce it, and it still matches the same texts."""

import itertools
import json
import os
import random
import re

import pytest
from llguidance import LLMatcher

from support.grammar_checks import BYTES, accepts, matcher_of
from twostroke.common.api.errors import ApiError
from twostroke.common.api.structured_output.grammar import (
    build_grammar,
    ebnf_constraint,
    json_schema_constraint,
    regex_constraint,
)
from twostroke.common.api.structured_output.regex_rewriting import (
    search_as_full_match,
    with_unambiguous_repeats,
)

SEEDS = int(os.environ.get("FUZZ_SEEDS", "12"))
SHORT_TEXTS = ["".join(each) for length in range(7) for each in itertools.product("a ,", repeat=length)]


def words(count):
    return " ".join(itertools.islice(itertools.cycle(["extraordinarily", "long", "words"]), count))


def allows(constraint, text):
    """Returns whether the text is allowed. It computes a mask at every byte, which uses lexer fuel."""
    matcher = LLMatcher(BYTES, build_grammar(constraint, None, {}), log_level=0)
    for byte in text.encode():
        is_allowed = matcher.compute_logit_bias()[byte]
        assert not matcher.is_error(), matcher.get_error()[:100]
        if not is_allowed:
            return False
        matcher.consume_token(byte)
    return matcher.is_accepting()


@pytest.mark.parametrize(
    "pattern",
    [r"(\w{1,20} ?){1,200}", r"(\S+\s*){1,200}", r"(?:\s*\w+[,.]?){3,200}", r"((\w{2,30})\s*){0,200}"],
)
def test_a_word_limit_is_enforced_exactly(pattern):
    assert allows(regex_constraint(pattern, "regex"), words(200))
    assert not allows(regex_constraint(pattern, "regex"), words(201))
    anchored = json_schema_constraint({"type": "string", "pattern": f"^{pattern}$"}, "schema")
    assert allows(anchored, json.dumps(words(200))) and not allows(anchored, json.dumps(words(201)))
    assert allows(
        json_schema_constraint({"type": "string", "pattern": pattern}, "schema"), json.dumps(words(201))
    )


def test_a_word_limit_in_ebnf_is_enforced_exactly():
    constraint = ebnf_constraint('root ::= (word " "?){1,200}\nword ::= [a-z\u00c0-\u024f]{1,20}', "ebnf")
    assert allows(constraint, words(200)) and not allows(constraint, words(201))


@pytest.mark.parametrize("pattern", [r"(\w{1,20} ?){100}", r"(\w{1,20} |\w{1,20}){1,200}"])
def test_a_word_limit_that_llguidance_cannot_enforce_is_refused_before_generation(pattern):
    with pytest.raises(ApiError, match="a repeat inside a repeat") as caught:
        build_grammar(regex_constraint(pattern, "regex"), None, {})
    assert caught.value.status == 400


def test_a_constant_that_looks_like_a_pattern_is_left_alone():
    value = {"pattern": "(a+ ?){1,9}"}
    matcher = matcher_of(build_grammar(json_schema_constraint({"const": value}, "schema"), None, {}))
    assert accepts(matcher, json.dumps(value))


def random_word_limit(rng):
    def optional():
        return "".join(rng.choice(["", " ?", ",*", "[a,]?", "( ,)?"]) for _ in range(rng.randrange(2)))

    word = rng.choice(["a", "[a,]", "(a|, )", "."]) + rng.choice(
        ["+", "*", "{1,2}", "{0,2}", "{2,}", "{2,3}", "{2,5}", "{3,4}"]
    )
    counts = rng.choice(["0,4", "1,4", "2,4", "3,5"])
    group = f"({optional()}{word}{optional()}{optional()}){{{counts}}}"
    return rng.choice(["", "^", ","]) + group + rng.choice(["", "$", "a", "|,,"])


def test_rewriting_keeps_the_matches_of_random_patterns():
    num_rewritten = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        pattern = random_word_limit(rng)
        whole, search = (with_unambiguous_repeats(pattern, is_search) for is_search in (False, True))
        num_rewritten += len(whole) > len(pattern) + 10
        old, new = (matcher_of(f"start: /{each}/") for each in (pattern, whole))
        old_search, new_search = (
            matcher_of(f"start: /{search_as_full_match(each)}/") for each in (pattern, search)
        )
        for text in rng.sample(SHORT_TEXTS, 60) + ["".join(rng.choices("aaa ,", k=n)) for n in range(7, 20)]:
            assert accepts(old, text) == accepts(new, text), (pattern, text)
            assert accepts(old_search, text) == accepts(new_search, text), (pattern, text)
            if len(text) < 4:  # Python's regexes backtrack
                assert accepts(new_search, text) == bool(re.search(pattern, text)), (pattern, text)
    assert num_rewritten > SEEDS // 3
