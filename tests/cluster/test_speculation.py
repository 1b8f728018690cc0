"""A cluster with speculation gives the same answers as one engine without it, even if a worker is killed.

The decode worker has TP 2 and a draft model. The prefill worker has n-gram drafts, for when it decodes too.
"""

import json
from contextlib import ExitStack

import pytest

from support.harness.real_engine import LocalEngine
from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.tiny_models import random_prompts, reference_tokens, write_draft_of, write_model
from support.servers.clusters import (
    CPU,
    SPLIT,
    Cluster,
    generate,
    generate_together,
    greedy,
    wait_until_empty,
)
from support.servers.processes import open_request, stream_events
from support.servers.replies import CHAT, COMPLETIONS, agreed_by, ask
from twostroke.common.protocol.engine import Sampling

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 10**8, "maximum": 10**9}},
    "required": ["a"],
    "additionalProperties": False,
}
NO_SPACE = dict.fromkeys(("197", "198", "201", "220"), -100)  # a random model would pad JSON with it
LONG_ANSWER = 200
DRAFTED, ACCEPTED = (f"twostroke_spec_{name}_tokens_total" for name in ("drafted", "accepted"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_tokenizer(write_model(tmp_path_factory.mktemp("target"), "llama"))


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    draft = write_draft_of(model, tmp_path_factory.mktemp("draft"))
    flags = ("--tp-size", 2, "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft)
    shared = (*CPU, "--max-total-tokens", 2048, "--disable-adaptive-speculation")
    ngram = ("--speculative-algorithm", "NGRAM")
    with Cluster(model, *shared, prefill=ngram, decode=flags, router=SPLIT) as cluster:
        yield cluster
        wait_until_empty(cluster.prefill)


@pytest.fixture(scope="module")
def plain(model):
    return LocalEngine(model)


def test_greedy_and_seeded_answers_are_the_same(model, cluster, plain):
    prompts = random_prompts(5, 90)
    assert generate_together(cluster.router, prompts, 24) == [reference_tokens(model, p, 24) for p in prompts]
    accepted_when_greedy = cluster.decode.metric(ACCEPTED)
    sampled = generate(cluster.router, prompts[0], 24, temperature=0.8, sampling_seed=7)
    assert [sampled] == plain.generate(prompts[:1], Sampling(24, 0.8, seed=7))
    assert cluster.decode.metric(ACCEPTED) > accepted_when_greedy > 0
    body = {"prompt": "Hello", "max_tokens": 20, "temperature": 0.8, "seed": 7, "n": 2, "logprobs": 2}
    agreed_by((cluster.prefill, cluster.router), COMPLETIONS, body | {"frequency_penalty": 0.1})
    assert cluster.router.metric("twostroke_retries_total") == 0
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
        before = cluster.decode.metric(DRAFTED)
        check()
        assert cluster.decode.metric(DRAFTED) > before


def test_streams_go_on_unchanged_after_the_decode_worker_is_killed(cluster, plain):
    """This must be the last test. The bias makes the answers repetitive enough for n-gram drafts."""
    prompt, bias = [5, 6, 7], ((64, 30.0), (65, 30.0), (66, 30.0))
    samplings = [Sampling(LONG_ANSWER, heat, seed=7, logit_bias=bias) for heat in (0.0, 1.0)]
    wait_until_empty(cluster.prefill, cluster.decode)
    accepted_before = cluster.prefill.metric(ACCEPTED)
    with ExitStack() as stack:
        streams = []
        for sampling in samplings:
            fields = {"temperature": sampling.temperature, "sampling_seed": 7, "logit_bias": dict(bias)}
            body = greedy(prompt, LONG_ANSWER, **fields) | {"stream": True}
            streams.append(
                stream_events(stack.enter_context(open_request(f"{cluster.router.url}/generate", body)))
            )
        for events in streams * 3:
            next(events)
        cluster.decode.kill()
        answers = [list(events)[-1]["output_ids"] for events in streams]
    assert answers == plain.generate([prompt] * 2, samplings)
    assert cluster.router.metric("twostroke_retries_total") >= 2
    assert cluster.prefill.metric(ACCEPTED) > accepted_before
