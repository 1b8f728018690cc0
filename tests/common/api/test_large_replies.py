"""A large reply is encoded in slices, and has the same content as a small one would."""

import json

import pytest

from support.servers.processes import open_request
from support.servers.replies import CHAT, COMPLETIONS, GENERATE
from twostroke.common.api.http.json_encoding import json_array, json_slices, json_string

SCRIPT = [64, 65, 66]  # `a`, `b` and `c`. The fake engine gives each token minus its id as its logprob.
TOP = list(range(64, 64 + 26))
PROMPT = [70 + index % 7 for index in range(500)]


def answer_tokens(count, sample=0):
    return [SCRIPT[(sample + index) % 3] for index in range(count)]


def letter(token):
    return chr(ord("a") + token - 64)


@pytest.fixture(autouse=True)
def script(front):
    front.engine.script = SCRIPT


def test_nested_slices_join_to_the_json_of_the_whole():
    inner = json_array([[], [1, 2], [json_string(["a\0", '"'])], []])
    body = {"a": json_array([[{"b": inner}, 3], [json_array([])]]), "c": "\0"}
    assert json.loads(b"".join(json_slices(body))) == {"a": [{"b": [1, 2, 'a\0"']}, 3, []], "c": "\0"}


def test_a_large_chat_reply_is_sent_while_it_is_encoded(front):
    body = {"messages": [{"role": "user", "content": "a"}], "n": 8, "max_tokens": 500}
    with open_request(front.router.url + CHAT, body | {"logprobs": True, "top_logprobs": 26}) as response:
        assert response.headers["transfer-encoding"] == "chunked"
        reply = json.load(response)

    def entry(token):
        return {"token": letter(token), "logprob": -token, "bytes": [ord(letter(token))]}

    assert reply["usage"]["completion_tokens"] == 4000
    for sample, choice in enumerate(reply["choices"]):
        expected = [
            entry(token) | {"top_logprobs": list(map(entry, TOP))} for token in answer_tokens(500, sample)
        ]
        assert choice["logprobs"]["content"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_keep_their_positions_across_slices(front, stream):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 26, "max_tokens": 200, "n": 2}
    replies = front.router.stream(COMPLETIONS, body) if stream else [front.router.post(COMPLETIONS, body)[1]]
    for sample in range(2):
        parts = [
            each["logprobs"] for reply in replies for each in reply["choices"] if each["index"] == sample
        ]
        tokens = PROMPT + answer_tokens(200, sample)
        assert {name: [value for part in parts for value in part[name]] for name in parts[0]} == {
            "tokens": list(map(letter, tokens)),
            "token_logprobs": [None, *(-token for token in tokens[1:])],
            "top_logprobs": [None, *[{letter(token): -token for token in TOP}] * 699],
            "text_offset": list(range(700)),
        }


@pytest.mark.parametrize("interval", [None, 150])
def test_cumulative_events_repeat_large_logprobs(front, interval):
    body = {
        "input_ids": PROMPT * 2,
        "sampling_params": {"max_new_tokens": 400, "stream_interval": interval},
        "return_logprob": True,
        "logprob_start_len": 3,
        "top_logprobs_num": 26,
        "token_ids_logprob": [5],
    }
    replies = front.router.stream(GENERATE, body) if interval else [front.router.post(GENERATE, body)[1]]
    counts = [reply["meta_info"]["completion_tokens"] for reply in replies]
    assert counts == ([1, 151, 301, 400] if interval else [400])
    shown, top = (PROMPT * 2)[3:], [[-token, token, None] for token in TOP]
    for count, reply in zip(counts, replies, strict=True):
        assert {name: value for name, value in reply["meta_info"].items() if name.endswith("logprobs")} == {
            "input_token_logprobs": [[None, shown[0], None], *([-token, token, None] for token in shown[1:])],
            "input_top_logprobs": [None, *[top] * 996],
            "input_token_ids_logprobs": [None, *[[[-5, 5, None]]] * 996],
            "output_token_logprobs": [[-token, token, None] for token in answer_tokens(count)],
            "output_top_logprobs": [top] * count,
            "output_token_ids_logprobs": [[[-5, 5, None]]] * count,
        }
