"""Samples, batches, logprobs and the other routes. The fake engine's logprob of a token is minus its id."""

import json
import math

import openai
import pytest

from support.models.tiny_models import EOS
from support.servers.fake_servers import next_submit
from support.servers.processes import open_request, wait_until
from support.servers.replies import CHAT, COMPLETIONS, GENERATE, ROUTES, ask, assert_error
from twostroke.common.config.api import ApiSettings, SamplingDefaults, read_api_options
from twostroke.common.errors import SetupError
from twostroke.common.net.address import PortRange
from twostroke.common.protocol.engine import Scoring

HELLO = [{"role": "user", "content": "Hi"}]
A, B, C = 64, 65, 66  # the tokens of "abc"

both_ways = pytest.mark.parametrize("stream", [False, True])


def body_for(route, limit, **sampling):
    if route == GENERATE:
        return {"text": "Hi", "sampling_params": {"max_new_tokens": limit, **sampling}}
    return {"max_tokens": limit, **sampling} | ({"messages": HELLO} if route == CHAT else {"prompt": "Hi"})


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_samples_share_one_prompt_and_stop_independently(front, route, stream):
    front.engine.script, front.engine.cached_tokens = front.encode("abcdef"), 1
    reply = ask(front.router, route, body_for(route, 3, n=3, stop="d"), stream)
    assert texts(reply) == ["abc", "bc", "c"]
    [submit] = front.engine.submits
    assert submit.sampling.samples == 3
    if route != GENERATE:
        usage = reply["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(submit.prompt), 3 + 3 + 2)
        assert usage["prompt_tokens_details"] == {"cached_tokens": 1}


def test_a_stop_string_cancels_only_its_sample(front):
    front.engine.script = None
    with front.router.begin(COMPLETIONS, body_for(COMPLETIONS, 9, n=2, stop="b")) as request:
        submit = next_submit(front.engine)
        front.engine.emit(submit, A, B)
        wait_until(lambda: (submit.request_id, 0) in front.engine.sample_cancels)
        front.engine.emit(submit, C, finish="length", sample=1)
        assert texts(request.result()[1]) == ["a", "c"]


@both_ways
def test_choices_are_ordered_by_prompt_and_then_by_sample(front, stream):
    front.engine.script = [A, B]
    for prompt in (["x", "yy"], [front.encode("x"), front.encode("yy")]):
        reply = ask(
            front.router, COMPLETIONS, {"prompt": prompt, "n": 2, "max_tokens": 1, "echo": True}, stream
        )
        assert texts(reply) == ["xa", "xb", "yya", "yyb"]
        assert reply["usage"]["total_tokens"] == 3 + 4


@pytest.mark.parametrize("route", ROUTES)
def test_penalties_and_biases_reach_the_engine(front, route):
    least = "min_new_tokens" if route == GENERATE else "min_tokens"
    fields = {"presence_penalty": -1, "frequency_penalty": 0.5, "repetition_penalty": 1.2, least: 2}
    ask(front.router, route, body_for(route, 2, logit_bias={"7": -100, "9": 1.5}, **fields))
    got = front.engine.submits[0].sampling
    assert (got.presence_penalty, got.frequency_penalty, got.repetition_penalty) == (-1, 0.5, 1.2)
    assert (got.min_new_tokens, got.logit_bias) == (2, ((7, -100), (9, 1.5)))


@both_ways
@pytest.mark.parametrize(
    ("script", "fields", "text", "matched"),
    [
        ("ab12;c", {"stop_regex": r"\d+;"}, "ab", r"\d+;"),
        ("a1b2;c", {"stop_regex": ["zz", r"\d;"], "no_stop_trim": True}, "a1b2;", r"\d;"),
        ("ab cb", {"stop_regex": r"\bc|^b"}, "ab ", r"\bc|^b"),
        ("abcd", {"stop": "bc", "no_stop_trim": True}, "abc", "bc"),
        ("abc", {"stop_token_ids": [B], "no_stop_trim": True}, "ab", B),
        ("a<|start|>b<|end|>", {"skip_special_tokens": False}, "a<|start|>b", EOS),
        ("a<|end|>", {"skip_special_tokens": False, "no_stop_trim": True}, "a<|end|>", EOS),
    ],
)
def test_stop_options_decide_how_the_text_ends(front, stream, script, fields, text, matched):
    front.engine.script = front.encode(script)
    [choice] = ask(front.router, COMPLETIONS, body_for(COMPLETIONS, 9, **fields), stream)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (text, "stop", matched)


@both_ways
@pytest.mark.parametrize("limit", [0, 2])
def test_echo_with_logprobs(front, stream, limit):
    first, second = front.engine.script = front.encode("é")
    body = {"prompt": "bc", "echo": True, "logprobs": 2, "max_tokens": limit}
    reply = ask(front.router, COMPLETIONS, body, stream)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("bcé" if limit else "bc", "length")
    own = [("c", -C), ("bytes:\\xc3", -first), ("bytes:\\xa9", -second)][: 1 + limit]
    assert choice["logprobs"] == {
        "tokens": ["b", "c", "bytes:\\xc3", "bytes:\\xa9"][: 2 + limit],
        "token_logprobs": [None, -C, -first, -second][: 2 + limit],
        "top_logprobs": [None] + [{"a": -A, "b": -B, text: logprob} for text, logprob in own],
        "text_offset": [0, 1, 2, 2][: 2 + limit],
    }
    assert reply["usage"]["completion_tokens"] == limit
    assert front.engine.submits[0].sampling.scoring == Scoring(2, (), 1)


def test_the_request_that_lm_eval_sends(front):
    body = {
        "prompt": [[B, C], [C]],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "seed": 1234,
        "temperature": 0,
    }
    choices = ask(front.router, COMPLETIONS, body)["choices"]
    assert [each["logprobs"]["token_logprobs"] for each in choices] == [[None, -C, -A], [None, -A]]


@both_ways
def test_chat_logprobs(front, stream):
    front.engine.script = [B, EOS]
    [choice] = ask(front.router, CHAT, body_for(CHAT, 5, logprobs=True, top_logprobs=1), stream)["choices"]
    top = [{"token": "a", "logprob": -A, "bytes": [97]}]
    assert choice["logprobs"]["content"] == [
        {"token": "b", "logprob": -B, "bytes": [98], "top_logprobs": top},
        {"token": "<|end|>", "logprob": -EOS, "bytes": list(b"<|end|>"), "top_logprobs": top},
    ]


@both_ways
def test_generate_accepts_each_field_as_a_list_with_one_value_per_prompt(front, stream):
    body = {
        "input_ids": [[A, B, C], [B], [C]],
        "sampling_params": [{"max_new_tokens": 2}, {"max_new_tokens": 0}, {"max_new_tokens": 1}],
        "return_logprob": [True, True, False],
        "logprob_start_len": [1, -1, 0],
        "top_logprobs_num": [1, 0, 0],
        "token_ids_logprob": [[C], None, None],
        "return_text_in_logprobs": True,
    }
    scored, empty, plain = ask(front.router, GENERATE, body, stream)["choices"]
    a, c = [-A, A, "a"], [-C, C, "c"]
    assert {name: value for name, value in scored.items() if name.endswith("logprobs")} == {
        "input_token_logprobs": [[None, B, "b"], c],
        "input_top_logprobs": [None, [a]],
        "input_token_ids_logprobs": [None, [c]],
        "output_token_logprobs": [a, a],
        "output_top_logprobs": [[a], [a]],
        "output_token_ids_logprobs": [[c], [c]],
    }
    assert (empty["output_ids"], empty["input_token_logprobs"]) == ([], [])
    assert empty["finish_reason"] == {"type": "length", "length": 0}
    assert plain["text"] == "a" and "output_token_logprobs" not in plain


def test_generate_derives_each_outputs_id_from_rid(front):
    def ids(**fields):
        reply = front.router.post(GENERATE, {"sampling_params": {"max_new_tokens": 1}} | fields)[1]
        return (
            [each["meta_info"]["id"] for each in reply]
            if isinstance(reply, list)
            else reply["meta_info"]["id"]
        )

    assert ids(text="a", rid="r") == "r"
    assert ids(text=["a"], rid="r") == ["r_0"]
    assert ids(text=["a", "b"], rid=["x", "y"]) == ["x", "y"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_usage_in_every_chunk(front, route):
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    usages = [chunk["usage"] for chunk in front.router.stream(route, body_for(route, 3) | options)]
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 3]
    assert [usage["total_tokens"] - usage["prompt_tokens"] for usage in usages] == [1, 2, 3, 3]


def test_a_router_uses_its_workers_api_options(start_front):
    options = {"stream_interval": 3, "incremental_streaming_output": True, "allow_auto_truncate": True}
    defaults = SamplingDefaults(temperature=0.6, top_k=20, repetition_penalty=1.1)
    with start_front(
        **options, sampling_defaults=defaults, chat_template="{{ messages[0].content }}!"
    ) as front:
        router, submits = front.router, front.engine.submits
        body = body_for(GENERATE, 6) | {"return_logprob": True, "logprob_start_len": 0}
        events = router.stream(GENERATE, body)
        assert [event["text"] for event in events] == ["a", "aaa", "aa"]
        metas = [event["meta_info"] for event in events]
        assert [len(meta["input_token_logprobs"]) for meta in metas] == [2, 0, 0]
        assert [len(meta["output_token_logprobs"]) for meta in metas] == [1, 3, 2]
        assert [meta["completion_tokens"] for meta in metas] == [1, 4, 6]
        assert (submits[-1].sampling.temperature, submits[-1].sampling.top_k) == (1, 0)

        chunks = router.stream(CHAT, body_for(CHAT, 6, top_k=-1))
        assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["a", "aaa", "aa"]
        sampling = submits[-1].sampling
        assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.6, 0, 1.1)
        assert submits[-1].prompt == front.encode("Hi!")

        reply = ask(router, COMPLETIONS, {"prompt": "b" * 100_000, "max_tokens": 9, "echo": True})
        assert texts(reply) == ["b" * 255 + "a"]


