"""A stand-in model without tensors, whose correct output a test can compute.

Each token is a hash of the whole context as the KV pages hold it, so one wrong page gives a wrong token.
If the model has recurrent layers, a token also depends on their state, which is a running hash of the tokens
that were applied to it. A position that is applied twice or skipped changes that hash for good.
"""

from collections.abc import Sequence

from twostroke.common.protocol.engine import Logprobs, Sampling
from twostroke.deploy.simulator.model import VOCAB_SIZE, stand_in_specs
from twostroke.engine.kv_cache.specs import KvCacheSpecs, RecurrentStateSpec
from twostroke.engine.request import has_penalties, sampling_of

IMAGE_TOKEN = 0
FIRST_FEATURE = 1000  # a context holds an image's features as numbers from this one on; see `images.py`
_THIRDS = [sum(1 << token for token in range(first, VOCAB_SIZE, 3)) for first in range(3)]


def hybrid_specs(groups: int = 2, pages: int = 2, checkpoint_tokens: int = 4, **attention) -> KvCacheSpecs:
    """Returns `stand_in_specs(**attention)` and then groups of recurrent layers with `pages` pages each."""
    specs = stand_in_specs(**attention)
    return KvCacheSpecs([*specs, *[RecurrentStateSpec(specs[0].layout, pages, checkpoint_tokens)] * groups])


def tokens_of(context: Sequence[int]) -> list[int]:
    """Returns a context with the image token in place of each feature."""
    return [IMAGE_TOKEN if each >= FIRST_FEATURE else each for each in context]


def next_state(state: int, tokens: Sequence[int]) -> int:
    """Applies tokens to a recurrent state, which starts as 0."""
    for token in tokens:
        state = (state * 53 + token + 1) % (2**31 - 1)
    return state


def next_token(context: Sequence[int], seed: int = 0, banned: int = 0) -> int:
    """Samples the token that follows `context`. `banned` is a bit mask of token ids."""
    token = hash((*context, seed)) % VOCAB_SIZE
    while banned >> token & 1:
        token = (token + 1) % VOCAB_SIZE
    return token


def drafted_token(context: Sequence[int], seed: int) -> int:
    """Returns the stand-in draft model's token, which is wrong at one position in five."""
    return next_token(context, seed + (hash(tuple(context)) % 5 == 0))


def processed_token(
    context: Sequence[int], sampling: Sampling, output_length: int, mask: bytes | None
) -> int:
    """Samples one token after the logits processors: the grammar mask, penalties and `min_new_tokens`.

    The last two depend on where the output starts, as the real ones do.
    """
    banned = ~int.from_bytes(mask, "little") if mask else _early_stops(sampling, output_length)
    return next_token(context, sampling.seed + output_length * has_penalties(sampling), banned)


def logprobs_of(context: Sequence[int], token: int) -> Logprobs:
    return Logprobs(-(hash((*context, token)) % 1000) / 8, [], [], [])


def mask_after(output: Sequence[int]) -> bytes:
    """Returns the stand-in grammar's mask: a third of the vocabulary, chosen by the output so far."""
    return _THIRDS[(sum(output) + len(output)) % 3].to_bytes(8, "little")


def expected_tokens(prompt: Sequence[int], sampling: Sampling, sample: int = 0) -> list[int]:
    """Returns the output that one worker gives without any fault."""
    output: list[int] = []
    sampling, mask = sampling_of(sampling, sample), None
    for length in range(sampling.max_new_tokens):
        if sampling.grammar:
            allowed = int.from_bytes(mask_after(output), "little")
            mask = (allowed & ~_early_stops(sampling, length) or allowed).to_bytes(8, "little")
        output.append(processed_token([*prompt, *output], sampling, length, mask))
        if output[-1] in sampling.stop_token_ids:
            break
    return output


def _early_stops(sampling: Sampling, output_length: int) -> int:
    """Returns the bit mask of the stop tokens that `min_new_tokens` still forbids."""
    if output_length >= sampling.min_new_tokens:
        return 0
    return sum(1 << token for token in sampling.stop_token_ids)
