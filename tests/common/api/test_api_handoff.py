"""The bootstrap fields on a worker's own port. Its engine is a fake, so no host that they name is dialled."""

import pytest

from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ask, assert_error
from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Export, Import

TOP = 2**63 - 1
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
ONE = {"text": "a", "sampling_params": {"max_new_tokens": 3}}
TWO = ONE | {"text": ["a", "b"]}
HERE, HERE6 = Address("127.0.0.1", 8998), Address("::1", 7)


def fields(host="127.0.0.1", port=None, room=5):
    return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        (GENERATE, ONE | fields("[::1]", 7, TOP - 1), [(TOP - 1, HERE6)]),
        (GENERATE, TWO | fields(room=TOP), [(TOP, HERE), (0, HERE)]),
        (GENERATE, TWO | fields(["127.0.0.1", "[::1]"], [None, 7], [9, 3]), [(9, HERE), (3, HERE6)]),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "max_tokens": 3} | fields(), [(5, HERE), (6, HERE)]),
        (CHAT, HELLO | {"n": 2} | fields(["127.0.0.1"] * 2, [None] * 2, [8, 4]), [(8, HERE)]),
    ],
)
def test_prefill_and_decode_derive_the_same_rooms(front, route, body, expected):
    assert {choice["text"] for choice in ask(front.prefill, route, body)["choices"]} == {"a"}
    assert {choice["text"] for choice in ask(front.decode, route, body)["choices"]} == {"aaa"}
    assert [each.handoff for each in front.prefill.engine.submits] == [Export(room) for room, _ in expected]
    assert [each.handoff for each in front.engine.submits] == [Import(*each) for each in expected]


@pytest.mark.parametrize(
    "given", [{}, fields(None, None, None), fields("2.2.2.2"), fields("2.2.2.2", room=None)]
)
def test_without_a_peer_a_worker_answers_by_itself(front, given):
    for worker in (front.prefill, front.decode):
        assert ask(worker, GENERATE, ONE | given)["choices"][0]["text"] == "aaa"
        assert worker.engine.submits[0].handoff is None


@pytest.mark.parametrize("stream", [False, True])
def test_only_decode_returns_the_prompts_logprobs(front, stream):
    body = TWO | fields() | {"return_logprob": True, "logprob_start_len": 0}
    for worker, size in ((front.prefill, 0), (front.decode, 1)):
        choices = ask(worker, GENERATE, body, stream)["choices"]
        assert [len(choice["input_token_logprobs"]) for choice in choices] == [size] * 2


def test_a_stop_string_in_the_first_token_does_not_cancel_the_export(front):
    ask(front.prefill, CHAT, HELLO | fields() | {"n": 2, "stop": "a"})
    engine = front.prefill.engine
    assert engine.submits[0].request_id not in engine.cancels and not engine.sample_cancels


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 2**18}, {"max_tokens": 10**30}])
def test_only_the_decode_worker_needs_context_for_the_output(front, limit):
    body = {"messages": HELLO["messages"], "min_tokens": 2**18} | limit | fields()
    assert ask(front.prefill, CHAT, body)["choices"][0]["text"] == "a"
    assert front.prefill.engine.submits[0].sampling.min_new_tokens == 2**18
    assert front.decode.post(CHAT, body)[0] == 400


def test_the_fields_that_sglangs_rust_router_adds_are_accepted(front):
    flags = ("background", "no_logs", "return_bytes", "return_entropy", "return_hidden_states")
    body = ONE | fields() | dict.fromkeys(flags, False) | {"model": None, "log_metrics": True}
    assert ask(front.decode, GENERATE, body)["choices"][0]["text"] == "aaa"


@pytest.mark.parametrize(
    ("given", "cause", "param"),
    [
        (fields(room=None), "required", "bootstrap_room"),
        (fields(room=2**63), "<= 9223372036854775807", "bootstrap_room"),
        (fields(room=1e18), "got `float`", "bootstrap_room"),
        (fields(room=[1, 2, 3]), "3 entries for 2 prompts", "bootstrap_room"),
        (fields(room=[1, 1]), "the same room", "bootstrap_room"),
        (fields(port=0), ">= 1", "bootstrap_port"),
        (fields("localhost/path"), "host name or an IP address", "bootstrap_host"),
    ],
)
def test_prefill_and_decode_refuse_the_same_invalid_bootstrap_fields(front, given, cause, param):
    for worker in (front.prefill, front.decode):
        assert_error(worker.post(GENERATE, TWO | given), 400, cause, param)
        assert not worker.engine.submits
