"""Several workers of each role behind one router, and workers that do not fit together."""

from support.clusters import CPU, Cluster, generate, generate_together, greedy, wait_until_empty
from support.processes import get_json, read_metric, start, wait_until
from support.tiny_models import random_prompts, reference_tokens, write_model
from twostroke.deploy.cores import usable_cores


def test_every_worker_of_both_roles_takes_a_share_and_the_answers_are_right(tiny_model):
    model, prompts = tiny_model("qwen2"), random_prompts(*range(40, 64))
    flags = ("--prefill", 2, "--decode", 2, "--policy", "round_robin", "--max-total-tokens", 2048)
    with start("up", "--model", model, "--device", "cpu", *flags) as up:
        wait_until(lambda: all(worker["is_healthy"] for worker in get_json(f"{up.url}/workers")["workers"]))
        assert generate_together(up, prompts, 10) == [reference_tokens(model, p, 10) for p in prompts]
        for worker in get_json(f"{up.url}/workers")["workers"]:
            assert get_json(f"{worker['url']}/server_info")["cpu_threads"] <= -(-usable_cores() // 4)
            sampled = read_metric(worker["url"], "twostroke_generation_tokens_total")
            assert sampled == {"prefill": 12, "decode": 12 * 9}[worker["worker_type"]]
            wait_until(lambda url=worker["url"]: read_metric(url, "twostroke_kv_pages_held") == 0)


def test_a_small_prefill_pool_limits_the_prompt_and_not_the_answer(tiny_model):
    with Cluster(tiny_model("llama"), *CPU, prefill=("--max-total-tokens", 64)) as cluster:
        assert len(generate(cluster.router, [1] * 63, 200)) == 200
        status, answer = cluster.router.post("/generate", greedy([1] * 64, 2) | {"stream": True})
        assert status == 400 and "limit of 64" in answer["error"]["message"]
        wait_until_empty(cluster.prefill, cluster.decode)


def test_workers_with_different_weights_are_never_paired(tiny_model, tmp_path):
    other = write_model(tmp_path, "llama", seed=1)
    with Cluster(tiny_model("llama"), *CPU, decode=("--model", other), wait=False) as cluster:

        def refusal():
            status, answer = cluster.router.post("/generate", greedy([1, 2, 3], 2))
            assert status == 503
            return answer["error"]["message"]

        wait_until(lambda: "the fingerprints differ" in refusal())
        assert cluster.prefill.metric("twostroke_kv_transfer_bytes_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)
