"""`up --ray` and `scale` on a real Ray cluster of two nodes, each with two CPUs and two fake GPUs."""

import contextlib
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from support.models.tiny_models import is_greedy_answer
from support.servers import processes
from support.servers.clusters import SPLIT, generate, greedy, stream, workers_of
from support.servers.processes import START_TIMEOUT_S, get_json, post_json, wait_until
from support.system import namespaces
from support.system.ray_nodes import HEAD, OTHER, ray_cluster

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # a network namespace

ADMIN = {"TWOSTROKE_ADMIN_API_KEY": "admin-secret"}
PROMPT = list(range(3, 40))
# In this profile, one prompt an hour overloads a prefill worker, and decode is almost free.
SLOW_PROMPTS = {
    "version": 1,
    "prompt_steps": [[1, 1e7], [2, 2e7]],
    "decode_steps": [[1, 0.01], [2, 0.01]],
    "prompt_attention_ns": 0,
    "decode_attention_ns": 0,
    "kv_bytes_per_token": 512,
    "max_total_tokens": 8192,
}


@pytest.fixture(scope="module")
def ray():
    with namespaces.private() as host, host.entered(), ray_cluster(host) as nodes:
        yield nodes


@pytest.fixture
def flags(ray, tiny_model):
    return ("--ray", ray.address, "--model", tiny_model("qwen3"), "--max-total-tokens", 8192)


def wait_slowly(condition, what):
    """Polls less often than `wait_until`, because each check costs CPU time in several processes."""
    return wait_until(lambda: condition() or time.sleep(0.3), START_TIMEOUT_S, what)


def wait_until_nothing_is_left(ray):
    wait_slowly(lambda: not ray.leftovers() and not ray.workers(), "Ray to be empty")


def members(cluster, state):
    pools = get_json(f"{cluster.url}/pools").values()
    return [member for pool in pools for member in pool["workers"] if member["state"] == state]


@contextlib.contextmanager
def under_load(cluster, expected):
    """Opens four streaming requests, keeps sending short ones during the block, and checks every answer."""
    is_over = threading.Event()

    def keep_asking():
        while not is_over.wait(0.25):
            assert generate(cluster, PROMPT, 8) == expected[:8]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        client = thread.submit(keep_asking)
        try:
            streams = [stack.enter_context(stream(cluster, PROMPT, len(expected))) for _ in range(4)]
            yield
            assert [list(events)[-1].get("output_ids") for events in streams] == [expected] * 4
        finally:
            is_over.set()
        client.result()


def test_a_cluster_serves_scales_and_loses_a_node_without_a_failed_request(ray, flags, tiny_model, tmp_path):
    (profile := tmp_path / "profile.json").write_text(json.dumps(SLOW_PROMPTS))
    scaling = ("--profile", profile, "--scale-window-secs", 3600, "--max-prefill", 2, "--max-decode", 3)
    own = ("--device", "cpu", "--policy", "round_robin", "--allowed-peers", "10.3.0.0/24", *SPLIT)
    timeouts = ("--placement-timeout-secs", 1, "--health-check-timeout-secs", 60)
    ray.remove(OTHER)  # this node joins later, and gets the second worker of each role
    with processes.start("up", *flags, *scaling, *own, *timeouts, env=ray.env | ADMIN) as cluster:

        def scale(*sizes):
            return processes.run("scale", "--url", cluster.url, *sizes, env=ADMIN)

        def wait_for(count, state):
            wait_slowly(lambda: len(members(cluster, state)) == count, f"{count} {state}")
            return members(cluster, state)

        def num_unplaced():
            """Counts the workers that cannot be placed.

            Before Ray notices the loss, they fail differently.
            """
            return sum("Ray lacks CPUs" in member["problem"] for member in members(cluster, "failing"))

        assert [member["name"] for member in members(cluster, "ready")] == ["prefill-0", "decode-0"]
        ray.add(OTHER)
        expected = generate(cluster, PROMPT, 300)
        assert is_greedy_answer(tiny_model("qwen3"), PROMPT, expected)
        assert (
            processes.read_metric(members(cluster, "ready")[0]["url"], "twostroke_kv_transfer_bytes_total")
            > 0
        )
        cluster.wait_for_log(f"scaling to 2 prefill worker.* requests/s of {len(PROMPT)} prompt")

        assert post_json(f"{cluster.url}/pools", {"decode": 2})[0] == 401
        grown = scale("--decode", 2)
        assert (grown.returncode, grown.stderr) == (0, "")
        assert "decode: 2 (from 1 to 3)" in grown.stdout and "decode-1 is ready at" in grown.stdout
        workers = wait_for(4, "ready")
        assert [urlsplit(each["url"]).hostname for each in workers] == [HEAD, OTHER] * 2
        assert post_json(f"{workers[-1]['url']}/generate", greedy(PROMPT, 1))[0] == 401
        for process in ray.workers():
            assert len(key := process.environ()["TWOSTROKE_CLUSTER_KEY"]) == 64
            assert key not in cluster.log + str(process.cmdline() + process.parent().cmdline())

        refused = scale("--decode", 3)
        assert refused.returncode == 1
        assert "the pools stay as they are: Ray lacks CPUs for 1 more worker" in refused.stderr
        assert get_json(f"{cluster.url}/pools")["decode"]["size"] == 2

        with under_load(cluster, expected):
            ray.remove(OTHER)
            wait_slowly(lambda: num_unplaced() == 2, "two unplaced workers")
        ray.add(OTHER)
        urls = {member["url"] for member in wait_for(4, "ready")}
        assert {worker["url"] for worker in workers_of(cluster)} == urls

        retries = cluster.metric("twostroke_retries_total")
        with under_load(cluster, expected):
            assert scale("--decode", 1).returncode == 0
        assert cluster.metric("twostroke_retries_total") == retries
        assert len(workers_of(cluster)) == 3

        with stream(cluster, PROMPT, len(expected)) as events:
            cluster.process.send_signal(signal.SIGTERM)
            assert list(events)[-1]["output_ids"] == expected
        assert cluster.wait_exit(60) == 0
        assert not ray.workers()
        wait_until_nothing_is_left(ray)
        assert "Traceback" not in cluster.log


def test_a_worker_that_cannot_be_placed_gives_an_error_that_names_the_missing_resources(ray, flags):
    ray.add(OTHER)
    result = processes.run(
        "up", *flags, "--port", 0, "--tp", 2, "--decode", 2, "--placement-timeout-secs", 0, env=ray.env
    )
    (error,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert error.startswith("twostroke up: error: Ray lacks GPUs and CPUs for 1 more worker")
    assert f"needs 2 GPU and 2 CPU on one node. Free now: {HEAD} has " in error
    wait_until_nothing_is_left(ray)


def test_workers_that_span_nodes_get_gpus_of_their_own_and_a_killed_launcher_leaves_nothing(ray, flags):
    ray.add(OTHER)
    with processes.start("up", *flags, "--tp", 2, "--nnodes", 2, env=ray.env) as cluster:
        places = [
            place
            for name in ("prefill-0", "decode-0")
            for place in cluster.wait_for_log(rf"{name}: starting on (.*) and (.*)\n").groups()
        ]
        assert sorted(places) == [f"GPU {gpu} of {ip}" for gpu in (0, 1) for ip in (HEAD, OTHER)]
        running = wait_slowly(ray.workers, "a worker")
        assert {each.environ()["CUDA_VISIBLE_DEVICES"] for each in running} <= {"0", "1"}
        cluster.process.kill()
        wait_until_nothing_is_left(ray)
