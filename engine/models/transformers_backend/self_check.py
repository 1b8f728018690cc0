"""Checks at start-up that a loaded model gives the same logits on the paged KV cache as it does by itself.

Two short prompts run in chunks, packed into the same steps, and then each runs whole with transformers' eager
attention. The logits differ if the model mixes tokens outside attention, or if it numbers positions itself.
Both run in float32 whatever `--dtype` is, so that rounding can neither hide a fault nor look like one.
Both also use the same loaded and sharded weights, so an error in loading or sharding does not show.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from ....common.errors import SetupError
from ...kernels.attention.interface import ForwardBatch, Sequences
from ...kernels.reference.backend import TorchKernels
from ...layers.base import LayerContext
from .attention import PAGED_ATTENTION, AttentionCall, PagedAttention, Step, set_attention

_PROMPT_TOKENS = 12
# The spans of two steps, as (prompt, start, end). The second step has a decode and a later chunk.
_STEPS = ((0, 0, 5), (1, 0, 11)), ((1, 11, 12), (0, 5, 12))
_TOLERANCE = 1e-3  # of a token's error, relative to the norm of its values
_ATTEMPTS = 3  # rounding can tip a near tie between two experts, but not for three sets of prompts


class InFloat32(TorchFunctionMode):
    """Widens the 16-bit inputs of every operation, so that only one weight at a time has a float32 copy."""

    @classmethod
    def is_active(cls) -> bool:
        return any(isinstance(mode, cls) for mode in _get_current_function_mode_stack())  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return func(*args, **kwargs)


def are_close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


class ScratchCache:
    """A float32 KV cache with one page for each of two prompts, on which the reference attention runs."""

    def __init__(self, ctx: LayerContext, calls: Sequence[AttentionCall]) -> None:
        head_size = ctx.sharding.config.head_size
        identity = torch.ones(_PROMPT_TOKENS, head_size, device=ctx.device)
        identity[:, head_size // 2 :] = 0
        self.ctx = replace(ctx, kernels=TorchKernels(), dtype=torch.float32, cos_sin=[identity])
        self._layers = [PagedAttention(self.ctx, call) for call in calls]
        shape = 2, len(ctx.sharding.kv_heads.kept), 2, _PROMPT_TOKENS, head_size
        self._kv = [torch.zeros(shape, device=ctx.device) for _ in calls]

    def draw_prompts(self, seed: int) -> Tensor:
        generator, vocab_size = torch.Generator().manual_seed(seed), self.ctx.sharding.config.vocab_size
        return torch.randint(vocab_size, (2, _PROMPT_TOKENS), generator=generator).to(self.ctx.device)

    def step(self, prompts: Tensor, spans: Sequence[tuple[int, int, int]] = _STEPS[0]) -> Step:
        places = [(row, position) for row, start, end in spans for position in range(start, end)]
        rows, positions = torch.tensor(places, dtype=torch.int32, device=prompts.device).T
        columns = [(places.index((row, start)), row, start, end - start) for row, start, end in spans]
        page_table, sequences = rows.new_tensor([[0], [1]]), Sequences(*np.array(columns, np.int32).T)
        batch = ForwardBatch(prompts[rows, positions], positions, rows, {}, page_table, sequences)
        return Step(self._layers, self._kv, [batch] * len(self._layers))


def check_against_eager(model: Any, cache: ScratchCache, logits_of: Callable[[Step], Tensor]) -> None:
    """Raises `SetupError` unless `logits_of`, which runs a step, agrees with the model's own forward pass."""
    for seed in range(_ATTEMPTS):
        prompts = cache.draw_prompts(seed)
        set_attention(model, "eager")
        expected = model(input_ids=prompts, use_cache=False).logits
        set_attention(model, PAGED_ATTENTION)
        actual = torch.empty_like(expected)
        for spans in _STEPS:
            batch = (step := cache.step(prompts, spans)).batches[0]
            actual[batch.rows, batch.positions] = logits_of(step)
        if are_close(actual, expected):
            return
    if not expected.isfinite().all():
        raise SetupError("its own forward pass gives logits that are not finite")
    raise SetupError(
        "in the self-check, its logits on the paged KV cache differ from those of its eager attention; "
        "it probably mixes tokens outside attention, or does not take its positions from position_ids"
    )
