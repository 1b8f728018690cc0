"""Tests that a step reports which layer slices have written their KV, and never reports one early."""

import time

import pytest
import torch

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, reference_tokens, write_model
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kv_cache.tensors import layers_of
from twostroke.engine.layers.attention import Attention
from twostroke.engine.request import Request
from twostroke.transfer.side_stream import SideStream


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_slice_that_is_reported_is_complete(tmp_path, monkeypatch, device):
    model = write_model(tmp_path, "qwen3", num_hidden_layers=10)
    local = LocalEngine(model, device=device, chunked_prefill_size=320)
    pool, layout, (prompt,) = local.loaded.kv, local.loaded.fingerprint.layout, random_prompts(960)
    request, beside, seen = Request("r", list(prompt), Sampling(1)), SideStream(pool.device), []

    def look(tokens, slices):
        pages = request.kv.pages()[: tokens // 16]
        with beside.running():
            seen.append((pages, layout.layer_slices[slices - 1].stop, pool[pages].cpu()))

    def slow_down(owner, name, wait):
        """Makes each layer or graph wait, or a tiny model's step would end before the engine polls it."""
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (wait(), real(*arguments))[1])

    if pool.is_cuda:
        slow_down(torch.cuda.CUDAGraph, "replay", lambda: torch.cuda._sleep(50_000_000))
    slow_down(
        Attention, "forward", lambda: torch.cuda._sleep(50_000_000) if pool.is_cuda else time.sleep(0.01)
    )
    request.callbacks.on_layer_slices = look
    local.scheduler.add(request)
    local.generate([], [])
    assert request.tokens[-1:] == reference_tokens(model, prompt, 1)
    assert seen
    for pages, layers, early in seen:
        then, finally_ = (layers_of(each, layout)[:layers] for each in (early, pool[pages].cpu()))
        assert all(map(torch.equal, then, finally_))
