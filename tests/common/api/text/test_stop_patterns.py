"""Stop patterns agree with Python's `re`, stay within their budget, and match skipped special tokens."""

import os
import random
import re

import pytest

from support.servers.replies import COMPLETIONS, GENERATE, ask, assert_error
from twostroke.common.api.errors import ApiError
from twostroke.common.api.text.stop_checker import (
    MAX_MATCH_CHARS,
    SearchBudget,
    StopChecker,
    StopPatterns,
    Stops,
)

SEEDS = int(os.environ.get("TWOSTROKE_TEST_SEEDS", 1000))
# The alphabet has a letter, a digit and a space beyond ASCII, and letters with unusual case folding.
ALPHABET = "aab \n\n1_Z[^`é日٣\u2003🦩İs\u017f\u212a"
ATOMS = [
    *map(re.escape, ALPHABET),
    *(r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", ".", "[^a]", "[a-z]", r"[^\W\d]", r"[\s1]", r"[^\s\S]", "i"),
]
ASSERTIONS = [r"\b", r"\B", "^", "$", r"\A", r"\Z"]
REPEATS = ["*", "+", "?", "*?", "+?", "??", "{2}", "{,2}", "{1,3}?", "{2,}"]
GROUPS = ["(", "(?:", "(?i:", "(?s:", "(?m:", "(?-i:", "(?a:"]
MUTATIONS = [
    *"()[]{}|\\*+?-,\0",
    "(?=",
    "(?<!",
    r"\1",
    "(?P<n>",
    "(?>",
    "(?x)",
    "(?a)",
    "(?L)",
    "(?#",
    "{999}",
]
MUTATIONS += [
    r"\p{L}",
    r"\N{",
    r"\ud800",
    r"\U00110000",
    "{99999999999}",
    "[[:alpha:]]",
    "[[a]",
    "(?(1)",
    "(?!)",
]


def random_pattern(rng, depth=2):
    parts = []
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.15:
            parts.append(rng.choice(ASSERTIONS))
            continue
        part = rng.choice(ATOMS)
        if depth and rng.random() < 0.3:
            branches = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2))]
            part = f"{rng.choice(GROUPS)}{'|'.join(branches)})"
        parts.append(part + (rng.choice(REPEATS) if rng.random() < 0.35 else ""))
    return "".join(parts)


def checker_for(*patterns, keep=False):
    return StopChecker(Stops(patterns=StopPatterns.of(patterns, SearchBudget(), "stop_regex"), keep=keep))


def text_until_stop(checker, pieces):
    shown = ""
    for text, stop in map(checker.add, pieces):
        shown += text
        if stop:
            return shown
    raise AssertionError("no stop has matched")


def test_the_answer_stops_where_python_first_finds_a_match():
    matched = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        pattern, keep = rng.choice(["", "", "(?i)", "(?m)", "(?s)", "(?a)"]) + random_pattern(rng), seed % 2
        try:
            checker, seen, shown = checker_for(pattern, keep=keep), "", ""
        except ApiError as error:
            assert "matches the empty text" in str(error), pattern
            continue
        while len(seen) < 10:  # on longer texts, `re` takes exponential time for some of these patterns
            piece = "".join(rng.choices(ALPHABET, k=rng.randint(1, 3)))
            text, stop = checker.add(piece)
            seen, shown = seen + piece, shown + text
            if match := re.search(pattern, seen):
                assert (shown, stop) == (seen[: match.span()[keep]], pattern), (seed, pattern, seen)
                matched += 1
                break
            assert (shown + checker.held, stop) == (seen, None), (seed, pattern)
    assert matched > SEEDS / 5


