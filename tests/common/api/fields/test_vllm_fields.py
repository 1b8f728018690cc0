"""vLLM's request fields, on a router, on a worker and through `--mini-lb`."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.tiny_models import EOS
from support.servers.fake_engine import CONTEXT_LENGTH
from support.servers.fake_servers import FakeServers
from support.servers.replies import CHAT, COMPLETIONS, ask, assert_error
from twostroke.common.api.inputs.prompt import MAX_TEXT_BYTES
from twostroke.common.api.inputs.request import MAX_LOGPROB_VALUES

A, B, C, D = range(64, 68)
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
BODIES = {CHAT: HELLO, COMPLETIONS: {"prompt": [C, A, D], "max_tokens": 2}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
both_routes = pytest.mark.parametrize("route", BODIES)


def reply_to(server, route, body):
    status, reply = server.post(route, body)
    assert status == 200, reply
    return reply


def prompt_fields(route, reply):
    """Returns the object that holds the prompt's ids and logprobs."""
    return reply if route == CHAT else reply["choices"][0]


@pytest.fixture(scope="module")
def wide_worker(tmp_path_factory):
    """A worker with a long context, whose tokenizer puts the token 1 before a text and EOS after it."""
    folder = write_chat_tokenizer(tmp_path_factory.mktemp("wrapping"))
    backend = Backend.from_file(f"{folder}/tokenizer.json")
    backend.post_processor = TemplateProcessing("[ $A ]", special_tokens=[("[", 1), ("]", EOS)])
    backend.save(f"{folder}/tokenizer.json")
    with FakeServers(folder) as servers:
        yield servers.worker(context_length=2**17).wait_ready()


def test_prompt_logprobs_list_each_token_and_the_likeliest(server):
    [choice] = reply_to(server, COMPLETIONS, BODIES[COMPLETIONS] | {"prompt_logprobs": 1})["choices"]
    best = {"64": {"logprob": -A, "rank": 1, "decoded_token": "a"}}
    # Like a worker of release 0.1.0, the fake engine reports no rank for a token outside the top.
    own = {"67": {"logprob": -D, "rank": None, "decoded_token": "d"}}
    assert choice["prompt_logprobs"] == [None, best, own | best]
    assert (choice["text"], choice["logprobs"]) == ("aa", None)


@pytest.mark.parametrize(("in_prompt", "in_answer"), [(3, 1), (0, 2)])
def test_a_chats_prompt_and_answer_each_get_their_own_number_of_logprobs(
    servers, server, in_prompt, in_answer
):
    fields = {"prompt_logprobs": in_prompt, "logprobs": True, "top_logprobs": in_answer, "n": 2}
    reply = reply_to(server, CHAT, HELLO | fields)
    top = set(range(A, A + in_prompt))
    expected = [top | {token} for token in servers.engine.submits[0].prompt[1:]]
    assert [set(map(int, each)) for each in reply["prompt_logprobs"][1:]] == expected
    for choice in reply["choices"]:
        assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [in_answer] * 2


