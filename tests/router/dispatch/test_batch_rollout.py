"""A batch that was accepted finishes whole and on one version of the weights, whatever a rollout does."""

import concurrent.futures

import pytest

from support.harness.dispatcher import DispatchHarness, worker
from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, wait_until
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.router.dispatch.failover import NO_WORKER_TIMEOUT_S

ROLES = ("prefill", "decode")
OLD_TOKEN, NEW_TOKEN = 64, 65
NUM_PROMPTS = 520  # more than the window of a batch behind --mini-lb
BATCH = {"input_ids": [[1]] * NUM_PROMPTS, "sampling_params": {"max_new_tokens": 1}}
NAMED = {"served_model_name": "tiny", "model_path": "weights", "max_queued_requests": 8}


def pair(fingerprint, **fields):
    return [worker(role, fingerprint=fingerprint, **fields) for role in ROLES]


class RunningBatch:
    """Submits the prompts "0", "1" and so on to a dispatcher, as the API's window does."""

    def __init__(self, harness, num_prompts=3):
        self._harness, self._model = harness, harness.dispatcher.choose_model()
        requests = [
            Submit(str(number), [1], Sampling(40), batch_age_s=1.0 if number else None)
            for number in range(num_prompts)
        ]
        harness.dispatcher.announce_batch(requests, self._model)
        self._unsubmitted = iter(requests)

    def submit_next(self):
        """Returns the prefill and the decode worker of the prompt, or None if it has to wait."""
        request = next(self._unsubmitted)
        self._harness.dispatcher.submit(request, self._harness.events.append, self._model)
        return self._harness.latest(request.request_id) if self._harness.submits(request.request_id) else None


def start_batch(old, new):
    """Returns a batch whose first prompt has a token from `old`. The `new` workers join after that."""
    for each in new:
        each.problem = "it is still loading"
    batch = RunningBatch(harness := DispatchHarness(old + new))
    assert batch.submit_next() == tuple(old)
    harness.emit(old[1])
    for each in new:
        harness.dispatcher.on_health(each, None)
    return harness, batch


@pytest.mark.parametrize("state", ["is_draining", "is_leaving", "is_cordoned"])
@pytest.mark.parametrize(
    "successor",
    [None, {"fingerprint": "new"}, {"fingerprint": "new", "vocab_size": 9}, {"context_length": 8}],
    ids=["none", "other weights", "other text handling", "shorter context"],
)
def test_later_prompts_use_and_hold_the_retiring_workers_of_their_version(state, successor):
    old, new = pair("old"), pair(**{"fingerprint": "old"} | successor) if successor else []
    harness, batch = start_batch(old, new)
    for each in old:
        setattr(each, state, True)
    for _ in range(2):
        assert harness.dispatcher.is_needed_by_batch(old[1])
        prefill, decode = batch.submit_next()
        assert (prefill.info.fingerprint, decode) == ("old", old[1])
    assert not any(map(harness.dispatcher.is_needed_by_batch, old + new))


def test_a_draining_worker_is_neither_used_nor_held_while_another_of_its_version_can_replace_it():
    old, new = pair("same"), pair("same")
    harness, batch = start_batch(old, new)
    for each in old:
        harness.report(each, draining=True)
    assert not any(map(harness.dispatcher.is_needed_by_batch, old))
    assert batch.submit_next() == tuple(new)


def test_a_cancelled_batch_holds_no_worker():
    harness, _ = start_batch(old := pair("old"), [])
    for request_id in "012":
        harness.dispatcher.cancel(request_id)
    assert not any(map(harness.dispatcher.is_needed, old))


def test_a_batch_whose_version_is_gone_fails_as_a_single_request_does():
    harness, batch = start_batch(old := pair("old"), new := pair("new"))
    for each in old:
        harness.dispatcher.on_health(each, "gone")
    assert batch.submit_next() is None
    harness.wait(NO_WORKER_TIMEOUT_S + 1)
    assert [(each.status, "keeps to the model old" in each.message) for each in harness.failures] == [
        (503, True)
    ] * 2
    assert not set(new) & set(harness.receivers(Submit))


