"""The all-reduce of deterministic mode gives a token the same sum in every batch."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import HashStore

from twostroke.engine.distributed.collectives import InvariantCollectives, _gloo_group


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_ranks_are_added_in_their_order_for_any_number_of_tokens(size, dtype):
    parts, store = (
        torch.randn(size, 41, 70, generator=torch.Generator().manual_seed(0)).to(dtype),
        HashStore(),
    )

    def run(rank):
        group = _gloo_group(SimpleNamespace(rank=rank, host="127.0.0.1"), store, size)
        batches = parts[rank].clone().split([1, 4, 36])
        return torch.cat([InvariantCollectives(group).all_reduce(batch) for batch in batches])

    with ThreadPoolExecutor(size) as threads:
        for total in list(threads.map(run, range(size))):
            assert torch.equal(total, sum(parts.float()).to(dtype))
