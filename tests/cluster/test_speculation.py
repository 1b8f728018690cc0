"""A TP 2 decode worker with a draft model gives the same answers as a worker without speculation."""

import json

import pytest

from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.tiny_models import random_prompts, reference_tokens, write_draft_of, write_model
from support.servers.clusters import CPU, Cluster, generate_together, wait_until_empty
from support.servers.processes import wait_until
from support.servers.replies import CHAT, COMPLETIONS, agreed_by, ask

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 10**8, "maximum": 10**9}},
    "required": ["a"],
    "additionalProperties": False,
}
NO_SPACE = dict.fromkeys(("197", "198", "201", "220"), -100)  # a random model would pad JSON with it
DRAFTED, ACCEPTED = (f"twostroke_spec_{name}_tokens_total" for name in ("drafted", "accepted"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_tokenizer(write_model(tmp_path_factory.mktemp("target"), "llama"))


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    draft = write_draft_of(model, tmp_path_factory.mktemp("draft"))
    flags = ("--tp-size", 2, "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft)
    with Cluster(model, *CPU, "--max-total-tokens", 2048, decode=flags) as cluster:
        yield cluster
        wait_until_empty(cluster.prefill, cluster.decode)


def repeat_until_it_grows(worker, metric, check):
    """Repeats `check` until the metric grows, because on a busy machine speculation may pause itself."""
    before = worker.metric(metric)
    wait_until(lambda: check() or worker.metric(metric) > before, 120, f"{metric} to grow")


def test_greedy_and_seeded_answers_are_the_same(model, cluster):
    def greedy():
        prompts = random_prompts(5, 90)
        assert generate_together(cluster.router, prompts, 24) == [
            reference_tokens(model, p, 24) for p in prompts
        ]

    def seeded():
        body = {"prompt": "Hello", "max_tokens": 20, "temperature": 0.8, "seed": 7, "n": 2, "logprobs": 2}
        agreed_by((cluster.prefill, cluster.router), COMPLETIONS, body | {"frequency_penalty": 0.1})

    for check in (greedy, seeded):
        repeat_until_it_grows(cluster.decode, ACCEPTED, check)
    accepted, drafted, drafts = map(cluster.decode.metric, (ACCEPTED, DRAFTED, "twostroke_spec_drafts_total"))
    assert cluster.decode.metric("sglang:spec_accept_rate") == pytest.approx(accepted / drafted)
    assert cluster.decode.metric("sglang:spec_accept_length") == pytest.approx(1 + accepted / drafts)


def test_a_grammar_sees_each_token_once(cluster):
    def choice(**fields):
        body = {"messages": [{"role": "user", "content": "a?"}], "temperature": 0, "max_tokens": 64}
        body |= fields | {"logit_bias": NO_SPACE}
        (found,) = ask(cluster.router, CHAT, body)["choices"]
        assert [found] == ask(cluster.prefill, CHAT, body)["choices"]
        return found

    def schema():
        found = choice(
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        )
        assert json.loads(found["text"])["a"] >= 10**8 and found["finish_reason"] == "stop"

    def tool():
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        found = choice(tools=tools, tool_choice="required", parallel_tool_calls=False)
        ((name, arguments),) = found["calls"]
        assert (name, found["finish_reason"]) == ("f", "tool_calls") and json.loads(arguments)["a"] >= 10**8

    for check in (schema, tool):
        repeat_until_it_grows(cluster.decode, DRAFTED, check)
