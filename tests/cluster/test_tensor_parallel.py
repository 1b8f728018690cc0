"""Tensor-parallel workers over gloo: unequal TP sizes, workers that span hosts, and ranks that die."""

import contextlib
import os
import signal

import psutil
import pytest

from support.models.tiny_models import random_prompts, reference_tokens, write_model
from support.servers.clusters import (
    CPU,
    STRICT,
    free_port,
    generate,
    generate_together,
    info_of,
    kv_bytes,
    stream,
    wait_until_empty,
)
from support.servers.processes import run, start, status_of, wait_until
from support.system import namespaces

pytestmark = pytest.mark.slow

POOL = ("--max-total-tokens", 2048, "--chunked-prefill-size", 40)
KEY = {"TWOSTROKE_CLUSTER_KEY": "the key of this test"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Writes a model with two KV heads, MLP biases, and sizes that no TP size divides evenly."""
    odd = {"num_hidden_layers": 5, "intermediate_size": 97, "vocab_size": 321, "mlp_bias": True}
    return write_model(tmp_path_factory.mktemp("odd"), "llama", **odd)


@pytest.fixture(scope="module")
def workers(model):
    """Starts workers, keyed by role and TP size. The TP 2 decode worker verifies KV checksums."""
    sizes = [("prefill", 1), ("prefill", 2), ("prefill", 4), ("decode", 1)]
    with contextlib.ExitStack() as stack:

        def worker(role, size, *flags):
            return stack.enter_context(start(role, "--model", model, *CPU, *POOL, "--tp-size", size, *flags))

        started = {each: worker(*each) for each in sizes}
        started["decode", 2] = worker("decode", 2, "--disaggregation-enable-kv-checksum")
        yield {key: server.wait_ready() for key, server in started.items()}


@contextlib.contextmanager
def router_for(prefill, decode, **options):
    with start("router", "--prefill", prefill.url, "--decode", decode.url, *STRICT, **options) as router:
        yield router.wait_ready()


def ranks_of(worker):
    first = psutil.Process(worker.engine_pid)
    return [first, *sorted(first.children(), key=lambda process: process.cmdline()[-1])]


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (2, 2), (4, 2)], ids=str)
def test_any_pair_of_tp_sizes_gives_transformers_tokens(model, workers, sizes):
    prefill, decode = workers["prefill", sizes[0]], workers["decode", sizes[1]]
    assert [len(ranks_of(w)) for w in (prefill, decode)] == [info_of(w)["tp_size"] for w in (prefill, decode)]
    assert (info_of(prefill)["tp_size"], info_of(decode)["tp_size"]) == sizes
    prompts = random_prompts(1, 2, 15, 16, 17, 33, 40, 41, 64, 150, seed=str(sizes))
    expected = [reference_tokens(model, prompt, 10) for prompt in prompts]
    with router_for(prefill, decode) as router:
        for _cold_then_cached in range(2):
            assert generate_together(router, prompts, 10) == expected
        sampled = {"temperature": 1.0, "top_k": 50, "sampling_seed": 3}
        assert generate(router, prompts[5], 10, **sampled) == generate(
            workers["prefill", 1], prompts[5], 10, **sampled
        )
    assert decode.metric("twostroke_prompt_tokens_computed_total") == 0 < kv_bytes(decode)
    wait_until_empty(prefill, decode)


def test_a_size_that_cannot_divide_the_heads_is_refused(model):
    result = run("serve", "--model", model, *CPU, "--port", 0, "--tp-size", 3)
    assert result.returncode == 1
    assert "--tp-size 3 cannot divide this model's 4 heads and 2 KV heads" in result.stderr
    assert "these sizes can: 1, 2, 4" in result.stderr


def test_a_rank_that_dies_before_it_has_joined_ends_its_worker(model):
    with start("serve", "--model", model, *CPU, "--tp-size", 2) as worker:
        wait_until(psutil.Process(worker.engine_pid).children)[0].kill()
        assert worker.wait_exit() == 1 and "rank 1 has ended" in worker.log


def test_a_killed_rank_ends_its_worker_and_fails_its_requests(workers):
    prefill, decode = workers["prefill", 1], workers["decode", 2]
    with router_for(prefill, decode) as router, stream(router, [1, 2, 3], 1000) as events:
        next(events)
        ranks_of(decode)[1].kill()
        assert "decode" in list(events)[-1]["error"]["message"]
    assert decode.wait_exit() == 1
    wait_until_empty(prefill)


def test_a_frozen_rank_ends_its_worker(workers):
    worker = workers["prefill", 4]
    os.kill(ranks_of(worker)[2].pid, signal.SIGSTOP)
    assert worker.wait_exit() == 1
    assert "rank 2 has ended, or has been silent" in worker.log


@pytest.mark.system
def test_workers_that_span_two_hosts_refuse_mismatched_hosts_serve_and_end_together(tiny_model):
    """Both hosts listen on every interface, so each rank must find an address that its peers can reach."""
    model = tiny_model("qwen3")
    common = ("--model", model, *CPU, *POOL, "--host", "::", "--tp-size", 2)
    with namespaces.linked_pair() as (near, far), near.entered(), contextlib.ExitStack() as stack:

        def host(role, node, port, *flags, env=KEY):
            place = ("--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"[{near.host}]:{port}")
            with (near, far)[node].entered():
                return stack.enter_context(start(role, *common, *place, *flags, env=env))

        prefill, decode = host("prefill", 0, 5000, "--port", 81), host("decode", 0, 5001, "--port", 82)
        mismatched_hosts = {
            "does not share this process's cluster key": host(
                "prefill", 1, 5000, env={"TWOSTROKE_CLUSTER_KEY": "some other long key"}
            ),
            "--pp-size is 2 on rank 0 and 4 on rank": host("decode", 1, 5001, "--tp-size", 4),
        }
        for reason, server in mismatched_hosts.items():
            assert server.wait_exit(120) == 1 and reason in server.log
        second_hosts = host("prefill", 1, 5000), host("decode", 1, 5001)
        urls = ("--prefill", f"http://[{near.host}]:81", "--decode", f"http://[{near.host}]:82")
        router = stack.enter_context(start("router", *urls, *STRICT, env=KEY)).wait_ready()
        for prompt in random_prompts(1, 17, 100):
            assert generate(router, prompt, 12) == reference_tokens(model, prompt, 12)
        assert decode.metric("twostroke_prompt_tokens_computed_total") == 0
        with far.entered():
            assert status_of(f"{second_hosts[0].url}/health") == 200
            assert status_of(f"{second_hosts[0].url}/readiness") == 503

        for process in (second_hosts[0].process, *second_hosts[0].descendants()):
            process.terminate()
        second_hosts[0].wait_for_log("waiting for host 0 to end")
        assert generate(router, prompt[:50], 12) == reference_tokens(model, prompt[:50], 12)
        second_hosts[0].kill()
        decode.kill()
        assert prefill.wait_exit() == 1 and "rank 1 has ended" in prefill.log
        assert second_hosts[1].wait_exit() == 1 and "rank 0 has ended" in second_hosts[1].log


def test_hosts_with_different_flags_both_report_the_two_values(tiny_model):
    flags = ("--model", tiny_model("qwen3"), *CPU, "--tp-size", 2, "--nnodes", 2)
    flags += ("--dist-init-addr", f"[::1]:{free_port()}")
    with (
        start("serve", *flags) as first,
        start("serve", *flags, "--node-rank", 1, "--page-size", 32) as second,
    ):
        for host in (first, second):
            assert host.wait_exit(120) == 1
            assert "--page-size is 16 on rank 0 and 32 on rank 1" in host.log
