"""Flags for chat templates, tool parsers and incremental streaming act in a cluster as on one worker."""

import contextlib
import functools
import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.tiny_models import EOS, VOCAB_SIZE
from support.servers.clusters import CPU, STRICT, wait_until_empty
from support.servers.processes import open_request, start, stream_events
from support.servers.replies import CHAT, COMPLETIONS, GENERATE, agreed_by, ask, assert_close

pytestmark = pytest.mark.slow

MARKERS = "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"
TAG, TOOL_CALLS, _ = range(VOCAB_SIZE - len(MARKERS), VOCAB_SIZE)
WHITE_SPACE = 197, 198, 201, 220
LLAMA_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<|python_tag|>{{ call.function.name }}{% endfor %}/{% endfor %}Go:"
)
SCHEMA = {"properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA, "strict": True}} for n in "fg"]
HELLO = [{"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def servers_by_format(tiny_model, tmp_path_factory):
    """Starts a colocated worker and a router for each tool format.

    A router takes these options from its prefill worker, so both routers can share one decode worker.
    """
    folder = shutil.copytree(tiny_model("mistral"), tmp_path_factory.mktemp("tools"), dirs_exist_ok=True)
    flags = ("--model", write_chat_tokenizer(folder, MARKERS), *CPU, "--max-total-tokens", 2048)
    (folder / "other.jinja").write_text(LLAMA_TEMPLATE)
    options = {
        "llama3": ("--chat-template", folder / "other.jinja", "--incremental-streaming-output"),
        "mistral": ("--tool-call-parser", "mistral"),
    }
    with contextlib.ExitStack() as stack:

        def launch(*args):
            return stack.enter_context(start(*args))

        decode = launch("decode", *flags)
        workers = {
            name: [launch(r, *flags, *own) for r in ("serve", "prefill")] for name, own in options.items()
        }
        servers_by_format = {
            name: (single, launch("router", "--prefill", prefill.url, "--decode", decode.url, *STRICT))
            for name, (single, prefill) in workers.items()
        }
        yield {name: [server.wait_ready() for server in pair] for name, pair in servers_by_format.items()}
        wait_until_empty(decode, *itertools.chain(*workers.values()))
        assert decode.metric("twostroke_prompt_tokens_computed_total") == 0


@pytest.fixture(params=["llama3", "mistral"])
def tools(request, servers_by_format):
    """Has `reply`, which sends a chat request with the given logit bias and returns its first choice."""

    def reply(logit_bias, **fields):
        biases = dict.fromkeys(WHITE_SPACE, -100) | logit_bias
        body = {"messages": HELLO, "tools": TOOLS, "temperature": 0, "max_tokens": 90, "logit_bias": biases}
        return agreed_by(servers_by_format[request.param], CHAT, body | fields)["choices"][0]

    opener = TAG if request.param == "llama3" else TOOL_CALLS
    return SimpleNamespace(reply=reply, opener=opener, servers=servers_by_format[request.param])


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "g"}}], ids=str
)
def test_one_tool_call_is_parsed(tools, choice):
    called = tools.reply({tools.opener: 100}, tool_choice=choice, parallel_tool_calls=False)
    ((name, arguments),) = called["calls"]
    assert name in ("fg" if isinstance(choice, str) else "g") and json.loads(arguments) == {"a": 1}
    assert (called["text"], called["finish_reason"]) == ("", "tool_calls")


def test_several_tool_calls_are_parsed(tools):
    called = tools.reply({tools.opener: 50, EOS: 100}, min_tokens=45)  # more than one call takes
    arguments = [json.loads(arguments) for _, arguments in called["calls"]]
    assert len(arguments) > 1 and arguments == [{"a": 1}] * len(arguments)
    assert (called["text"], called["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_plain_text_is_not_parsed_as_a_tool_call(tools, choice):
    plain = tools.reply({64: 100}, tool_choice=choice, max_tokens=4)
    assert (plain["text"], plain["calls"]) == ("aaaa", [])


def test_the_model_is_constrained_to_its_native_tool_format(tools):
    body = {"messages": HELLO, "tools": TOOLS[:1], "parallel_tool_calls": False, "logprobs": True, "seed": 1}
    body["logit_bias"] = dict.fromkeys(WHITE_SPACE, -100) | {tools.opener: 100}
    expected = '[TOOL_CALLS]f[ARGS]{"a":1}', '<|python_tag|>{"name": "f", "parameters": {"a":1}}'
    for server in tools.servers:
        (choice,) = server.post(CHAT, body)[1]["choices"]
        written = "".join(entry["token"] for entry in choice["logprobs"]["content"])
        assert written.removesuffix("<|end|>") == expected[tools.opener == TAG]
        assert (len(choice["message"]["tool_calls"][0]["id"]) == 9) == (tools.opener == TOOL_CALLS)


def test_the_chat_template_flag_replaces_the_models_template(servers_by_format):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "9"})
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}

    def outcome(name, route, **given):
        reply = agreed_by(servers_by_format[name], route, fields | given)
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]

    chat = functools.partial(outcome, route=CHAT, messages=messages)
    prompt = "user: Héllo/assistant: <|python_tag|>f/tool: 9/Go:"
    assert chat("llama3") == outcome("llama3", COMPLETIONS, prompt=prompt) != chat("mistral")


def test_incremental_events_join_to_the_whole_answer(servers_by_format):
    sampling = {"max_new_tokens": 20, "ignore_eos": True, "sampling_seed": 5, "n": 2}
    body = {"text": "Héllo", "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    wholes = agreed_by(servers_by_format["mistral"], GENERATE, body)["choices"]  # cumulative
    for server in servers_by_format["llama3"]:
        assert_close(ask(server, GENERATE, body)["choices"], wholes)
        with open_request(server.url + GENERATE, body | {"stream": True}) as response:
            events = list(stream_events(response))
        for index, whole in enumerate(wholes):
            own = [event | event["meta_info"] for event in events if event["index"] == index]
            assert [event["output_ids"] for event in own] == [[token] for token in whole["output_ids"]]
            assert "".join(event["text"] for event in own) == whole["text"]
            for name in ("input_token_logprobs", "output_token_logprobs"):
                assert_close([entry for event in own for entry in event[name]], whole[name])
            assert [event["finish_reason"] for event in own] == [None] * 19 + [whole["finish_reason"]]
