"""A model without tensors. Each token depends on all that its pages hold, so a wrong page shows."""

from collections.abc import Sequence

from twostroke.common.protocol.engine import Logprobs, Sampling
from twostroke.deploy.simulator.model import VOCAB_SIZE
from twostroke.engine.request import has_penalties, sampling_of

_THIRDS = [sum(1 << token for token in range(first, VOCAB_SIZE, 3)) for first in range(3)]


def next_token(context: Sequence[int], seed: int = 0, banned: int = 0) -> int:
    token = hash((*context, seed)) % VOCAB_SIZE
    while banned >> token & 1:
        token = (token + 1) % VOCAB_SIZE
    return token


def drafted_token(context: Sequence[int], seed: int) -> int:
    """The stand-in draft model is wrong at one position in five."""
    return next_token(context, seed + (hash(tuple(context)) % 5 == 0))


def shaped_token(context: Sequence[int], sampling: Sampling, output_length: int, mask: bytes | None) -> int:
    """Of one sample. Penalties and `min_new_tokens` depend on where the output starts, as real ones do."""
    banned = ~int.from_bytes(mask, "little") if mask else _early_stops(sampling, output_length)
    return next_token(context, sampling.seed + output_length * has_penalties(sampling), banned)


def logprobs_of(context: Sequence[int], token: int) -> Logprobs:
    return Logprobs(-(hash((*context, token)) % 1000) / 8, [], [], [])


def mask_after(output: Sequence[int]) -> bytes:
    """The stand-in grammar allows a third of the tokens, by the sum and the number of those before."""
    return _THIRDS[(sum(output) + len(output)) % 3].to_bytes(8, "little")


def expected_tokens(prompt: Sequence[int], sampling: Sampling, sample: int = 0) -> list[int]:
    """The answer of a worker that nothing disturbs."""
    output: list[int] = []
    sampling, mask = sampling_of(sampling, sample), None
    for length in range(sampling.max_new_tokens):
        if sampling.grammar:
            allowed = int.from_bytes(mask_after(output), "little")
            mask = (allowed & ~_early_stops(sampling, length) or allowed).to_bytes(8, "little")
        output.append(shaped_token([*prompt, *output], sampling, length, mask))
        if output[-1] in sampling.stop_token_ids:
            break
    return output


def _early_stops(sampling: Sampling, output_length: int) -> int:
    if output_length >= sampling.min_new_tokens:
        return 0
    return sum(1 << token for token in sampling.stop_token_ids)
