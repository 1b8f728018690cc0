"""Generates seeded requests that use every kind of state which a failover has to carry over."""

import json
import random
import string
from typing import NamedTuple

from ..servers.replies import ROUTES, body_of

_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "sizes": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 8},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
_NUM_PREFIXES = 6  # many prompts share each, so a corrupted page in a prefix cache is read again


class ChaosRequest(NamedTuple):
    route: str
    fields: dict
    stream: bool

    def body(self, **more):
        return body_of(self.route, **self.fields, **more)


def random_request(seed, number):
    """Returns the request with this number in the seed's sequence."""
    rng = random.Random(f"{seed} {number}")
    prefix = _text(random.Random(rng.randrange(_NUM_PREFIXES)), 100) if rng.random() < 0.4 else ""
    fields = {
        "prompt": prefix + _text(rng, rng.choice([1, 30, 100, 250])),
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
        # Most span two tokens, so that a failover can fall inside a match.
        {"stop": [_text(rng, 2) for _ in range(63)] + [_text(rng, 1)]},
    )
    for feature in features:
        if rng.random() < 0.25:
            fields |= feature
    return ChaosRequest(rng.choice(ROUTES), fields, stream=rng.random() < 0.7)


def _text(rng, length):
    return "".join(rng.choices(string.ascii_letters + string.digits + " ", k=length))
