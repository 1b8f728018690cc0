"""Real workers share KV pages through HiCache's storage tier, in files and in a real Valkey server."""

import json
import os
import signal

import pytest

from support.harness.real_engine import TokenClient, tokens_of
from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.clusters import CPU, STRICT, greedy, info_of, wait_until_empty, workers_of
from support.servers.processes import read_metric, start, status_of, wait_until
from support.system import namespaces
from support.system.valkey import PASSWORD, PORT, valkey
from twostroke.common.protocol.engine import Sampling, Submit

pytestmark = pytest.mark.slow

PAGE = 16
# A tiny model computes a page faster than any store reads it, so the worker must be told to wait for reads.
FLAGS = (*CPU, "--max-total-tokens", 1024, "--hicache-storage-prefetch-policy", "wait_complete")
MISSES, FAULTS = (f"twostroke_hicache_storage_{name}_total" for name in ("misses", "faults"))
KILL_BEFORE_A_RENAME = """
import os, import_shortcuts
def replace(old, new, real=os.replace):
    os.kill(os.getpid(), 9) if str(new).endswith(".page") else real(old, new)
os.replace = replace
"""


def test_a_restarted_cluster_reuses_what_both_roles_stored(tiny_model, tmp_path):
    model, (prompt, other) = tiny_model("llama"), random_prompts(3 * PAGE + 5, 4 * PAGE + 1)
    flags = ("--model", model, *FLAGS, *STRICT, "--hicache-storage-backend", "file")
    flags += ("--hicache-storage-path", tmp_path, "--disaggregation-decode-enable-offload-kvcache")

    def ask(tokens, count=4, **more):
        status, answer = cluster.post("/generate", greedy(tokens, count) | more)
        assert status == 200 and is_greedy_answer(model, tokens, answer["output_ids"]), answer
        return answer["meta_info"]["cached_tokens"], answer["output_ids"]

    with start("up", *flags) as cluster:
        ask(other)
        wait_until(lambda: len(list(tmp_path.glob("*/*.page"))) == 4 * 2)
        damaged = list(tmp_path.glob("*/*.page"))
        cached, answer = ask(prompt, 2 * PAGE, cache_salt="tenant")
        cluster.process.terminate()  # a drain writes what is pending
        assert cached == 0 == cluster.wait_exit(60)
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-1])
    with start("up", *flags) as cluster:
        assert ask(prompt + answer + [1, 2], cache_salt="tenant")[0] == 5 * PAGE
        assert ask(prompt, cache_salt="another")[0] == ask(other)[0] == 0
        workers = workers_of(cluster)
        counts = [sum(read_metric(each["url"], name) for each in workers) for name in (MISSES, FAULTS)]
        assert counts == [2, 1]


@pytest.mark.system
def test_a_kill_during_a_write_and_a_full_disk_count_as_cache_misses(tiny_model, tmp_path, tmp_path_factory):
    (site := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(KILL_BEFORE_A_RENAME)
    crashing_env = {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}
    model, (prompt, large) = tiny_model("llama"), random_prompts(4 * PAGE + 1, 50 * PAGE + 1)
    flags = ("--model", model, *FLAGS, "--enable-hierarchical-cache", "--hicache-storage-backend", "file")
    flags += ("--hicache-storage-path", tmp_path)

    def cached_tokens(tokens):
        status, answer = worker.wait_ready().post("/generate", greedy(tokens, 2))
        assert status == 200 and is_greedy_answer(model, tokens, answer["output_ids"]), answer
        return answer["meta_info"]["cached_tokens"]

    with namespaces.private() as namespace:
        namespace.run("mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", tmp_path)
        with namespace.entered():
            with start("serve", *flags, env=crashing_env) as worker:
                worker.wait_ready().post("/generate", greedy(prompt, 2))
                assert worker.wait_exit(60) == 1
            assert {path.suffix for path in tmp_path.glob("*/*")} == {".part"}
            with start("serve", *flags) as worker:
                assert cached_tokens(prompt) == 0 and worker.metric(MISSES) == 1
                wait_until(lambda: len([*tmp_path.glob("*/*.page")]) == 4 * 2)
                cached_tokens(large)
                wait_until(lambda: worker.metric(FAULTS))
                assert (
                    "No space left" in worker.log and status_of(f"{worker.url}/flush_cache?timeout=60") == 200
                )
                assert cached_tokens(large) < 50 * PAGE and worker.metric(MISSES) == 3
                wait_until_empty(worker)


@pytest.mark.system
def test_a_prefill_worker_reuses_anothers_pages_and_survives_the_loss_of_the_store(tiny_model):
    model, prompts = tiny_model("llama"), random_prompts(*[4 * PAGE + 1] * 4)
    flags = ("--model", model, *FLAGS, "--enable-hierarchical-cache", "--hicache-storage-backend", "redis")
    flags += ("--hicache-storage-path", f"redis://127.0.0.1:{PORT}")
    env = {"TWOSTROKE_REDIS_PASSWORD": PASSWORD}

    def ask(worker, prompt):
        status, answer = worker.post("/v1/embeddings", {"input": prompt})
        assert status == 200, answer

    with (
        namespaces.private() as namespace,
        valkey(namespace) as (server, store),
        start("prefill", *flags, env=env) as first,
        start("prefill", *flags, "--tp-size", 2, env=env) as second,
    ):
        for prompt in prompts:
            ask(first.wait_ready(), prompt)
        wait_until(lambda: store.dbsize() == 4 * 4 * 2)
        info = info_of(second.wait_ready())

        def cached_tokens(prompt):
            with TokenClient(info["token_port"], own_context=True) as client:
                (events,) = client.run(Submit("r", prompt, Sampling(4)))
            assert is_greedy_answer(model, prompt, tokens_of(events))
            return events[0].cached_tokens

        assert cached_tokens(prompts[0]) == 4 * PAGE
        assert second.metric("twostroke_prompt_tokens_computed_total") == 1
        before = set(store.keys())
        ask(second, damaged := prompts[0][::-1])
        wait_until(lambda: store.dbsize() == 5 * 4 * 2)
        records = {key: store.get(key) for key in set(store.keys()) - before}
        store.mset({key: bytes(len(record)) for key, record in records.items()})
        assert status_of(f"{second.url}/flush_cache?timeout=60") == 200 and cached_tokens(damaged) == 0
        wait_until(lambda: store.mget(records) == list(records.values()))  # both ranks repair their heads
        server.send_signal(signal.SIGSTOP)
        assert cached_tokens(prompts[1]) == 0 and second.readiness == "ready"
        server.kill()
        assert cached_tokens(prompts[2]) == 0
        assert second.metric(MISSES) == 4 and second.metric(FAULTS)
        wait_until_empty(first, second)
        assert PASSWORD not in first.log + second.log + json.dumps(info)
        second.process.terminate()
        assert second.wait_exit(60) == 0
