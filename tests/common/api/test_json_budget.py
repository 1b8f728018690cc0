"""A request's body and the JSON inside its strings share one set of limits."""

import json
import random

import pytest

from support.servers.replies import CHAT, COMPLETIONS, GENERATE, assert_error
from twostroke.common.api.errors import ApiError
from twostroke.common.api.http import json_decoding
from twostroke.common.api.http.json_decoding import (
    MAX_CONTAINERS,
    MAX_FLOATS,
    MAX_NESTING,
    MAX_STRINGS,
    MAX_VALUES,
    MAX_VALUES_WITH_TOKEN_IDS,
    JsonBudget,
)


def holding(item, count):
    return '{"a":[' + ",".join([item] * count) + "]}"


def chat_with_calls(*arguments):
    calls = [{"id": "a", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [
        ("[]", MAX_CONTAINERS, MAX_CONTAINERS),
        ("1", MAX_VALUES + 2, MAX_VALUES),
        ("1.5", MAX_FLOATS + 2, MAX_FLOATS),
        ("9" * 4000, 1100, MAX_FLOATS),
    ],
    ids=["arrays", "integers", "floats", "long integers"],
)
def test_the_arguments_of_all_tool_calls_count_together(front, item, count, limit):
    half, param = holding(item, count // 2), "messages[1].tool_calls[1].function.arguments"
    assert_error(front.router.post(CHAT, chat_with_calls(half, half)), 400, f"limit of {limit}", param)


def test_arguments_are_limited_in_depth(front):
    body = chat_with_calls(holding("[" * MAX_NESTING + "]" * MAX_NESTING, 1))
    assert_error(front.router.post(CHAT, body), 400, f"{MAX_NESTING} levels", "messages[1].tool_calls")


@pytest.mark.parametrize("field", ["json_schema", "structural_tag"])
def test_schemas_in_strings_count_with_the_body(front, field):
    text = holding("[]", MAX_CONTAINERS // 4)
    body = {"text": ["a"] * 4, "sampling_params": [{field: text}] * 4}
    assert_error(front.router.post(GENERATE, body), 400, str(MAX_CONTAINERS), f"sampling_params[3].{field}")
    body = {"prompt": "a", "user": [[]] * (MAX_CONTAINERS * 3 // 4), field: text}
    assert_error(front.router.post(COMPLETIONS, body), 400, str(MAX_CONTAINERS), field)


def test_token_ids_have_a_higher_limit_than_other_values():
    ids = [1] * MAX_VALUES
    for prompt in (ids * 2, [ids, ids]):
        assert JsonBudget().parse_body(json.dumps({"prompt": prompt}).encode()) == {"prompt": prompt}
    for text, limit in (
        (json.dumps({"json_schema": {"enum": ids * 2}}), MAX_VALUES),
        (holding("1", MAX_VALUES_WITH_TOKEN_IDS + 2), MAX_VALUES_WITH_TOKEN_IDS),
        (holding('"ab"', MAX_STRINGS), MAX_STRINGS),
    ):
        with pytest.raises(ApiError, match=f"limit of {limit} "):
            JsonBudget().parse_body(text.encode())


def test_structure_counts_are_exact_wherever_a_slice_ends(monkeypatch):
    random_source = random.Random(0)
    for slice_chars in range(1, 12):
        strings = ["".join(random_source.choices('\\"[,:a', k=6)) for _ in range(20)]
        text = json.dumps([[each] for each in strings])
        monkeypatch.setattr(json_decoding, "_SLICE_CHARS", slice_chars)
        for name, count in (("MAX_CONTAINERS", 21), ("MAX_STRINGS", 20)):
            monkeypatch.setattr(json_decoding, name, count - 1)
            with pytest.raises(ApiError, match=f"limit of {count - 1} "):
                JsonBudget().count_structure(text)
            monkeypatch.setattr(json_decoding, name, count)
        JsonBudget().count_structure(text)