def test_options_are_read_from_files(tmp_path):
    def read(ports=None, **settings):
        return read_api_options(ApiSettings(**settings), tmp_path, ports)

    config, template = tmp_path / "generation_config.json", tmp_path / "t.jinja"
    assert (read().sampling_defaults, read().default_bootstrap_port) == (SamplingDefaults(), 8998)
    assert read(PortRange(9100, 9105)).default_bootstrap_port == 9100
    config.write_text(json.dumps({"temperature": 0.6, "top_p": None, "bos_token_id": 1}))
    assert read().sampling_defaults == SamplingDefaults(temperature=0.6)
    config.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(SetupError, match=r"generation_config.json.*top_p"):
        read()
    config.unlink()
    template.write_text("{{ messages }}", encoding="utf-8-sig")
    assert read(chat_template=str(template), sampling_defaults="openai").chat_template == "{{ messages }}"
    for wrong in ("chatml", str(tmp_path), "conversation.json"):
        with pytest.raises(SetupError, match="--chat-template takes a Jinja file"):
            read(chat_template=wrong)


@pytest.mark.parametrize("side", ["router", "decode"])
@both_ways
def test_abort_finishes_a_request_with_the_text_so_far(front, side, stream):
    server, engine = getattr(front, side), front.engine
    engine.script = None

    def abort(**body):
        with open_request(f"{server.url}/abort_request", body) as response:
            assert (response.status, response.read()) == (200, b"")

    def last(request):
        return list(iter(request.next_event, None))[-1] if stream else request.result()[1]

    with (
        server.begin(GENERATE, body_for(GENERATE, 9) | {"rid": "one", "stream": stream}) as named,
        server.begin(CHAT, body_for(CHAT, 8, rid="one more", stream=stream)) as other,
    ):
        next_submit(engine, seen=1)
        abort(rid="unknown")
        abort(rid="one")
        assert last(named)["meta_info"]["finish_reason"]["type"] == "abort"
        wait_until(lambda: len(engine.live) == 1)
        abort(abort_all=True)
        assert last(other)["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize(("text", "name"), [("a", "mine_0"), (["a"], "mine_0_0")])
def test_abort_of_one_sample(front, text, name):
    front.engine.script = None
    body = {"text": text, "rid": "mine", "sampling_params": {"n": 2}}
    with front.router.begin(GENERATE, body) as request:
        submit = next_submit(front.engine)
        front.router.call("POST", "/abort_request", {"rid": name})
        wait_until(lambda: (submit.request_id, 0) in front.engine.sample_cancels)
        assert submit.request_id not in front.engine.cancels
        front.router.call("POST", "/abort_request", {"rid": name[:-1] + "1"})
        metas = [each["meta_info"] for each in request.result()[1]]
    assert metas[0]["id"] == name
    assert [meta["finish_reason"]["type"] for meta in metas] == ["abort"] * 2


def test_embeddings(front):
    with openai.OpenAI(base_url=f"{front.router.url}/v1", api_key="none", max_retries=0) as client:
        reply = client.embeddings.create(model="any", input=["a", "bc"])  # the client asks for base64
        assert [each.embedding for each in reply.data] == [pytest.approx([3 / 13, 4 / 13, 12 / 13])] * 2
        assert reply.usage.total_tokens == 3
        reply = client.embeddings.create(model="any", input=[A, B], dimensions=2, encoding_format="float")
        assert reply.data[0].embedding == [0.6, 0.8] and math.hypot(*reply.data[0].embedding) == 1
    assert not front.engine.submits and len(front.prefill.engine.submits) == 3
    result = front.router.post("/v1/embeddings", {"input": "a", "dimensions": 4})
    assert_error(result, 400, "the 3 that this model has", "dimensions")


def test_tokenize_and_detokenize(front):
    post = front.router.post
    assert post("/tokenize", {"prompt": "ab"}) == (
        200,
        {"tokens": [A, B], "count": 2, "max_model_len": 2**17},
    )
    assert post("/v1/tokenize", {"prompt": ["a", ""]})[1]["tokens"] == [[A], []]
    assert post("/detokenize", {"tokens": [A, EOS]}) == (200, {"text": "a", "prompt": "a<|end|>"})
    assert post("/detokenize", {"tokens": [[EOS], []], "skip_special_tokens": False})[1]["text"] == [
        "<|end|>",
        "",
    ]
    assert_error(post("/detokenize", {"tokens": [2**70]}), 400, "outside the vocabulary", "tokens")
