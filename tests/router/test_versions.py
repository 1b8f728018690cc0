"""Two versions of a model behind one router."""

import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from support.dispatching import Desk, worker
from support.fake_servers import next_submit
from support.processes import get_json, wait_until
from twostroke.common.api.tokenizer import Tokenizer
from twostroke.common.api_options import ApiOptions
from twostroke.common.messages import Submit
from twostroke.router.recovery import PATIENCE_S

ROLES = ("prefill", "decode")
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def pair(fingerprint, **fields):
    return [worker(role, fingerprint=fingerprint, **fields) for role in ROLES]


def test_a_version_gets_requests_by_the_role_of_which_it_has_less():
    workers = [each for _ in range(3) for each in pair("old")] + pair("new", vocab_size=9)
    desk = Desk(workers + [worker("decode", fingerprint="new", vocab_size=9) for _ in range(2)])
    assert Counter(desk.submit()[1].info.fingerprint for _ in range(30)) == {"old": 20, "new": 10}


@pytest.mark.parametrize(
    "difference",
    [{}, {"vocab_size": 9}, {"eos_token_ids": [1]}, {"api": ApiOptions(chat_template="messages")}],
)
def test_before_its_first_token_a_request_moves_only_to_a_version_that_reads_it_alike(difference):
    old, new = pair("old"), pair("new", **difference)
    desk = Desk(old + new)
    assert desk.submit() == tuple(old)
    for each in old:
        desk.dispatcher.take_health(each, "gone")
    desk.wait(PATIENCE_S + 1)
    assert (new[1] in desk.receivers(Submit)) == (not difference)
    assert ["keeps to the model old" in each.message for each in desk.failures] == [True] * bool(difference)


def rollout(servers, tokenizers):
    workers = {
        (name, role): servers.worker(role, fingerprint=name, tokenizer_path=path)
        for name, path in zip(("old", "new"), tokenizers, strict=True)
        for role in ROLES
    }
    router = servers.router(*([w for (_, its), w in workers.items() if its == role] for role in ROLES))
    wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"]))
    return router, workers


def test_a_copy_of_a_tokenizer_at_another_path_reads_alike(servers, tiny_tokenizer, tmp_path):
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


def test_a_request_whose_version_leaves_while_it_is_tokenised_is_made_again(
    servers, tiny_tokenizer, tmp_path, monkeypatch
):
    new = Path(shutil.copytree(tiny_tokenizer, tmp_path / "new"))
    (new / "chat_template.jinja").write_text("{{ messages[0].content[:2] }}")
    router, workers = rollout(servers, [tiny_tokenizer, str(new)])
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