@pytest.mark.filterwarnings("ignore:Possible.* set")  # pytest resets the filter that the server installs
def test_no_pattern_gets_a_server_error(front):
    front.engine.script = front.encode("ab 12\né<|start|>")
    statuses = set()
    for seed in range(SEEDS // 10):
        rng = random.Random(seed)
        pattern = random_pattern(rng)
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(pattern))
            pattern = pattern[:at] + rng.choice(MUTATIONS) + pattern[at:]
        status, reply = front.router.post(COMPLETIONS, {"prompt": "a", "stop_regex": pattern})
        assert status == 200 or (status, reply["param"]) == (400, "stop_regex"), (seed, pattern, reply)
        statuses.add(status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("pattern", "pieces", "released"),
    [
        (r"\d+;", ["a1", "2", "b"], ["a", "", "12b"]),
        (r"\bEND", ["éEN", " EN", "x"], ["éEN", " ", "ENx"]),
    ],
)
def test_text_is_held_only_while_it_could_begin_a_match(pattern, pieces, released):
    checker = checker_for(pattern)
    assert [checker.add(piece)[0] for piece in pieces] == released


def test_the_held_text_has_a_bounded_size():
    checker = checker_for("(?s).*END")
    for _ in range(300):
        checker.add("ten chars ")
    assert len(checker.held) == MAX_MATCH_CHARS


@pytest.mark.parametrize("pattern", ["(?:" * 24 + "ab" + ")+" * 24 + "c", "(ab|a|b)+c", "((ab)*)*c"])
def test_a_pattern_that_is_exponential_in_other_engines_is_served(front, pattern):
    front.engine.script = front.encode("x" + "ab" * 40 + "d" + "abc")
    [choice] = ask(front.router, COMPLETIONS, {"prompt": "a", "max_tokens": 99, "stop_regex": pattern})[
        "choices"
    ]
    assert (choice["text"], choice["matched_stop"]) == ("x" + "ab" * 40 + "d", pattern)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?<=a)b", "look-behind are not supported"),
        ("a(?!b)", "look-ahead"),
        (r"(a)\1", "back-references are not supported"),
        ("a++", "possessive"),
        ("[[:digit:]]", "POSIX"),
        (r"\p{L}", r"bad escape \p"),
        ("(?:" + "(a|bc)" * 40 + "){20000}", "longer than the limit of 1024"),
        ("(?:" + "(a|bc)" * 40 + "){1000}", "longer than the limit of 1024"),
        ("(?:" + "(a|bc)?" * 30 + "){1000}d", "over 8192 transitions"),
        ("a(){999999999}", "over 8192 transitions"),
        ([f".{{0,500}}{digit}" for digit in range(16)], "over 8192 transitions"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_pattern_that_cannot_be_run_is_refused_with_the_reason(front, pattern, cause):
    assert_error(
        front.router.post(COMPLETIONS, {"prompt": "a", "stop_regex": pattern}), 400, cause, "stop_regex"
    )


def test_the_prompts_of_a_request_share_one_size_limit(front):
    def post(patterns):
        params = [{"stop_regex": pattern, "max_new_tokens": 1} for pattern in patterns]
        return front.router.post(GENERATE, {"text": ["a"] * len(patterns), "sampling_params": params})

    assert post(["x.{0,2500}z"] * 3)[0] == 200
    assert_error(
        post(["x.{0,2500}z", "y.{0,2500}z"]), 400, "over 8192 transitions", "sampling_params[1].stop_regex"
    )


def test_a_costly_pattern_on_very_long_tokens_exhausts_the_budget():
    checker, rng = checker_for("[ab]*a[ab]{0,4000}c"), random.Random(0)
    with pytest.raises(ApiError, match="takes too long"):
        for _ in range(500):
            checker.add("".join(rng.choices("ab", k=128)))


def search_in_samples(patterns, num_samples, num_tokens):
    stops, rng = Stops(patterns=StopPatterns.of(patterns, SearchBudget(), "stop_regex")), random.Random(0)
    checkers = [StopChecker(stops) for _ in range(num_samples)]
    pieces = ["".join(rng.choices("abcxyz THE", k=4)) for _ in range(num_samples * num_tokens)]
    return [checkers[index % num_samples].add(piece)[1] for index, piece in enumerate(pieces)]


def test_many_samples_share_the_budget_so_that_one_step_stays_short():
    costly = ["(?s)(?:.?){126}Ω", "(?s)[a-m].{24}Ω"]
    assert not any(search_in_samples(costly, 16, 100))
    with pytest.raises(ApiError, match="fewer samples"):
        search_in_samples(costly, 128, 100)
    assert not any(search_in_samples([r"(?s).{0,300}THE END"], 128, 100))


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?s).{0,300}THE END",
        r"(?s).{1000}",
        r"[\s\S]{1000}",
        r"\w{1,20}( \w{1,20}){49}",
        r"(?s)e.{0,500}t.{0,500}THE END",
        r"(?s)a.{200}THE END|END",
        r"(?a)\bTHE\sEND\b",
        "END$\n",
        r"THE(|\s)+END",
    ],
)
def test_an_accepted_pattern_finds_its_match_in_a_long_answer(pattern):
    words = ["the", "committee", "published", "a", "long", "report", "on", "one", "day", "in", "spring"]
    pieces = [f" {word}" for word in random.Random(0).choices(words, k=500)] + [" THE", " END", "\n"]
    before, through = (text_until_stop(checker_for(pattern, keep=keep), pieces) for keep in (False, True))
    match = through.removeprefix(before)
    assert re.search(pattern, "".join(pieces))[0].startswith(match) and re.fullmatch(pattern, match)


