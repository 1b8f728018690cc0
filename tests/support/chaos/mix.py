"""Seeded requests that use whatever a moved request has to carry along."""

import json
import random
import string
from typing import NamedTuple

from ..answers import ROUTES, body_of

_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "sizes": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 8},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
_OPENINGS = 6  # shared by many prompts, so that a page which was spoilt in a cache is read again


class Question(NamedTuple):
    route: str
    fields: dict
    stream: bool

    def body(self, **more):
        return body_of(self.route, **self.fields, **more)


def question(seed, number):
    rng = random.Random(f"{seed} {number}")
    opening = _text(random.Random(rng.randrange(_OPENINGS)), 100) if rng.random() < 0.4 else ""
    fields = {
        "prompt": opening + _text(rng, rng.choice([1, 30, 100, 250])),
        "max_tokens": rng.choice([1, 12, 24, 40, 80]),
        "seed": rng.getrandbits(31),
        "temperature": rng.choice([0, 0, 0.8, 1.2]),
    }
    features = (
        {"top_k": 40, "top_p": 0.9},
        {"presence_penalty": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"n": rng.choice([2, 3])},
        {"logprobs": 2},
        {"json_schema": json.dumps(_SCHEMA)},
        # Most span two tokens, so that a move can fall inside a match.
        {"stop": [_text(rng, 2) for _ in range(63)] + [_text(rng, 1)]},
    )
    for feature in features:
        if rng.random() < 0.25:
            fields |= feature
    return Question(rng.choice(ROUTES), fields, stream=rng.random() < 0.7)


def _text(rng, length):
    return "".join(rng.choices(string.ascii_letters + string.digits + " ", k=length))
