"""A batch that is larger than the workers' queues is served, through the router and `--mini-lb`."""

import pytest

from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, Cluster, info_of, wait_until_empty
from support.servers.processes import start

pytestmark = pytest.mark.slow

LIMITS = ("--max-queued-requests", 8, "--max-running-requests", 6)
PROMPTS = random_prompts(*[3, 20] * 20)
SAMPLING = {"logit_bias": {"64": 3, "66": -2}, "stop_token_ids": [66], "regex": "[a-d]+", "temperature": 0}


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Cluster(tiny_model("llama"), *CPU, *LIMITS) as cluster:
        port = info_of(cluster.prefill)["disaggregation_bootstrap_port"]
        workers = ("--prefill", cluster.prefill.url, port, "--decode", cluster.decode.url)
        cluster.mini_lb = cluster.enter_context(start("router", "--mini-lb", *workers)).wait_ready()
        yield cluster
        wait_until_empty(cluster.prefill, cluster.decode)


def texts(server, body):
    status, reply = server.post("/v1/completions", {"max_tokens": 3} | body)
    assert status == 200, reply
    return [choice["text"] for choice in reply["choices"]]


@pytest.fixture(scope="module")
def answers_one_by_one(cluster):
    answers = [texts(cluster.decode, {"prompt": prompt} | SAMPLING)[0] for prompt in PROMPTS]
    assert len(set(answers)) > 3
    return answers


@pytest.mark.parametrize("entry_point", ["router", "mini_lb", "decode"])
def test_a_batch_larger_than_the_queue_gets_the_same_answers_as_separate_requests(
    cluster, answers_one_by_one, entry_point
):
    assert texts(getattr(cluster, entry_point), {"prompt": PROMPTS} | SAMPLING) == answers_one_by_one


@pytest.mark.parametrize("entry_point", ["router", "mini_lb"])
def test_n_may_exceed_the_limits_on_running_and_queued_requests(cluster, entry_point):
    assert len(texts(getattr(cluster, entry_point), {"prompt": PROMPTS[:3], "n": 20})) == 60


def test_mini_lb_serves_a_batch_larger_than_each_workers_batch_window(cluster):
    body = {"input_ids": [[5]] * 600, "sampling_params": {"max_new_tokens": 1}}
    status, replies = cluster.mini_lb.post("/generate", body)
    assert (status, len(replies)) == (200, 600), replies


def test_an_embeddings_batch_larger_than_the_queue_is_served(cluster):
    status, reply = cluster.router.post("/v1/embeddings", {"input": PROMPTS})
    assert status == 200 and len(reply["data"]) == len(PROMPTS)
