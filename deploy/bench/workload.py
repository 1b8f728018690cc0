"""The requests of a run and their arrival times, as a function of the settings alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ...common.errors import SetupError
from .settings import BenchSettings, Lengths

# Short and common, so that most tokenizers make one token of each.
_PROSE = """the of and to in is it you that he was for on are with as his they be at one have this from or had
by hot word but what some we can out other were all there when up use your how said an each she which do their
time if will way about many then them write would like so these her long make thing see him two has look more
day could go come did number sound no most people my over know water than call first who may down side been
now find any new work part take get place made live where after back little only round man year came show"""
WORDS = tuple(_PROSE.split())


@dataclass(frozen=True)
class PlannedRequest:
    body: bytes
    arrival_s: float  # from the start of the run; 0 without a rate


def plan_requests(settings: BenchSettings, model: str) -> tuple[list[PlannedRequest], list[PlannedRequest]]:
    """The warm-up requests and the measured ones. No two prompts are equal, or a cache would answer."""
    alphabet: Sequence[Any] = WORDS if settings.sends_text else range(settings.vocab_size)
    count = settings.num_requests + settings.warmup_requests
    if len(alphabet) ** min(settings.input_len.longest, 64) < 2 * count:
        raise SetupError(f"--input-len {settings.input_len} is too short for {count} different prompts")
    # Arrivals have their own generator, so that one seed gives the same prompts at every rate.
    content, arrivals = random.Random(settings.seed), random.Random(f"arrivals {settings.seed}")
    seen: set[tuple[Any, ...]] = set()
    requests: list[PlannedRequest] = []
    arrival_s = 0.0
    while len(requests) < count:
        prompt = tuple(content.choices(alphabet, k=_draw(settings.input_len, content)))
        if prompt not in seen:
            seen.add(prompt)
            body = _body(settings, model, prompt, _draw(settings.output_len, content))
            requests.append(PlannedRequest(msgspec.json.encode(body), arrival_s))
            arrival_s += arrivals.expovariate(settings.rate) if settings.rate else 0.0
    return requests[settings.num_requests :], requests[: settings.num_requests]


def _draw(lengths: Lengths, generator: random.Random) -> int:
    return generator.randint(lengths.shortest, lengths.longest)


def _body(settings: BenchSettings, model: str, prompt: tuple[Any, ...], max_tokens: int) -> dict[str, Any]:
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
        body["messages"] = [{"role": "user", "content": " ".join(prompt)}]
    else:
        body["prompt"] = " ".join(prompt) if settings.sends_text else prompt
    return body