def test_prompt_logprobs_do_not_echo_the_prompt(servers):
    body = BODIES[COMPLETIONS] | {"prompt_logprobs": 2, "logprobs": 0}
    [choice] = reply_to(servers.router, COMPLETIONS, body)["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{"a": -A}] * 2


@both_routes
def test_token_ids_come_whole_or_as_deltas(servers, server, route):
    servers.engine.script = [B, C, EOS]
    body = BODIES[route] | {"return_token_ids": True, "max_tokens": 9}
    reply = reply_to(server, route, body)
    prompt = servers.engine.submits[0].prompt
    assert prompt_fields(route, reply)["prompt_token_ids"] == prompt
    assert reply["choices"][0]["token_ids"] == [B, C, EOS]
    chunks = server.stream(route, body)
    assert [prompt_fields(route, each).get("prompt_token_ids") for each in chunks] == [prompt, None, None]
    assert [each["choices"][0]["token_ids"] for each in chunks] == [[B], [C], [EOS]]


@both_routes
def test_the_ids_and_logprobs_of_a_long_prompt_are_complete(wide_worker, route):
    text = (
        {"messages": [{"role": "user", "content": "z" * 3000}]} if route == CHAT else {"prompt": "z" * 3000}
    )
    body = BODIES[route] | text | {"return_token_ids": True}
    whole = prompt_fields(route, reply_to(wide_worker, route, body | {"prompt_logprobs": 0}))
    streamed = prompt_fields(route, wide_worker.stream(route, body)[0])
    prompt = wide_worker.engine.submits[-1].prompt
    assert whole["prompt_token_ids"] == streamed["prompt_token_ids"] == prompt
    assert [int(*each) for each in whole["prompt_logprobs"][1:]] == prompt[1:]


def test_prompt_ids_and_logprobs_count_towards_the_limit_on_a_reply(wide_worker):
    body = {"prompt": [A] * 70_000, "n": 128, "return_token_ids": True}
    assert_error(wide_worker.post(COMPLETIONS, body), 400, str(MAX_LOGPROB_VALUES))
    # A chat's default token limit leaves room for the prompt's logprobs.
    body = {"messages": HELLO["messages"], "prompt_logprobs": 128, "stop_token_ids": [A]}
    assert reply_to(wide_worker, CHAT, body)["choices"][0]["finish_reason"] == "stop"


@both_routes
@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1}, slice(1 - CONTEXT_LENGTH, None)),
    ],
)
def test_a_prompt_is_truncated_alike_on_both_workers(servers, server, route, fields, kept):
    text = "".join(map(str, range(200)))
    body = {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}
    expected = reply_to(server, "/tokenize", body)["tokens"][kept]
    usage = reply_to(server, route, body | fields | {"max_tokens": 2})["usage"]
    assert all(each.prompt == expected for each in servers.engine.submits + servers.prefill.engine.submits)
    assert usage["total_tokens"] == min(len(expected) + 2, CONTEXT_LENGTH)
    assert reply_to(server, "/tokenize", body | fields)["tokens"] == expected


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        (COMPLETIONS, {"prompt": "abcd"}, [1, C, D, EOS]),
        (COMPLETIONS, {"prompt": "a"}, [1, A, EOS]),
        (COMPLETIONS, {"prompt": "abcd", "truncate_prompt_tokens": 2}, [D, EOS]),
        (COMPLETIONS, {"prompt": "aabcd", "add_special_tokens": False}, [A, B, C, D]),
        (COMPLETIONS, {"prompt": [1, A, B, C, D]}, [A, B, C, D]),
        ("/v1/embeddings", {"input": "abcd"}, [1, A, B, EOS]),
        ("/v1/embeddings", {"input": "abcd", "truncation_side": "left"}, [1, C, D, EOS]),
        ("/v1/embeddings", {"input": "ab" + "z" * MAX_TEXT_BYTES}, [1, A, B, EOS]),
    ],
)
def test_truncation_keeps_the_special_tokens_that_the_tokenizer_adds(wide_worker, route, fields, expected):
    reply_to(wide_worker, route, {"truncate_prompt_tokens": 4} | fields)
    assert wide_worker.engine.submits[-1].prompt == expected


def test_a_truncated_prompt_is_echoed_as_the_model_saw_it(servers):
    body = {"prompt": "abcd", "truncate_prompt_tokens": 2, "echo": True, "max_tokens": 1}
    assert ask(servers.router, COMPLETIONS, body)["choices"][0]["text"] == "cda"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS, "chat_template_kwargs": {"thinking": "on"}},
        {"tools": TOOLS, "tool_choice": "none", "add_generation_prompt": False},
        {"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True},
    ],
)
def test_tokenize_gives_the_prompt_of_a_chat(servers, server, fields):
    reply_to(server, CHAT, HELLO | fields)
    prompt = servers.engine.submits[0].prompt
    expected = {"tokens": prompt, "count": len(prompt), "max_model_len": CONTEXT_LENGTH, "token_strs": None}
    assert reply_to(server, "/tokenize", HELLO | fields) == expected


def test_a_chats_prompt_has_the_tokenizers_special_tokens_only_on_request(wide_worker):
    def tokens(**fields):
        reply_to(wide_worker, CHAT, HELLO | fields)
        prompt = wide_worker.engine.submits[-1].prompt
        assert reply_to(wide_worker, "/tokenize", HELLO | fields)["tokens"] == prompt
        return prompt

    assert tokens(add_special_tokens=True) == [1, *tokens(), EOS]


def test_tokenize_can_leave_out_the_generation_prompt_and_name_the_tokens(servers):
    body = HELLO | {"add_generation_prompt": False, "return_token_strs": True}
    assert "".join(reply_to(servers.router, "/tokenize", body)["token_strs"]) == "<|start|>userĊHi<|end|>Ċ"
    for body in ({}, HELLO | {"prompt": "a"}):
        assert_error(servers.router.post("/tokenize", body), 400, "exactly one", "prompt")


def test_logprobs_can_be_chosen_and_named_by_id(servers):
    fields = {"logprob_token_ids": [D], "return_tokens_as_token_ids": True, "logprobs": True, "max_tokens": 1}
    expected = {"token_id:64": -A, "token_id:67": -D}
    [entry] = ask(servers.router, CHAT, HELLO | fields)["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["bytes"]) == ("token_id:64", [97])
    assert {each["token"]: each["logprob"] for each in entry["top_logprobs"]} == expected
    logprobs = ask(servers.router, COMPLETIONS, BODIES[COMPLETIONS] | fields)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["top_logprobs"]) == (["token_id:64"], [expected])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"include_reasoning": False}, ("", "abc")),
        ({"reasoning": {"exclude": True}}, ("", "abc")),
        ({"stop": "b", "include_stop_str_in_output": True}, ("hm", "ab")),
        ({"echo": True}, ("hm", "Soabc")),
    ],
)
def test_options_that_change_a_chats_message(servers, stream, fields, expected):
    servers.engine.script = servers.tokenizer.encode("hm</think>abc<|end|>")
    messages = [*HELLO["messages"], {"role": "assistant", "content": "So"}]
    body = {"messages": messages, "chat_template_kwargs": {"thinking": "on"}} | fields
    [choice] = ask(servers.router, CHAT, body, stream)["choices"]
    assert (choice["reasoning"], choice["text"]) == expected


