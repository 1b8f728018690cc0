"""Defines seeded sampling, and the table of per-draw parameters that the sampling kernels read.

A sampled token is a pure function of the logits, the seed and the position. Every token of the vocabulary
gets Gumbel noise from a hash of (seed, position, token), and the highest noisy score wins. That samples the
softmax exactly, in any batch and on any worker, and rounding changes the result only when the two best scores
nearly tie. The filters apply in transformers' order (temperature, top-k, top-p, min-p), and each keeps all
the tokens that tie at its threshold.

A NaN logit never wins. A draw from the model's raw logits gets `NO_TOKEN` if any of them is NaN or infinite.

The scheduler imports this module, so it must not import torch.
"""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from ...common.protocol.engine import Sampling

# The int32 columns of a draw. Temperature, top-p and min-p hold the bits of float32 values. The draw reads
# row `LOGITS_ROW` of the logits, and stores its token at index `ROW`, the request's row, of `last_sampled`.
ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY_LOW, KEY_HIGH, LOGITS_ROW = range(8)
DRAW_COLUMNS = 8
NO_TOKEN = -1
# Multipliers of a 32-bit mixer with full avalanche.
MIX_A, MIX_B = 0x21F0AAAD, 0x735A2D97
# A lower temperature counts as greedy, because dividing by it could overflow.
MIN_TEMPERATURE = 1e-5

_DRAW = struct.Struct("=ififf8si")
_NO_FILTERS = struct.pack("=iff", 0, 1.0, 0.0)  # top-k, top-p and min-p
_KEY_INPUT = struct.Struct("<QQ")
_KEY_HASH = blake2b(digest_size=8)  # copying a hash object is quicker than making one


def pack_draw(row: int, sampling: Sampling, position: int, logits_row: int) -> bytes:
    """Returns the table row of the draw that samples a request's token at `position`."""
    if sampling.temperature < MIN_TEMPERATURE:
        return _DRAW.pack(row, 0.0, 0, 1.0, 0.0, b"", logits_row)
    key = _KEY_HASH.copy()
    key.update(_KEY_INPUT.pack(sampling.seed, position))
    return _DRAW.pack(
        row, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key.digest(), logits_row
    )


def draw_table(packed: list[bytes]) -> NDArray[np.int32]:
    """Joins results of `pack_draw` into a [draws, DRAW_COLUMNS] array."""
    return np.frombuffer(bytearray().join(packed), np.int32).reshape(-1, DRAW_COLUMNS)


def has_filters(table: NDArray[np.int32]) -> bool:
    """Whether any draw uses top-k, top-p or min-p, which cost an extra kernel."""
    return table[:, TOP_K : MIN_P + 1].tobytes() != _NO_FILTERS * len(table)
