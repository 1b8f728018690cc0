"""Tests the LoRA kernels against their reference kernels."""

import pytest
import torch

from support.gpu.kernel_cases import DEVICE, DTYPES, assert_close, random, widened
from twostroke.engine.kernels import lora
from twostroke.engine.kernels.interface import AdapterStack
from twostroke.engine.kernels.reference import backend


def adapter_ids(*counts):
    """Returns shuffled ids: `counts` gives the tokens without an adapter, with adapter 0, and so on."""
    chosen = torch.arange(-1, len(counts) - 1).repeat_interleave(torch.tensor(counts))
    return chosen[torch.randperm(len(chosen))].int().to(DEVICE)


@pytest.mark.parametrize(
    "counts", [(3, 0, 0), (0, 0, 0, 0, 1), (0, 1, 1, 1, 1), (2, 15, 17, 0, 16, 1), (500, 700, 0, 65, 63)]
)
def test_every_token_is_in_one_tile_of_its_adapter(counts):
    chosen = adapter_ids(*counts)
    adapters, tokens = lora.group_by_adapter(chosen, len(counts) - 1)
    used = tokens >= 0
    assert sorted(tokens[used].tolist()) == (chosen >= 0).nonzero().flatten().tolist()
    assert torch.equal(chosen[tokens[used]], adapters[:, None].expand_as(tokens)[used])
    assert torch.equal(adapters >= 0, used.any(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("counts", "bounds", "rank", "inputs"),
    [
        ((2, 17, 0, 3), (0, 150, 170, 190), 16, 200),
        ((0, 1), (0, 24, 48), 48, 600),
        ((450, 70, 1), (0, 40), 128, 72),
    ],
)
def test_each_token_gets_the_update_of_its_own_adapter(dtype, counts, bounds, rank, inputs):
    chosen, adapters = adapter_ids(*counts), len(counts) - 1
    down = random(adapters, len(bounds) - 1, rank, inputs, dtype=dtype) / inputs**0.5
    stack = AdapterStack(down, random(adapters, bounds[-1], rank, dtype=dtype) / rank**0.5, bounds)
    x, before = (random(len(chosen), width, dtype=dtype) for width in (inputs, bounds[-1]))
    x[chosen < 0] = torch.nan
    ours = lora.add_adapters(before.clone(), x, stack, lora.group_by_adapter(chosen, adapters))
    wide = widened(before.clone(), x, stack)
    assert_close(ours, backend.add_adapters(*wide, backend.group_by_adapter(chosen, adapters)))
    assert torch.equal((ours == before).all(1), chosen < 0)
