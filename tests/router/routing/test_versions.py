"""Tests a rollout, in which one router serves two versions of a model."""

import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from support.harness.dispatcher import DispatchHarness, worker
from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, wait_until
from twostroke.common.api.text.tokenizer import Tokenizer
from twostroke.common.config.api import ApiOptions
from twostroke.common.protocol.engine import Submit
from twostroke.router.dispatch.failover import NO_WORKER_TIMEOUT_S

ROLES = ("prefill", "decode")
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def pair(fingerprint, **fields):
    return [worker(role, fingerprint=fingerprint, **fields) for role in ROLES]


def test_a_versions_traffic_follows_its_share_of_its_scarcer_role():
    workers = [each for _ in range(3) for each in pair("old")] + pair("new", vocab_size=9)
    harness = DispatchHarness(workers + [worker("decode", fingerprint="new", vocab_size=9) for _ in range(2)])
    assert Counter(harness.submit()[1].info.fingerprint for _ in range(30)) == {"old": 20, "new": 10}


def test_a_small_version_gets_its_share_while_a_worker_comes_and_goes():
    workers = [each for _ in range(3) for each in pair("old")] + pair("new")
    harness, served = DispatchHarness([*workers, unsteady := worker("prefill", fingerprint="old")]), Counter()
    for _ in range(20):
        for problem in (None, "gone"):
            harness.dispatcher.on_health(unsteady, problem)
        served[harness.dispatcher.choose_model().fingerprint] += 1
    assert served == {"old": 15, "new": 5}


@pytest.mark.parametrize(
    "difference",
    [{}, {"vocab_size": 9}, {"eos_token_ids": [1]}, {"api": ApiOptions(chat_template="messages")}],
)
def test_before_its_first_token_a_request_moves_only_to_a_version_with_the_same_text_handling(difference):
    old, new = pair("old"), pair("new", **difference)
    harness = DispatchHarness(old + new)
    assert harness.submit() == tuple(old)
    for each in old:
        harness.dispatcher.on_health(each, "gone")
    harness.wait(NO_WORKER_TIMEOUT_S + 1)
    assert (new[1] in harness.receivers(Submit)) == (not difference)
    assert ["keeps to the model old" in each.message for each in harness.failures] == [True] * bool(
        difference
    )


@pytest.fixture
def terse_tokenizer(tiny_tokenizer, tmp_path):
    """Returns a tokenizer whose chat template renders every chat as two tokens."""
    path = Path(shutil.copytree(tiny_tokenizer, tmp_path / "terse"))
    (path / "chat_template.jinja").write_text("{{ messages[0].content[:2] }}")
    return str(path)


def ready(router):
    wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"]))
    return router


@pytest.mark.parametrize("faster", [0, 1], ids=ROLES)
def test_a_version_that_a_rollout_leaves_without_partners_serves_whole_requests(faster):
    old, new = pair("old"), pair("new", vocab_size=9)
    for each in new:
        each.problem = "it is still loading"
    harness = DispatchHarness(old + new)
    dispatcher = harness.dispatcher
    dispatcher.on_health(new[faster], None)
    harness.report(old[faster], draining=True)
    assert harness.submit() == (None, old[1 - faster])
    assert "the fingerprints differ" in dispatcher.placer.degradation()
    dispatcher.on_health(new[1 - faster], None)
    assert harness.submit() == tuple(new) and not dispatcher.placer.degradation()


def rollout(servers, tokenizers):
    workers = {
        (name, role): servers.worker(role, fingerprint=name, tokenizer_path=path)
        for name, path in zip(("old", "new"), tokenizers, strict=True)
        for role in ROLES
    }
    router = servers.router(*([w for (_, its), w in workers.items() if its == role] for role in ROLES))
    return ready(router), workers


def test_a_copy_of_a_tokenizer_at_another_path_is_the_same_text_handling(servers, tiny_tokenizer, tmp_path):
    router, workers = rollout(
        servers, [tiny_tokenizer, str(shutil.copytree(tiny_tokenizer, tmp_path / "new"))]
    )
    workers["old", "prefill"].engine.frozen, workers["old", "decode"].engine.script = True, None
    with router.begin("/v1/chat/completions", CHAT) as request:
        next_submit(workers["old", "decode"].engine)
        for role in ROLES:
            workers["old", role].engine.close()
        assert request.result()[0] == 200
    assert next_submit(workers["new", "decode"].engine).attempt > 0


def test_a_stream_resumes_within_its_version_or_not_at_all(servers):
    versions = ("old", "new", "new", "old")
    prefills = [servers.worker("prefill", fingerprint=name) for name in versions[:2]]
    decodes = [servers.worker("decode", fingerprint=name) for name in versions]
    router = ready(servers.router(prefills, decodes, disable_single_role_fallback=True))
    first, *new, last = (each.engine for each in decodes)
    first.script = last.script = None
    with router.begin("/v1/completions", {"prompt": "Hi", "max_tokens": 9, "stream": True}) as request:
        for done, engine in enumerate((first, last)):
            submit = next_submit(engine)
            assert (submit.resume.output_length if submit.resume else 0) == done
            engine.emit(submit, 64)
            assert request.next_event()["choices"][0]["text"]
            engine.close()
        assert "keeps to the model old" in request.next_event()["error"]["message"]
    assert not any(engine.submits for engine in new)


def test_a_new_template_for_the_same_weights_takes_over_when_the_old_workers_leave(
    servers, tiny_tokenizer, terse_tokenizer
):
    old = [servers.worker(role) for role in ROLES]
    new = [servers.worker(role, tokenizer_path=terse_tokenizer) for role in ROLES]
    router = ready(servers.router(*zip(old, new, strict=True)))

    def prompt_lengths():
        return {router.post("/v1/chat/completions", CHAT)[1]["usage"]["prompt_tokens"] for _ in range(2)}

    assert len(prompt_lengths()) == 2  # each pair gets prompts from its own template
    for each in old:
        assert router.call("DELETE", f"/workers/{each.url}")[0] == 202
    assert prompt_lengths() == {2}


def test_a_request_whose_version_leaves_while_it_is_tokenised_is_tokenised_again(
    servers, tiny_tokenizer, terse_tokenizer, monkeypatch
):
    router, workers = rollout(servers, [tiny_tokenizer, terse_tokenizer])
    has_begun, has_left, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slowly(*arguments, **keywords):
        has_begun.set()
        assert has_left.wait(30)
        return encode(*arguments, **keywords)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    with router.begin("/v1/chat/completions", CHAT | {"user": "a" * 5000}) as request:
        assert has_begun.wait(30)
        for role in ROLES:
            assert router.call("DELETE", f"/workers/{workers['old', role].url}")[0] == 202
        has_left.set()
        status, answer = request.result()
    assert status == 200 and answer["usage"]["prompt_tokens"] == 2
    assert len(next_submit(workers["new", "decode"].engine).prompt) == 2
