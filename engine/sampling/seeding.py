"""Sampling as a pure function of the logits, the seed and the position.

Every token gets Gumbel noise from a hash of (seed, position, token), and the best noisy score wins. That
samples the softmax exactly, in any batch and on any worker, and rounding changes the result only when
the two best scores nearly tie. The filters apply in transformers' order (temperature, top-k, top-p,
min-p), and each keeps all the tokens that tie at its edge.

NaN never wins. A row of a model's raw logits gets `NO_TOKEN` if any of them is NaN or infinite.
"""

import struct
from hashlib import blake2b

from ...common.protocol.engine import Sampling

# The columns of a draw. Temperature, top-p and min-p are the bits of float32 values.
ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY_LOW, KEY_HIGH = range(7)
DRAW_COLUMNS = 7
NO_TOKEN = -1
# Multipliers of a 32-bit mixer with full avalanche.
MIX_A, MIX_B = 0x21F0AAAD, 0x735A2D97
# A lower temperature is greedy: dividing by it could overflow.
MIN_TEMPERATURE = 1e-5

_DRAW = struct.Struct("=ififf8s")
_KEY_INPUT = struct.Struct("<QQ")
_KEY_HASH = blake2b(digest_size=8)  # copying it is quicker than making one


def pack_draw(row: int, sampling: Sampling, position: int) -> bytes:
    if sampling.temperature < MIN_TEMPERATURE:
        return _DRAW.pack(row, 0.0, 0, 1.0, 0.0, b"")
    key = _KEY_HASH.copy()
    key.update(_KEY_INPUT.pack(sampling.seed, position))
    return _DRAW.pack(row, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key.digest())


def is_filtered(sampling: Sampling) -> bool:
    return sampling.temperature >= MIN_TEMPERATURE and (
        sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
    )
