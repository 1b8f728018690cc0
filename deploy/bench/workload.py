"""Generates a benchmark's workload: arrival times, lengths and request bodies.

`twostroke plan` draws its simulated arrivals here too, so that its predictions are comparable.
"""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from random import Random
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...common.errors import SetupError
from .settings import MAX_TOKENS, BenchSettings, ImageSize, Lengths

Length = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
# These words are short and common, so most tokenizers encode each as one token.
_PROSE = """the of and to in is it you that he was for on are with as his they be at one have this from or had
by hot word but what some we can out other were all there when up use your how said an each she which do their
time if will way about many then them write would like so these her long make thing see him two has look more
day could go come did number sound no most people my over know water than call first who may down side been
now find any new work part take get place made live where after back little only round man year came show"""
WORDS = tuple(_PROSE.split())
_NOISE_PIXELS = 8  # the distance between an image's random colours


class Arrival(Struct, frozen=True):
    """One request's arrival time and lengths. This is also the format of one line of a trace file."""

    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: Length
    output_length: Length
    hash_ids: tuple[int, ...] = ()  # Prompts with a common prefix of ids have a common prefix of tokens.


def draw_arrivals(
    rate: float, input_len: Lengths, output_len: Lengths, count: int, seed: int = 0
) -> list[Arrival]:
    """Returns `count` Poisson arrivals at `rate` requests per second, with uniformly drawn lengths."""
    random = Random(seed)
    times_ms = accumulate([1000 * random.expovariate(1) for _ in range(count)])
    # The times are rescaled so that the sample has exactly the requested rate.
    *times, end = 0.0, *times_ms
    return [
        Arrival(
            time * 1000 * count / (end * rate),
            random.randint(input_len.shortest, input_len.longest),
            random.randint(output_len.shortest, output_len.longest),
        )
        for time in times
    ]


@dataclass(frozen=True)
class PlannedRequest:
    """An encoded request body, and the time at which to send it."""

    body: bytes
    arrival_s: float  # from the start of the run; 0 without a rate


def plan_requests(
    settings: BenchSettings, model: str, token_rng: Random | None = None
) -> tuple[list[PlannedRequest], list[PlannedRequest]]:
    """Returns the warm-up requests and the measured ones. All prompts differ, to avoid prefix cache hits.

    The seed determines lengths and arrivals. It also determines the tokens, unless `token_rng` is given.
    """
    alphabet: Sequence[Any] = WORDS if settings.sends_text else range(settings.vocab_size)
    count, lengths = settings.num_requests + settings.warmup_requests, settings.input_len
    if len(alphabet) ** min(lengths.longest, 64) < 2 * count:
        raise SetupError(f"--input-len {lengths} is too short for {count} different prompts")
    rate = settings.rate or math.inf
    arrivals = draw_arrivals(rate, lengths, settings.output_len, settings.num_requests, settings.seed)
    token_rng = token_rng or Random(f"content {settings.seed}")
    seen: set[tuple[Any, ...]] = set()
    requests = []
    for arrival in islice(cycle(arrivals), count):
        length = arrival.input_length
        while (prompt := tuple(token_rng.choices(alphabet, k=length))) in seen:
            # The length is drawn again, because all prompts of a short length may be taken.
            length = token_rng.randint(lengths.shortest, lengths.longest)
        seen.add(prompt)
        images = [_draw_image(settings.image_size, token_rng) for _ in range(settings.num_images)]
        body = _request_body(settings, model, prompt, images, arrival.output_length)
        requests.append(PlannedRequest(msgspec.json.encode(body), arrival.timestamp / 1000))
    return requests[settings.num_requests :], requests[: settings.num_requests]


def _draw_image(size: ImageSize, random: Random) -> str:
    """Returns the data URL of a JPEG file of smooth noise, which takes about as many bytes as a photo."""
    from PIL import Image

    coarse = (1 + size.width // _NOISE_PIXELS, 1 + size.height // _NOISE_PIXELS)
    image = Image.frombytes("RGB", coarse, random.randbytes(3 * coarse[0] * coarse[1]))
    image.resize((size.width, size.height), Image.Resampling.BILINEAR).save(
        file := io.BytesIO(), "JPEG", quality=85
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _request_body(
    settings: BenchSettings, model: str, prompt: tuple[Any, ...], images: list[str], max_tokens: int
) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if not settings.disable_ignore_eos:
        body["ignore_eos"] = True
    if settings.endpoint == "chat":
        text = " ".join(prompt)
        parts = [
            *({"type": "image_url", "image_url": {"url": url}} for url in images),
            {"type": "text", "text": text},
        ]
        body["messages"] = [{"role": "user", "content": parts if images else text}]
    else:
        body["prompt"] = " ".join(prompt) if settings.sends_text else prompt
    return body
