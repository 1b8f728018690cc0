"""Clusters whose workers share one GPU, with each transport and with workers that are killed."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.chaos.cluster import ChaosCluster, write_wide_model
from support.chaos.faults import Fault
from support.chaos.runner import ChaosRun
from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import (
    Cluster,
    generate,
    generate_together,
    greedy,
    info_of,
    stream,
    wait_until_empty,
    workers_of,
)
from support.servers.processes import get_json, open_request, read_metric, start, stream_events, wait_until
from support.system import namespaces
from twostroke.benchmarks.shapes import SHAPES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

CUDA_IPC = ("--disaggregation-transfer-backend", "cuda-ipc")


def used_mib():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


@pytest.mark.parametrize("backend", ["cuda-ipc", "tcp"])
def test_float32_tokens_equal_transformers(tiny_model, backend):
    model, prompts = tiny_model("qwen3"), random_prompts(1, 16, 17, 100, 333)
    flags = ("--device", "cuda", "--max-total-tokens", 2048, "--chunked-prefill-size", 50)
    flags += ("--disaggregation-transfer-backend", backend, "--disaggregation-enable-kv-checksum")
    with Cluster(model, *flags) as cluster:
        expected = [reference_tokens(model, prompt, 30) for prompt in prompts]
        for _cold_then_cached in range(2):
            assert generate_together(cluster.router, prompts, 30) == expected
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)


@pytest.mark.system
@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_mooncake_and_nixl_transfer_pages_while_decode_is_running(tiny_model, backend):
    model, prompts = tiny_model("qwen3"), random_prompts(1, 17, 333)
    flags = ("--max-total-tokens", 2048, "--chunked-prefill-size", 50)
    flags += ("--disaggregation-transfer-backend", backend)
    with namespaces.private() as host, host.entered(), Cluster(model, "--device", "cuda", *flags) as cluster:
        with stream(cluster.router, [1, 2, 3], 1000) as events:
            next(events)
            answers = generate_together(cluster.router, prompts, 30)
        assert answers == [reference_tokens(model, prompt, 30) for prompt in prompts]
        wait_until_empty(cluster.prefill, cluster.decode)


def test_up_serves_the_8b_shape_through_cuda_ipc(tmp_path):
    with start("up", "--model", SHAPES["8B"].write(tmp_path), "--load-format", "dummy", "--prefill", 1) as up:
        chat = {"messages": [{"role": "user", "content": "w7 " * 3000}], "max_tokens": 64, "stream": True}
        with open_request(f"{up.url}/v1/chat/completions", chat) as response:
            text = "".join(
                event["choices"][0]["delta"].get("content") or "" for event in stream_events(response)
            )
        assert len(text.split()) == 64
        assert ("compiling the tuned kernels" in up.log) == (torch.cuda.get_device_capability() == (9, 0))

        urls = {worker["worker_type"]: worker["url"] for worker in workers_of(up)}
        assert get_json(f"{urls['decode']}/server_info")["disaggregation_transfer_backend"] == "cuda-ipc"
        assert read_metric(urls["decode"], "twostroke_prompt_tokens_computed_total") == 0
        received = read_metric(urls["decode"], "twostroke_kv_transfer_bytes_total")
        assert received == 188 * 16 * SHAPES["8B"].token_kv_bytes


def test_gpu_memory_does_not_leak_when_either_worker_is_killed_and_restarted(tmp_path):
    """Each KV pool is 7 GiB, so a pool that stayed mapped in the other worker would show."""
    flags = ("--load-format", "dummy", "--max-total-tokens", 65_536, "--max-running-requests", 8, *CUDA_IPC)
    with Cluster(SHAPES["0.6B"].write(tmp_path), *flags, "--chunked-prefill-size", 256) as cluster:
        (prompt,) = random_prompts(10)
        expected = generate(cluster.router, prompt, 8)
        baseline_mib = used_mib()
        pool_mib = 65_536 // 16 * info_of(cluster.decode)["kv_page_bytes"] // 2**20
        for turn, role in enumerate(["decode", "prefill"] * 3):
            survivor = cluster.prefill if role == "decode" else cluster.decode
            sent = cluster.prefill.metric("twostroke_kv_transfer_bytes_total")
            with stream(cluster.router, prompt, 20_000) as events, ThreadPoolExecutor(1) as thread:
                next(events)
                body = greedy(random_prompts(40_000, seed=turn + 1)[0], 2)
                cut_off = thread.submit(cluster.router.post, "/generate", body)
                wait_until(
                    lambda s=sent: cluster.prefill.metric("twostroke_kv_transfer_bytes_total") > s + 2**26
                )
                getattr(cluster, role).kill()
                assert cut_off.result(timeout=10)[0] >= 500
            wait_until_empty(survivor)
            wait_until(lambda: used_mib() < baseline_mib - pool_mib, 30, "the dead worker's pool to be freed")
            cluster.restart(role)
            assert generate(cluster.router, prompt, 8) == expected
            print(f"after restarting {role}: {used_mib()} MiB, from {baseline_mib}")
            assert abs(used_mib() - baseline_mib) < 256


@pytest.mark.parametrize("backend", ["cuda-ipc", "tcp"])
def test_no_answer_changes_while_four_workers_are_killed_and_frozen(tmp_path, backend):
    """The workers share loopback, so this test needs no root, and cannot partition the network."""
    flags = ("--device", "cuda", "--dtype", "float32", "--max-running-requests", 32)
    with (
        ChaosCluster(write_wide_model(tmp_path), backend, *flags, own_hosts=False) as cluster,
        contextlib.closing(ChaosRun(cluster, seed=0, requests_per_fault=60)) as chaos,
    ):
        chaos.inject(Fault("kill", ("decode 0",)))
        chaos.inject(Fault("long freeze", ("prefill 0",)))
        chaos.inject(Fault("kill", ("prefill 1",)))
        chaos.inject(Fault("brief freeze", ("decode 1",), 0.5))
        chaos.wait_for_workers()
        chaos.finish()
        assert cluster.router.metric("twostroke_retries_total") > 0