def test_a_later_prompt_waits_for_workers_that_reconnect():
    harness, batch = start_batch(old := pair("old"), [])
    for each in old:
        harness.dispatcher.on_health(each, "gone")
    assert batch.submit_next() is None
    for each in old:
        harness.dispatcher.on_health(each, None)
    harness.wait(1)
    assert harness.latest("1") == tuple(old) and not harness.failures


def test_before_any_token_a_batch_moves_to_other_weights_as_a_whole():
    old, new = pair("old"), pair("new")
    batch = RunningBatch(harness := DispatchHarness(old + new))
    assert batch.submit_next() == batch.submit_next() == tuple(old)
    for each in old:
        harness.dispatcher.on_health(each, "gone")
    harness.wait(1)
    assert harness.latest("0") == harness.latest("1") == tuple(new)
    for each in old:
        harness.dispatcher.on_health(each, None)
    assert batch.submit_next() == tuple(new)


def resume(engine, window):
    """Answers the window of prompts that the engine has held back, and lets it answer the rest by itself."""
    engine.script = [OLD_TOKEN]
    for submit in engine.submits[:window]:
        engine.emit(submit, OLD_TOKEN, finish="length")


def finish_batch(engine, request, window):
    resume(engine, window)
    status, replies = request.result()
    assert status == 200, replies
    assert [reply["output_ids"] for reply in replies] == [[OLD_TOKEN]] * NUM_PROMPTS


def problems(router):
    return [each["problem"] for each in get_json(f"{router.url}/workers")["workers"]]


@pytest.mark.parametrize("has_successor", [False, True])
def test_a_batch_outlasts_the_drain_of_its_pair(servers, mini_lb, has_successor):
    old = [servers.worker(role, fingerprint="old", **NAMED) for role in ROLES]
    router = servers.router([old[0]], [old[1]], mini_lb=mini_lb).wait_ready()
    window = 512 if mini_lb else 4
    for each in old:
        each.engine.script = None if mini_lb or each is old[1] else [OLD_TOKEN]
    with router.begin("/generate", BATCH) as request:
        for each in old:
            next_submit(each.engine, window - 1)
        for role in ROLES if has_successor else ():
            new = servers.worker(role, fingerprint="new", **NAMED).wait_ready()
            new.engine.script = [NEW_TOKEN]
            assert router.post("/workers", {"url": new.url, "worker_type": role})[0] == 202
        drains = [each.drain() for each in old]
        wait_until(lambda: problems(router) == ["it is draining"] * 2 + [None] * 2 * has_successor)
        assert not concurrent.futures.wait(drains, timeout=0.6).done  # behind a router, prefill is idle
        if mini_lb:
            resume(old[0].engine, window)
        finish_batch(old[1].engine, request, window)
    assert not concurrent.futures.wait(drains, timeout=30).not_done


def test_a_removed_pair_stays_listed_until_its_batch_has_ended(servers):
    prefill, decode = (servers.worker(role, **NAMED) for role in ROLES)
    router = servers.router([prefill], [decode]).wait_ready()
    decode.engine.script = None
    with router.begin("/generate", BATCH) as request:
        next_submit(decode.engine, 3)
        for each in (prefill, decode):
            assert router.call("DELETE", f"/workers/{each.url}")[0] == 202
        finish_batch(decode.engine, request, 4)
    wait_until(lambda: not problems(router))


def test_a_batch_on_the_port_of_a_worker_outlasts_its_drain(servers):
    server = servers.worker(**NAMED).wait_ready()
    server.engine.script = None
    with server.begin("/generate", BATCH) as request:
        next_submit(server.engine, 3)
        drain = server.drain()
        wait_until(lambda: server.engine.draining)
        finish_batch(server.engine, request, 4)
    drain.result(30)
