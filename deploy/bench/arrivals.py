"""When requests arrive and how long they are, for real runs and for simulated ones."""

from itertools import accumulate
from random import Random
from typing import Annotated

from msgspec import Meta, Struct

from .settings import MAX_TOKENS, Lengths

Length = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class Arrival(Struct, frozen=True):
    """Also a line of a trace file."""

    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: Length
    output_length: Length
    hash_ids: tuple[int, ...] = ()  # prompts that start with the same ids start with the same tokens


def draw(rate: float, input_len: Lengths, output_len: Lengths, count: int, seed: int = 0) -> list[Arrival]:
    random = Random(seed)
    times_ms = accumulate([1000 * random.expovariate(1) for _ in range(count)])
    # Stretched, or chance would make the sample's rate a little lower or higher than the one asked for.
    *times, end = 0.0, *times_ms
    return [
        Arrival(
            time * 1000 * count / (end * rate),
            random.randint(input_len.shortest, input_len.longest),
            random.randint(output_len.shortest, output_len.longest),
        )
        for time in times
    ]
