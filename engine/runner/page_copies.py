"""Copies pages within the KV pool for the model runner: to fork a sample, or to save or resume a state."""

import numpy as np
import torch
from torch import Tensor

from .input_batch import upload

_FEW_COPIES = 4  # up to here, a launch for each copy is cheaper than uploading their indices
_STAGING_BYTES = 2**26


def copy_pages(pool: Tensor, copies: list[tuple[int, int]]) -> None:
    """Makes each (source, target) copy, with the same result as if they ran in order.

    A recurrent state has 150 pages in Qwen3.5-27B, so many pages are gathered and scattered at once.
    """
    sources, targets = {source for source, _ in copies}, {target for _, target in copies}
    if len(copies) <= _FEW_COPIES or len(targets) < len(copies) or not sources.isdisjoint(targets):
        for source, target in copies:
            pool[target].copy_(pool[source])
    else:
        _gather_and_scatter(pool, copies)


def warm_up_page_copies(pool: Tensor) -> None:
    """Loads the kernels that copy many pages, by copying the scratch page onto itself."""
    _gather_and_scatter(pool, [(len(pool) - 1, len(pool) - 1)] * (_FEW_COPIES + 1))


def _gather_and_scatter(pool: Tensor, copies: list[tuple[int, int]]) -> None:
    page_bytes = pool[0].nbytes
    words = pool.view(torch.int64) if page_bytes % 8 == 0 else pool.view(torch.uint8)
    indices = upload(np.array(copies, np.int32).T.copy(), pool.device)
    for source_pages, target_pages in torch.split(indices, max(1, _STAGING_BYTES // page_bytes), 1):
        words[target_pages] = words[source_pages]