@pytest.mark.parametrize(
    "budget",
    [{"thinking_token_budget": 4}, {"reasoning": {"max_tokens": 4}}, {"thinking": {"budget_tokens": 4}}],
)
def test_a_reasoning_budget_binds(servers, chat_tokenizer, budget):
    body = HELLO | budget | {"chat_template_kwargs": {"thinking": "on"}}
    for limit in (4, 20):
        reply_to(servers.router, CHAT, body | {"max_tokens": limit})
    out_of_reach, grammar = (each.sampling.grammar for each in servers.engine.submits)
    assert out_of_reach is None
    tokenizer = LLTokenizer(f"{chat_tokenizer}/tokenizer.json", eos_token=EOS)
    for answer, is_allowed in (("zzzz</think>zzzzzz", True), ("zzzzz</think>z", False)):
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        tokens = servers.tokenizer.encode(answer)
        steps = (matcher.compute_logit_bias()[each] and matcher.consume_token(each) for each in tokens)
        assert all(steps) == is_allowed


def test_request_id_names_the_reply_and_stream_interval_groups_its_tokens(server):
    chunks = server.stream(
        COMPLETIONS, {"prompt": "a", "request_id": "7", "stream_interval": 3, "max_tokens": 6}
    )
    assert {each["id"] for each in chunks} == {"cmpl-7"}
    assert [each["choices"][0]["text"] for each in chunks] == ["a", "aaa", "aa"]


@both_routes
def test_the_defaults_of_unsupported_fields_are_accepted(servers, route):
    defaults = {
        **dict.fromkeys(("use_beam_search", "return_weight_versions", "return_meta_info"), False),
        **dict.fromkeys(("routed_experts_prompt_start", "routed_experts_start_len", "top_k"), 0),
        "length_penalty": 1.0,
        "bad_words": [],
        "mm_payload": "tensors",
        "session_id": "s",
        "structured_outputs": {},
        "guided_choice": [],
        "guided_regex": "",
        "prompt_logprobs": False,
    }
    assert ask(servers.router, route, BODIES[route] | defaults) == ask(servers.router, route, BODIES[route])
    assert servers.engine.submits[0].sampling.grammar is None


@both_routes
@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        *(
            ({name: value}, "not supported", name)
            for name, value in {
                "bad_words": ["a"],
                "allowed_token_ids": [A],
                "use_beam_search": True,
                "length_penalty": 2,
                "chat_template": "{{ 1 }}",
                "kv_transfer_params": {"do_remote_decode": True},
            }.items()
        ),
        ({"prompt_logprobs": 1, "stream": True}, "with `stream`", "prompt_logprobs"),
        ({"prompt_logprobs": -1}, ">= 0", "prompt_logprobs"),
        ({"truncate_prompt_tokens": 0}, "at least 1", "truncate_prompt_tokens"),
        ({"logprob_token_ids": [A]}, "needs `logprobs`", "logprob_token_ids"),
        ({"logprob_token_ids": [-1], "logprobs": True}, "vocabulary", "logprob_token_ids"),
        ({"structured_outputs": {"regex": "("}}, "invalid", "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "length >= 1", "structured_outputs.choice"),
        ({"guided_whitespace_pattern": " / x"}, "only spaces", "guided_whitespace_pattern"),
        (
            {"structured_outputs": {"whitespace_pattern": "["}},
            "invalid",
            "structured_outputs.whitespace_pattern",
        ),
        ({"guided_json": "{"}, "invalid", "guided_json"),
        ({"regex": "a", "guided_choice": ["a"]}, "give one", "guided_choice"),
    ],
)
def test_invalid_and_unsupported_fields_are_refused_by_name(servers, route, fields, cause, param):
    assert_error(servers.router.post(route, BODIES[route] | fields), 400, cause, param)


TAG = json.dumps({"triggers": ["@"], "structures": [{"begin": "@f", "schema": {}, "end": ";"}]})
EXACT = '{"const": 0.12345678901234567890123}'


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ('"structured_outputs": {"json_object": true}', '"response_format": {"type": "json_object"}'),
        (f'"structured_outputs": {{"structural_tag": {json.dumps(TAG)}}}', f'"structural_tag": {TAG}'),
        (f'"structured_outputs": {{"json": {EXACT}}}', f'"json_schema": {EXACT}'),
        (f'"guided_json": {EXACT}', f'"json_schema": {EXACT}'),
    ],
)
def test_a_constraint_gives_the_same_grammar_under_vllms_name(servers, server, theirs, ours):
    for field in (theirs, ours):
        assert server.call("POST", COMPLETIONS, f'{{"prompt": "a", {field}}}'.encode())[0] == 200
    first, second = (each.sampling.grammar for each in servers.engine.submits)
    assert first and first == second
