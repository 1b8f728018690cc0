"""Copies of real KV pages between the device, host memory and files, alone and under a real engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.harness.real_engine import served, tokens_of
from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.processes import wait_until
from twostroke.common.config.hicache import HiCacheSettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Flush, Sampling, Submit
from twostroke.engine.hicache import host_pool
from twostroke.engine.runner.torch_threads import use_threads
from twostroke.transfer.side_stream import SideStream

GPU = pytest.mark.gpu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_scattered_pages_survive_a_round_trip_through_host_memory(device):
    device = torch.device(device, 0)
    pool = torch.randint(256, (12, 3 * 2**20), dtype=torch.uint8, device=device)
    host, before = host_pool.allocate(9, pool.shape[1], device), pool.cpu().clone()
    assert device.type == "cpu" or host[3:5].is_pinned()
    pages, slots, targets = [0, 1, 2, 3, 7, 5], [3, 4, 5, 6, 7, 0], [6, 7, 8, 10, 11, 1]
    with SideStream(device).running():
        host_pool.copy_rows(pool, pages, host, slots)
    assert torch.equal(host[slots], before[pages])
    with SideStream(device).running():
        host_pool.copy_rows(host, slots, pool, targets)
    before[targets] = before[pages]
    assert torch.equal(pool.cpu(), before)


def test_starting_a_copy_thread_does_not_change_the_thread_count_of_the_executor():
    before = torch.get_num_threads()
    with ThreadPoolExecutor(1) as executor, ThreadPoolExecutor(1) as copier:
        executor.submit(use_threads, 2).result()
        copier.submit(use_threads, 1).result()
        counts = [each.submit(torch.get_num_threads).result() for each in (executor, copier)]
    torch.set_num_threads(before)
    assert counts == [2, 1]


def test_a_host_tier_that_does_not_fit_is_refused(monkeypatch):
    with pytest.raises(SetupError, match="lower --hicache-size"):
        host_pool.allocate(2**30, 2**20, torch.device("cpu"))
    monkeypatch.setattr(host_pool, "host_memory", lambda: (2**27, 2**40))  # other workers use the rest
    with pytest.raises(SetupError, match=r"0\.0 GB is free"):
        host_pool.allocate(1, 2**20, torch.device("cpu"))


@pytest.mark.parametrize(
    "engine",
    [
        {"device": "cpu", "enable_pdmux": True, "cpu_threads": 2},
        pytest.param({"device": "cuda"}, marks=GPU),
        pytest.param({"device": "cuda", "enable_pdmux": True}, marks=GPU),
    ],
    ids=str,
)
def test_evicted_pages_are_loaded_from_host_memory_and_then_from_storage(model, tmp_path, engine):
    tiers = HiCacheSettings(
        enable_hierarchical_cache=True,
        hicache_ratio=4,
        hicache_storage_backend="file",
        hicache_storage_path=str(tmp_path),
        hicache_storage_prefetch_policy="wait_complete",
    )
    prompts = random_prompts(200, 200, 200)

    def cached_tokens(prompt):
        (events,) = client.run(Submit("r", prompt, Sampling(4)))
        assert is_greedy_answer(model, prompt, tokens_of(events))
        wait_until(lambda: not client.status().stats.hicache_pending_pages)
        return events[0].cached_tokens

    with served(model, tiers=tiers, max_total_tokens=256, dtype="float32", **engine) as client:
        assert [cached_tokens(prompt) for prompt in prompts * 2] == [0] * 3 + [192] * 3
        stats = client.status().stats
        assert stats.hicache_loaded_pages_total >= 3 * 9 and not stats.hicache_storage_read_pages_total
        assert client.status(Flush).flushed and cached_tokens(prompts[0]) == 192
        stats = client.status().stats
        assert (stats.hicache_storage_read_pages_total, stats.kv_pages_held) == (12, 0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])  # the second has groups with sliding windows
def test_one_request_repairs_every_stored_page_of_its_prompt(tiny_model, tmp_path, family):
    model, (prompt,) = tiny_model(family), random_prompts(800)
    tiers = HiCacheSettings(
        enable_hierarchical_cache=True,
        hicache_storage_backend="file",
        hicache_storage_path=str(tmp_path),
        hicache_storage_prefetch_policy="wait_complete",
    )

    def cached_tokens():
        (events,) = client.run(Submit("r", prompt, Sampling(1)))
        assert is_greedy_answer(model, prompt, tokens_of(events))
        wait_until(lambda: not client.status().stats.hicache_pending_pages)
        assert client.status(Flush).flushed
        return events[0].cached_tokens

    with served(model, tiers=tiers, max_total_tokens=2048) as client:
        assert cached_tokens() == 0
        records = {path: path.read_bytes() for path in tmp_path.glob("*/*.page")}
        for number, (path, record) in enumerate(records.items()):
            path.write_bytes([b"", record[:-1], record[:200] + bytes(8) + record[208:]][number % 3])
        assert cached_tokens() == 0
        assert {path: path.read_bytes() for path in records} == records
        assert cached_tokens() == 784