@pytest.mark.parametrize(
    ("pattern", "length"), [("(?s).*END", MAX_MATCH_CHARS + 3), ("(?s)ten.*END", 1023), ("(?s)^ten.*END", 0)]
)
def test_a_match_begins_within_the_held_text(pattern, length):
    checker, pieces = checker_for(pattern), ["ten chars "] * 300 + ["END"]
    shown = "".join(checker.add(piece)[0] for piece in pieces)
    assert len("".join(pieces)) - len(shown) == length


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("script", "matched"), [("x or", "and|or"), ("x 12", r"\d\d"), ("x no", "(n)o+")])
def test_the_pattern_that_matched_is_reported(front, stream, script, matched):
    front.engine.script = front.encode(script)
    body = {"prompt": "a", "max_tokens": 8, "stop_regex": ["and|or", r"\d\d", "(n)o+"], "stop": "!"}
    [choice] = ask(front.router, COMPLETIONS, body, stream)["choices"]
    assert (choice["text"], choice["matched_stop"]) == ("x ", matched)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "matched"),
    [
        ({"stop": ["<|start|>"]}, "ab", "<|start|>"),
        ({"stop": "<|start|>", "no_stop_trim": True}, "ab", "<|start|>"),
        (
            {"stop": "<|start|>", "no_stop_trim": True, "skip_special_tokens": False},
            "ab<|start|>",
            "<|start|>",
        ),
        ({"stop": "b<|start|>c"}, "a", "b<|start|>c"),
        ({"stop": "b<|start|>c", "no_stop_trim": True}, "abc", "b<|start|>c"),
        ({"stop": "b<|"}, "a", "b<|"),
        ({"stop": "|>cd"}, "ab", "|>cd"),
        ({"stop": "<|start|>e"}, "abcd", "<|start|>e"),
        ({"stop": "bc"}, "a", "bc"),  # the client would see these two letters side by side
        ({"stop_regex": r"d<\|\w+\|>"}, "abc", r"d<\|\w+\|>"),
    ],
)
def test_a_stop_matches_a_special_token_that_the_text_skips(front, stream, fields, text, matched):
    front.engine.script = front.encode("ab<|start|>cd<|start|>ef")
    [choice] = ask(front.router, COMPLETIONS, {"prompt": "a", "max_tokens": 8} | fields, stream)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (text, "stop", matched)
