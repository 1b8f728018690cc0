"""`twostroke up` spreads requests over several workers of each role."""

import pytest

from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import STRICT, generate_together, wait_until_healthy, workers_of
from support.servers.processes import get_json, read_metric, start, wait_until
from twostroke.deploy.process.environment import usable_cores

pytestmark = pytest.mark.slow


def test_every_worker_of_both_roles_takes_a_share_and_the_answers_are_right(tiny_model):
    model, prompts = tiny_model("qwen2"), random_prompts(*range(40, 64))
    flags = ("--prefill", 2, "--decode", 2, "--policy", "round_robin", "--max-total-tokens", 2048)
    with start("up", "--model", model, "--device", "cpu", *flags, *STRICT) as up:
        wait_until_healthy(up)
        assert generate_together(up, prompts, 10) == [reference_tokens(model, p, 10) for p in prompts]
        for worker in workers_of(up):
            assert get_json(f"{worker['url']}/server_info")["cpu_threads"] <= -(-usable_cores() // 4)
            sampled = read_metric(worker["url"], "twostroke_generation_tokens_total")
            assert sampled == {"prefill": 12, "decode": 12 * 9}[worker["worker_type"]]
            assert read_metric(worker["url"], "twostroke_kv_transfer_bytes_total") > 0
            wait_until(lambda url=worker["url"]: read_metric(url, "twostroke_kv_pages_held") == 0)
