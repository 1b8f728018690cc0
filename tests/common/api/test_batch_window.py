"""A batch's prompts are submitted a window at a time, and their shared sampling fields are sent once."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.servers.fake_servers import FakeServers, next_submit
from support.servers.processes import wait_until
from support.servers.replies import COMPLETIONS, GENERATE, assert_error
from twostroke.common.api.inputs import request as api_request
from twostroke.common.api.sglang import generate
from twostroke.common.engine_client import EngineClient
from twostroke.common.protocol.engine import Sampling, Status, Submit, encode
from twostroke.common.protocol.shared_sampling import (
    MAX_SHARED_IDS,
    SharedSamplingReceiver,
    SharedSamplingSender,
)

BATCH = {"input_ids": [[token] for token in range(10)], "rid": "batch"}


@pytest.fixture
def worker(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        worker = servers.worker(max_queued_requests=8).wait_ready()
        worker.engine.script = None
        yield worker


def submitted_prompts(worker):
    """Returns the prompts submitted so far.

    A marker request ensures that the engine has received them all.
    """
    seen = len(worker.engine.submits)
    with worker.begin(GENERATE, {"input_ids": [99]}):
        wait_until(lambda: [99] in [submit.prompt for submit in worker.engine.submits[seen:]])
    return [submit.prompt[0] for submit in worker.engine.submits if submit.prompt != [99]]


def test_a_batch_takes_half_of_the_queue_and_submits_more_as_first_tokens_arrive(worker):
    with worker.begin(GENERATE, BATCH):
        fourth = next_submit(worker.engine, 3)
        assert submitted_prompts(worker) == [0, 1, 2, 3]
        worker.engine.emit(fourth, 64)
        wait_until(lambda: [4] in [submit.prompt for submit in worker.engine.submits])
        assert submitted_prompts(worker) == [0, 1, 2, 3, 4]
        assert [submit.batch_age_s is None for submit in worker.engine.submits[:2]] == [True, False]


def test_aborted_prompts_leave_the_window_or_are_never_submitted(worker):
    with worker.begin(GENERATE, BATCH) as request:
        next_submit(worker.engine, 3)
        for rid in ("batch_4", "batch_0"):
            worker.call("POST", "/abort_request", {"rid": rid})
        assert next_submit(worker.engine, 4).prompt == [5]
        worker.call("POST", "/abort_request", {"rid": "batch"})
        status, replies = request.result()
    assert (status, [each["meta_info"]["finish_reason"]["type"] for each in replies]) == (200, ["abort"] * 10)
    assert submitted_prompts(worker) == [0, 1, 2, 3, 5]


def test_a_time_limit_covers_the_whole_batch(tiny_tokenizer):
    """Each prompt is answered at once, so only their sum can pass the limit."""
    with FakeServers(tiny_tokenizer) as servers:
        worker = servers.worker(max_queued_requests=2, settings={"request_timeout_secs": 0.2}).wait_ready()
        result = worker.post(COMPLETIONS, {"prompt": [[1]] * 2048, "max_tokens": 1})
    assert_error(result, 504, "--request-timeout-secs")


@pytest.mark.parametrize("engine_keeps_them", [True, False])
def test_shared_fields_are_sent_once_to_an_engine_that_keeps_them(worker, monkeypatch, engine_keeps_them):
    seen, take_status = SimpleNamespace(status=False), EngineClient._on_status

    def with_answer(client, status: Status):
        take_status(client, replace(status, keeps_shared_sampling=engine_keeps_them))
        seen.status = True

    monkeypatch.setattr(EngineClient, "_on_status", with_answer)
    wait_until(lambda: seen.status)
    worker.engine.script, bias = [64], {str(token): 1 for token in range(300)}
    assert worker.post(COMPLETIONS, {"prompt": ["a"] * 20, "logit_bias": bias, "max_tokens": 1})[0] == 200
    is_large = [len(encode(submit)) > 3000 for submit in worker.engine.submits]
    assert is_large == [True, *[not engine_keeps_them] * 19]


def test_the_receiver_restores_whatever_the_sender_leaves_out():
    rng, sender, receiver = random.Random(0), SharedSamplingSender(), SharedSamplingReceiver()
    shortened = 0
    for number in range(2000):
        batch = rng.randrange(MAX_SHARED_IDS * 3 // 2)
        shared = {"grammar": f"g{batch}", "logit_bias": ((batch, 1.0),), "stop_token_ids": frozenset([batch])}
        sampling = Sampling(number + 1, seed=number, **shared)
        submit = Submit(str(number), [1], sampling, attempt=int(rng.random() < 0.1), shared_id=str(batch))
        sent = sender.shorten(submit)
        shortened += sent.sampling.grammar is None
        assert receiver.restore(sent) == submit
    assert shortened > 1000


def test_a_retry_repairs_an_engine_that_has_forgotten_the_fields():
    sender, receiver = SharedSamplingSender(), SharedSamplingReceiver()
    submit = Submit("a", [1], Sampling(1, grammar="g"), shared_id="batch")
    sender.shorten(submit)
    assert receiver.restore(sender.shorten(submit)).omits_shared_fields
    for each in (replace(submit, attempt=1), submit):
        assert receiver.restore(sender.shorten(each)) == each


def test_a_grammar_that_a_batch_shares_counts_once(worker, monkeypatch):
    monkeypatch.setattr(api_request, "MAX_TOTAL_GRAMMAR_CHARS", 2000)
    worker.engine.script, params = [64], {"regex": "a+", "max_new_tokens": 1}
    assert worker.post(GENERATE, {"text": ["a"] * 40, "sampling_params": params})[0] == 200
    result = worker.post(GENERATE, {"text": ["a"] * 40, "sampling_params": [params] * 40})
    assert_error(result, 400, "characters of grammar")


def test_the_grammars_of_a_batch_share_one_time_limit(worker, monkeypatch):
    monkeypatch.setattr(generate, "BASE_GRAMMAR_S", 0)
    monkeypatch.setattr(generate, "GRAMMAR_S_PER_PROMPT", 0)
    params = [{"regex": f"uncached {number}"} for number in range(200)]
    result = worker.post(GENERATE, {"text": ["a"] * 200, "sampling_params": params})
    assert_error(result, 400, "smaller batches", "sampling_params")
