"""Every API feature gives the same reply from a cluster as from one colocated worker, streamed or not."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch

from support.models.chat_tokenizer import END_THINK, write_chat_tokenizer
from support.models.tiny_models import EOS, random_prompts, reference_model
from support.servers.clusters import CPU, Cluster, generate, info_of, wait_until_empty
from support.servers.fake_servers import cached_tokenizer
from support.servers.processes import open_request, start, stream_events
from support.servers.replies import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ROUTES,
    agreed_by,
    ask,
    assert_close,
    assert_error,
    body_of,
)
from twostroke.common.protocol.engine import MAX_TOP_LOGPROBS

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
TAG = {"triggers": ["@"], "structures": [{"begin": "@f", "schema": SCHEMA, "end": ";"}]}
TEXTS = ["Count: 1 2 3, and then go on for as long as you can", "Héllo"]
# A random model would pad JSON with white space.
NO_SPACE = dict.fromkeys(("197", "198", "201", "220"), -100)

# Each feature's OpenAI fields, and the routes that support it. `body_for` translates them for /generate.
FEATURES = {
    "greedy": ({"temperature": 0}, ROUTES),
    "filters": ({"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01}, ROUTES),
    "n": ({"n": 3}, ROUTES),
    "batch": ({"prompt": TEXTS}, (COMPLETIONS, GENERATE)),
    "penalties": ({"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}, ROUTES),
    "bias": ({"logit_bias": {"64": 5, "65": -100}}, ROUTES),
    "eos first": ({"logit_bias": {str(EOS): 100}}, ROUTES),
    "min_tokens": ({"min_tokens": 1}, ROUTES),
    "one token": ({"max_tokens": 1}, ROUTES),
    "stop": ({"stop": [*"aeiou", "qa"], "stop_regex": "[0-9]"}, ROUTES),
    "raw": ({"ignore_eos": True, "no_stop_trim": True, "skip_special_tokens": False}, ROUTES),
    "logprobs": ({"logprobs": 2}, ROUTES),
    "echo": ({"echo": True}, (COMPLETIONS, GENERATE)),
    "json_schema": ({"json_schema": json.dumps(SCHEMA)}, ROUTES),
    "regex": ({"regex": "[a-c]{3}é[0-9]"}, ROUTES),
    "ebnf": ({"ebnf": 'root ::= "(" root ")" | [xy]'}, ROUTES),
    "structural_tag": ({"structural_tag": json.dumps(TAG)}, ROUTES),
    "json_object": ({"response_format": {"type": "json_object"}}, (CHAT, COMPLETIONS)),
    "tools": ({"tools": TOOLS, "tool_choice": "required", "max_tokens": 36}, (CHAT,)),
    "continue": ({"continue_final_message": True}, (CHAT,)),
    "token_ids_logprob": ({"token_ids_logprob": [64, EOS]}, (GENERATE,)),
    "reasoning": ({"chat_template_kwargs": {"thinking": "on"}, "logit_bias": {str(END_THINK): 5}}, (CHAT,)),
}
GRAMMARS = {"json_schema", "regex", "ebnf", "structural_tag", "json_object", "tools"}  # at most one


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("chat_model"), dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 50}))
    # As in some fine-tunes, only the tokenizer names the token that ends a turn.
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": None}))
    return write_chat_tokenizer(folder)


@pytest.fixture(scope="module")
def servers(model):
    flags = (*CPU, "--max-total-tokens", 4096)
    with contextlib.ExitStack() as stack:
        single = stack.enter_context(start("serve", "--model", model, *flags))
        cluster = stack.enter_context(Cluster(model, *flags, prefill=("--chunked-prefill-size", 100)))
        yield cluster, single.wait_ready()
        wait_until_empty(cluster.prefill, cluster.decode, single)
        assert cluster.decode.metric("twostroke_kv_transfers_failed_total") == 0


@pytest.fixture
def cluster(servers):
    return servers[0]


@pytest.fixture
def single(servers):
    return servers[1]


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.router.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def agreed(cluster, single):
    """Returns a function that checks that the cluster and one worker agree on a reply, and returns it."""
    return functools.partial(agreed_by, (single, cluster.router))


def body_for(route, **given):
    return body_of(route, **{"prompt": TEXTS[0], "max_tokens": 8, "seed": 7} | given)


def cases():
    """Yields each feature on each of its routes, and each pair of features on one route that has both."""
    for name, (fields, routes) in FEATURES.items():
        yield from (pytest.param(route, fields, id=f"{name} {route}") for route in routes)
    for number, names in enumerate(itertools.combinations(FEATURES, 2)):
        (one, its_routes), (other, others_routes) = map(FEATURES.get, names)
        routes = [route for route in its_routes if route in others_routes]
        # A prefill is refused beside any grammar that does not begin with free text.
        is_refused = "continue" in names and not (GRAMMARS - {"structural_tag"}).isdisjoint(names)
        if routes and not GRAMMARS.issuperset(names) and not is_refused:
            route = routes[number % len(routes)]
            biases = {"logit_bias": one.get("logit_bias", {}) | other.get("logit_bias", {})}
            yield pytest.param(route, one | other | biases, id=f"{' + '.join(names)} {route}")


def reference_logprobs(model, tokens):
    """Returns transformers' logprobs. Row i is the distribution of the token that follows `tokens[i]`."""
    with torch.no_grad():
        return reference_model(model)(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize(("route", "fields"), list(cases()))
def test_each_feature_and_each_pair_of_features_matches_one_worker(agreed, model, route, fields):
    body = body_for(route, **fields)
    choices = agreed(route, body)["choices"]
    prompts = fields.get("prompt", TEXTS[:1])
    assert len(choices) == len(prompts) * fields.get("n", 1)
    if not body.get("return_logprob"):
        return
    for index, choice in enumerate(choices):
        prompt = cached_tokenizer(model).encode(prompts[index // fields.get("n", 1)])
        tokens = prompt + choice["output_ids"]
        rows = reference_logprobs(model, tokens)
        expected = [
            [rows[at - 1, token].item() if at else None, token, None] for at, token in enumerate(tokens)
        ]
        assert_close(choice["input_token_logprobs"], expected[: len(prompt)] if "echo" in fields else [])
        assert_close(choice["output_token_logprobs"], expected[len(prompt) :])
        if wanted := fields.get("token_ids_logprob"):
            named = [None, *([[row[token].item(), token, None] for token in wanted] for row in rows[:-1])]
            assert_close(choice["input_token_ids_logprobs"], named[: len(prompt)] if "echo" in fields else [])
            assert_close(choice["output_token_ids_logprobs"], named[len(prompt) :])
        if "logprobs" in fields:
            best = [row.topk(2) for row in rows[:-1]]
            tops = [
                None,
                *(
                    [[value.item(), token.item(), None] for value, token in zip(*each, strict=True)]
                    for each in best
                ),
            ]
            assert_close(choice["input_top_logprobs"], tops[: len(prompt)] if "echo" in fields else [])
            assert_close(choice["output_top_logprobs"], tops[len(prompt) :])


def test_eos_as_the_first_token_ends_the_request_unless_min_tokens_is_set(agreed):
    reply = agreed(COMPLETIONS, body_for(COMPLETIONS, logit_bias={str(EOS): 100}))
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("", "stop", 1)
    reply = agreed(COMPLETIONS, body_for(COMPLETIONS, logit_bias={str(EOS): 100}, min_tokens=3))
    assert reply["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_max_tokens_of_0_1_and_2_is_honoured(agreed, limit):
    reply = agreed(COMPLETIONS, body_for(COMPLETIONS, temperature=0, max_tokens=limit))
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (limit, "length")


def test_parallel_samples_are_the_same_alone_and_under_load(agreed, cluster):
    body = body_for(CHAT, n=4, temperature=0.8, max_tokens=32, ignore_eos=True)
    expected = agreed(CHAT, body)
    assert len({choice["text"] for choice in expected["choices"]}) == 4
    with ThreadPoolExecutor(16) as threads:
        for reply in threads.map(lambda number: ask(cluster.router, CHAT, body, number % 2), range(16)):
            assert_close(reply, expected)
    one, three = (agreed(CHAT, body_for(CHAT, n=n, temperature=0)) for n in (1, 3))
    assert three["choices"] == one["choices"] * 3
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]


def test_sampling_defaults_come_from_generation_config_and_the_seed_matters(agreed):
    def text(**fields):
        return agreed(COMPLETIONS, body_for(COMPLETIONS, max_tokens=24, ignore_eos=True, **fields))["choices"]

    assert text() == text(temperature=0.7, top_k=50) != text(temperature=1, top_k=-1)
    assert text(seed=8) != text()


def test_echo_scores_a_prompt_whether_it_is_cached_or_not(agreed, model):
    (prompt,) = random_prompts(120, seed=21)  # longer than a chunk
    rows = reference_logprobs(model, prompt)
    expected = [None, *(rows[at, token].item() for at, token in enumerate(prompt[1:]))]
    for _cold_then_cached in range(2):
        body = {"prompt": [prompt], "echo": True, "logprobs": 2, "max_tokens": 4, "temperature": 0}
        scores = agreed(COMPLETIONS, body | {"ignore_eos": True})["choices"][0]["logprobs"]["token_logprobs"]
        assert len(scores) == 124
        assert_close(scores[:120], expected)


@pytest.mark.parametrize(("top", "limit"), [(3, 5), (3, 1), (MAX_TOP_LOGPROBS, 1)])
def test_the_first_token_has_its_logprobs(agreed, top, limit):
    [choice] = agreed(CHAT, body_for(CHAT, logprobs=top, max_tokens=limit, ignore_eos=True))["choices"]
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [top] * limit
    [choice] = agreed(COMPLETIONS, body_for(COMPLETIONS, logprobs=top, max_tokens=1))["choices"]
    [token], [listed] = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    assert token in listed and len(listed) == top + (token not in list(listed)[:top])


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_prompt_logprobs_of_a_truncated_prompt_match_transformers(cluster, model, route):
    body = body_for(route, prompt=TEXTS[0] * 4, logprobs=1, max_tokens=3, ignore_eos=True)
    whole = cluster.router.post("/tokenize", body | {"logprobs": None, "top_logprobs": None})[1]["tokens"]
    body |= {"prompt_logprobs": 2, "return_token_ids": True, "truncate_prompt_tokens": 110}  # over a chunk
    status, reply = cluster.router.post(route, body)
    assert status == 200, reply
    fields = reply | reply["choices"][0]
    prompt = fields["prompt_token_ids"]
    assert len(whole) > 110 and prompt == whole[-110:] and len(fields["token_ids"]) == 3
    assert fields["prompt_logprobs"][0] is None
    rows = reference_logprobs(model, prompt)[:-1]
    for token, row, listed in zip(prompt[1:], rows, fields["prompt_logprobs"][1:], strict=True):
        assert set(map(int, listed)) == {token, *row.topk(2).indices.tolist()}
        for key, entry in listed.items():
            logprob = row[int(key)].item()
            assert_close(entry["logprob"], logprob)
            assert (row > logprob + 1e-4).sum() < entry["rank"] <= (row > logprob - 1e-4).sum()


@pytest.mark.parametrize(
    ("kind", "constraint", "pattern"),
    [
        ("json", SCHEMA, r'\{"a":[12]\}'),
        ("regex", "[a-c]{3}é", "[a-c]{3}é"),
        ("choice", ["x|y", "x|y (z)", '"é"'], r'x\|y( \(z\))?|"é"'),
        ("grammar", 'root ::= "<" [xy] ">"', "<[xy]>"),
    ],
)
def test_vllms_constraints_bind_under_both_their_names(agreed, kind, constraint, pattern):
    for route, fields in (
        (CHAT, {"structured_outputs": {kind: constraint}}),
        (COMPLETIONS, {f"guided_{kind}": constraint, "guided_decoding_backend": "xgrammar"}),
    ):
        [choice] = agreed(route, body_for(route, max_tokens=16, logit_bias=NO_SPACE, **fields))["choices"]
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_constrained_answers_match_their_grammars(agreed):
    def choice(**fields):
        return agreed(CHAT, body_for(CHAT, max_tokens=64, temperature=0, logit_bias=NO_SPACE, **fields))[
            "choices"
        ][0]

    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    assert json.loads(choice(response_format=wanted)["text"]) in ({"a": 1}, {"a": 2})
    assert re.fullmatch("[a-c]{3}é[0-9]", choice(regex="[a-c]{3}é[0-9]")["text"])
    called = choice(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    assert called["calls"] in ([["f", '{"a":1}']], [["f", '{"a":2}']])
    assert (called["text"], called["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize("where", ["response_format", "json_schema", "sampling_params", "tools"])
def test_the_numbers_of_a_schema_come_back_exactly(cluster, where):
    value = '{"a":[1234567890123456789,0.12345678901234567890123]}'
    schema = {"type": "object", "const": "VALUE"}
    route, fields = {
        "response_format": (CHAT, {where: {"type": "json_schema", "json_schema": {"schema": schema}}}),
        "json_schema": (COMPLETIONS, {where: json.dumps(schema).replace('"VALUE"', value)}),
        "sampling_params": (GENERATE, {"json_schema": schema}),
        "tools": (
            CHAT,
            {where: [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"},
        ),
    }[where]
    fields |= {"parallel_tool_calls": False} if where == "tools" else {}
    body = json.dumps(body_for(route, max_tokens=140, logit_bias=NO_SPACE, **fields)).replace(
        '"VALUE"', value
    )
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(cluster.router.url + route, body.encode(), headers)
    ) as reply:
        assert json.dumps(value) in reply.read().decode()


def test_word_limits_costly_samples_and_surrogate_pairs_are_served(cluster):
    letters = {"logit_bias": {"64": 100}, "max_tokens": 50}
    for fields in [
        letters | {"regex": r"(\w{1,20} ?){1,200}"},
        letters | {"json_schema": {"type": "string", "pattern": r"^(\w{1,20} ?){1,200}$"}},
        {"regex": ".* .{1000}", "n": 40, "max_tokens": 60},
    ]:
        choices = ask(cluster.router, COMPLETIONS, body_for(COMPLETIONS, **fields))["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["length"] * fields.get("n", 1)
    reply = ask(cluster.router, COMPLETIONS, body_for(COMPLETIONS, ebnf=r'root ::= "\ud83d\ude00"'))
    assert reply["choices"][0]["text"] == "😀"


def test_a_structural_tag_follows_its_trigger(agreed, model):
    (trigger,) = cached_tokenizer(model).encode("@")
    body = body_for(GENERATE, structural_tag=TAG, max_tokens=11, logit_bias={str(trigger): 100} | NO_SPACE)
    assert agreed(GENERATE, body)["choices"][0]["text"] in ('@f{"a":1};@', '@f{"a":2};@')


def test_a_final_message_is_continued(agreed):
    fields = {"temperature": 0, "ignore_eos": True}
    prompt = f"<|start|>user\n{TEXTS[0]}<|end|>\n<|start|>assistant\n4 5"
    chat = agreed(CHAT, body_for(CHAT, continue_final_message=True, **fields))
    plain = agreed(COMPLETIONS, body_for(COMPLETIONS, prompt=prompt, **fields))
    assert chat["choices"][0]["text"] == plain["choices"][0]["text"]
    assert chat["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_an_aborted_answer_keeps_its_tokens(cluster, single):
    body = body_for(GENERATE, max_tokens=900, ignore_eos=True) | {"rid": "mine", "stream": True}
    answers = []
    for server in (cluster.router, single):
        with open_request(server.url + GENERATE, body) as response:
            events = stream_events(response)
            next(events)
            with open_request(f"{server.url}/abort_request", {"rid": "mine"}) as aborted:
                assert aborted.status == 200
            *_, last = events
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        answers.append(last["output_ids"])
    shorter, longer = sorted(answers, key=len)
    assert shorter and shorter == longer[: len(shorter)]
    wait_until_empty(cluster.prefill, cluster.decode, single)


def test_reasoning_may_end_with_the_first_token(agreed):
    fields = {"chat_template_kwargs": {"thinking": "on"}, "logit_bias": {str(END_THINK): 100} | NO_SPACE}
    reply = agreed(CHAT, body_for(CHAT, regex="yes", **fields))
    assert (reply["choices"][0]["reasoning"], reply["choices"][0]["text"]) == ("", "yes")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 1


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]
    sure: bool


def test_the_openai_client_parses_answers_and_streamed_calls(client):
    common = {"model": "any", "messages": [{"role": "user", "content": "Well?"}], "logit_bias": NO_SPACE}
    reply = client.chat.completions.parse(response_format=Verdict, **common)
    assert isinstance(reply.choices[0].message.parsed, Verdict)

    named = {"type": "function", "function": {"name": "Verdict"}}
    tools = [*TOOLS, openai.pydantic_function_tool(Verdict)]
    tools = [each | {"function": each["function"] | {"strict": True}} for each in tools[:2]] + tools[2:]
    with client.chat.completions.stream(tools=tools, tool_choice=named, **common) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Verdict) and len(deltas) > 1
    assert (call.function.name, choice.finish_reason) == ("Verdict", "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": "noted"}
    history = [*common["messages"], choice.message.model_dump(), result]
    assert (
        client.chat.completions.create(model="any", messages=history, max_tokens=1).usage.completion_tokens
        == 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_external_router_can_pair_the_workers_with_bootstrap_fields(cluster, single, stream):
    body = body_for(GENERATE, prompt=TEXTS, n=2, echo=True, logprobs=2)
    port = info_of(cluster.prefill)["disaggregation_bootstrap_port"]
    paired = body | {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": port,
        "bootstrap_room": 2**62 + 2 * stream + 1,
    }
    with ThreadPoolExecutor(2) as threads:
        exported, answered = threads.map(
            lambda side: ask(side, GENERATE, paired, stream), (cluster.prefill, cluster.decode)
        )
    assert_close(answered, ask(single, GENERATE, body))
    assert [each["output_ids"] for each in exported["choices"]] == [
        each["output_ids"][:1] for each in answered["choices"]
    ]


def test_embeddings_are_transformers_last_hidden_states(client, single, model):
    prompts = random_prompts(5, 130, seed=22)
    ours = client.embeddings.create(model="any", input=prompts, dimensions=48).data
    _, alone = single.post("/v1/embeddings", {"input": prompts, "dimensions": 48})
    for prompt, pd_reply, one_reply in zip(prompts, ours, alone["data"], strict=True):
        with torch.no_grad():
            state = reference_model(model).model(torch.tensor([prompt])).last_hidden_state[0, -1, :48]
        assert_close([pd_reply.embedding, one_reply["embedding"]], [(state / state.norm()).tolist()] * 2)


@pytest.mark.parametrize("stream", [False, True])
def test_only_a_prompt_seen_before_counts_as_cached(cluster, single, stream):
    body = {"prompt": random_prompts(500, seed=23 + stream)[0], "max_tokens": 2, "n": 2}
    for server in (cluster.router, single):
        usages = [ask(server, COMPLETIONS, body, stream)["usage"] for _ in range(2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 496]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_a_400(cluster, stream):
    result = cluster.router.post(CHAT, body_for(CHAT, prompt="a" * 1100, stream=stream))
    assert_error(result, 400, "the context length is 1024 tokens", "messages")


@pytest.mark.parametrize("route", ROUTES)
def test_a_new_prompt_is_computed_once_by_prefill_and_sent_once(cluster, route):
    def counters():
        wait_until_empty(cluster.prefill, cluster.decode)
        computed = [
            each.metric("twostroke_prompt_tokens_computed_total")
            for each in (cluster.prefill, cluster.decode)
        ]
        return *computed, cluster.decode.metric("twostroke_kv_transfer_bytes_total")

    before = counters()
    reply = ask(cluster.router, route, body_for(route, prompt=route.ljust(990, "."), n=3))
    size = (reply["usage"] or reply["choices"][0])["prompt_tokens"]
    spent = [after - earlier for after, earlier in zip(counters(), before, strict=True)]
    assert spent == [size, 0, -(-size // 16) * info_of(cluster.decode)["kv_page_bytes"]]


def test_decode_computes_no_prompt_and_receives_only_the_pages_that_it_lacks(cluster):
    def counters():
        wait_until_empty(cluster.prefill, cluster.decode)
        names = "twostroke_prompt_tokens_computed_total", "twostroke_kv_transfer_bytes_total"
        return [worker.metric(name) for worker in (cluster.prefill, cluster.decode) for name in names]

    def cost(prompt):
        before = counters()
        generate(cluster.router, prompt, 5)
        return [after - earlier for after, earlier in zip(counters(), before, strict=True)]

    page = info_of(cluster.decode)["kv_page_bytes"]
    assert page == 2 * 2 * 2 * 16 * 16 * 4  # layers, KV heads, key and value, tokens, head size, float32
    (prompt,) = random_prompts(500, seed=11)
    assert cost(prompt) == [500, 32 * page, 0, 32 * page]
    assert cost(prompt) == [4, page, 0, page]
    assert cost(prompt[:160]) == [16, 0, 0, 0]


def test_the_first_token_obeys_the_same_stop_conditions_as_later_tokens(cluster, single):
    (prompt,) = random_prompts(40, seed=12)
    first, second = generate(single, prompt, 2)
    for sampling in ({"max_new_tokens": 1}, {"stop_token_ids": [first]}, {"stop_token_ids": [second]}):
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 9} | sampling}
        (_, pd_reply), (_, one_reply) = (
            server.post("/generate", body) for server in (cluster.router, single)
        )
        assert (
            pd_reply["output_ids"]
            == one_reply["output_ids"]
            == [first, second][: len(one_reply["output_ids"])]
        )
        assert pd_reply["text"] == one_reply["text"]
        assert pd_reply["meta_info"]["finish_reason"] == one_reply["meta_info"]["finish_reason"]
    wait_until_empty(cluster.prefill, cluster.decode)


def test_a_seed_gives_the_same_sample_as_on_one_worker(cluster, single):
    (prompt,) = random_prompts(70, seed=13)
    sampling = {"temperature": 1.0, "top_k": 100, "top_p": 0.95, "min_p": 0.01}
    expected = generate(single, prompt, 24, sampling_seed=7, **sampling)
    assert [generate(cluster.router, prompt, 24, sampling_seed=7, **sampling) for _ in range(2)] == [
        expected
    ] * 2
    assert generate(cluster.router, prompt, 24, sampling_seed=8, **sampling) != expected


def test_a_worker_of_either_role_answers_on_its_own_port(cluster, single):
    (prompt,) = random_prompts(20, seed=14)
    assert (
        generate(cluster.prefill, prompt, 8)
        == generate(cluster.decode, prompt, 8)
        == generate(single, prompt, 8)
    )
