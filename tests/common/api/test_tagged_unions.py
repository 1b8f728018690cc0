"""Tests that the body parser applies its rules to each variant of a tagged union separately."""

import json
from typing import Literal

import pytest

from twostroke.common.api.errors import ApiError
from twostroke.common.api.http.body import Fields, parse


class Note(Fields, tag_field="type", tag="note"):
    role: Literal["user"]
    text: str = ""

    implied_by = "role"
    without_effect = frozenset({"status"})


class Call(Fields, tag_field="type", tag="call"):
    name: str
    role: Literal["assistant"] = "assistant"


class Body(Fields):
    items: str | list[Note | Call]
    include: frozenset[Literal["a", "b"]] = frozenset()


def parsed(*items):
    return parse(json.dumps({"items": items}).encode(), Body).items


def test_nulls_ignored_fields_and_omitted_tags_follow_the_variant():
    items = parsed(
        {"role": "user", "status": "done", "text": None}, {"type": "call", "name": "f", "role": None}
    )
    assert items == [Note(role="user"), Call(name="f")]
    assert parsed({"type": None, "role": "user"}) == [Note(role="user")]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"type": "image"}, '`items[0].type` is "image", which is not supported; supported here: call, note'),
        ({"type": []}, "`items[0].type` must be a string; supported here: call, note"),
        ({"name": "f"}, "`items[0].type` is required; supported here: call, note"),
        ({"type": "call"}, "`items[0].name` is required"),
        (
            {"type": "call", "name": "f", "status": "done"},
            "`items[0].status` is not supported; supported here: name, role",
        ),
        ({"role": "tool"}, "`items[0].role` is invalid: Invalid enum value 'tool'; supported here: user"),
    ],
)
def test_errors_describe_the_variant(item, message):
    with pytest.raises(ApiError) as raised:
        parsed(item)
    assert str(raised.value) == message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"items": {"temperature": 20}}, "`items` is invalid: Expected `str | array`, got `object`"),
        (
            {"items": "", "include": ["c"]},
            "`include[0]` is invalid: Invalid enum value 'c'; supported here: a, b",
        ),
        (
            {"items": [{"role": "x - at `$.y"}]},
            "`items[0].role` is invalid: Invalid enum value 'x - at `$.y'; supported here: user",
        ),
        ({"items": "", "x` - at `$.y": 1}, "`x` - at `$.y` is not supported; supported here: include, items"),
    ],
)
def test_errors_name_the_field_at_fault(body, message):
    with pytest.raises(ApiError) as raised:
        parse(json.dumps(body).encode(), Body)
    assert str(raised.value) == message
