"""Every format through HTTP: scripted answers from a fake engine, and a forced call from a real one."""

import json
import shutil

import msgspec
import pytest

from support.models.format_samples import F_CALL, G_CALL, SAMPLES, TOOLS, written
from support.models.format_tokenizer import EOS_TEXT, write_format_tokenizer
from support.servers.clusters import CPU
from support.servers.fake_engine import worker_info
from support.servers.fake_servers import AppServer, FakeServers, cached_tokenizer
from support.servers.processes import get_json, start, wait_until
from support.servers.replies import CHAT, ask, assert_error
from twostroke.common.api.backend import ServedModel
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS
from twostroke.common.api.worker.app import create_worker_app
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.api import ApiOptions, ApiSettings, read_api_options
from twostroke.common.protocol.worker_info import WorkerInfo

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTIONS = [{"type": "function", "function": {"name": t.name, "parameters": t.parameters}} for t in TOOLS]


def options_of(name):
    return ApiOptions(tool_call_parser=name, reasoning_parser=SAMPLES[name].reasoning_parser)


@pytest.fixture(scope="module")
def servers(format_tokenizer):
    with FakeServers(format_tokenizer("special")) as servers:
        yield servers


@pytest.fixture(scope="module")
def worker_with(servers, format_tokenizer):
    """Takes `ApiOptions`, and returns a fake worker whose `chat` method answers with a script."""
    workers = {}

    def worker_with(options, kind="special"):
        if (options, kind) not in workers:
            folder = format_tokenizer(kind)
            worker = workers[options, kind] = servers.worker(
                api=options, tokenizer_path=folder, context_length=4096
            )

            def chat(script, stream=False, **fields):
                worker.engine.script = cached_tokenizer(folder).encode(script + EOS_TEXT)
                body = {"messages": HELLO, "tools": FUNCTIONS} | fields
                (choice,) = ask(worker, CHAT, body, stream)["choices"]
                return (
                    choice["reasoning"],
                    choice["text"],
                    list(map(tuple, choice["calls"])),
                    choice["finish_reason"],
                )

            worker.chat = chat
        return workers[options, kind].wait_ready()

    return worker_with


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_an_answer_is_split_and_its_stops_see_only_its_text(worker_with, name, stream):
    sample, chat = SAMPLES[name], worker_with(options_of(name)).chat
    thought, stops = sample.reasoning % "a\nEND", ["END", "<", "[", "\n"]
    script = thought + sample.preamble % "So." + written(name, F_CALL)
    assert chat(script, stream, stop=stops) == ("a\nEND", "So.", [F_CALL], "tool_calls")
    script = thought + sample.text % "Yes END no"
    assert chat(script, stream, stop=stops) == ("a\nEND", "Yes ", [], "stop")
    unseparated = chat(script, stream, stop_regex="E.D", separate_reasoning=False, tools=None)
    assert unseparated == ("", script.removesuffix("END no"), [], "stop")


@pytest.mark.parametrize("name", [name for name, each in TOOL_FORMATS.items() if each.end_of_turn])
def test_a_turn_ends_at_the_familys_token_though_it_is_no_eos_token(worker_with, name):
    chat, ends = worker_with(options_of(name)).chat, TOOL_FORMATS[name].end_of_turn
    for end in ends:
        script = written(name, G_CALL).removesuffix(ends[0]) + end + "more"
        assert chat(script) == ("", "", [G_CALL], "tool_calls")
        assert chat(script, ignore_eos=True, max_tokens=200)[3] == "length"


def test_markers_that_are_not_tokens_are_parsed_and_end_the_turn(worker_with):
    worker = worker_with(options_of("gpt-oss"), "text")
    script = SAMPLES["gpt-oss"].reasoning % "Hm" + written("gpt-oss", F_CALL) + "more"
    assert worker.chat(script) == worker.chat(script, True) == ("Hm", "", [F_CALL], "tool_calls")
    assert ask(worker, CHAT, {"messages": HELLO})["choices"][0]["matched_stop"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_unclosed_reasoning_is_made_unless_the_token_limit_cut_it(worker_with, stream):
    chat, call = worker_with(options_of("hermes")).chat, written("hermes", F_CALL)
    assert chat(f"<think>Hm\n{call}", stream) == ("Hm", "", [F_CALL], "tool_calls")
    assert chat(f"<think>{call}{'.' * 99}", stream, max_tokens=60)[1:] == ("", [], "length")


def test_a_stop_matches_a_skipped_special_token_only_after_the_reasoning(worker_with):
    chat = worker_with(options_of("hermes")).chat
    assert chat("<think>a\n<bos>b</think>c\n<bos>d", stop="\n<bos>") == ("a\nb", "c", [], "stop")


def test_allowed_tools_keep_the_prompt_and_restrict_the_calls(worker_with):
    worker = worker_with(options_of("hermes"))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": FUNCTIONS[1:]}}
    call = written("hermes", F_CALL)
    assert worker.chat(call)[2] == [F_CALL]
    assert worker.chat(call, tool_choice=allowed)[1:3] == (call, [])  # a fake engine ignores the grammar
    free, restricted = worker.engine.submits[-2:]
    assert free.prompt == restricted.prompt and not free.sampling.grammar
    assert r"\"g\\\"" in restricted.sampling.grammar and r"\"f\\\"" not in restricted.sampling.grammar


def test_kimi_numbers_its_calls_through_the_conversation(worker_with):
    worker, messages, ids = worker_with(options_of("kimi_k2")), [*HELLO], []
    worker.chat(written("kimi_k2", F_CALL, G_CALL))
    for _ in range(2):
        reply = worker.post(CHAT, {"messages": messages, "tools": FUNCTIONS})[1]["choices"][0]["message"]
        ids += (new_ids := [call["id"] for call in reply["tool_calls"]])
        messages += [reply, *({"role": "tool", "tool_call_id": each, "content": "7"} for each in new_ids)]
    assert ids == ["functions.f:0", "functions.g:1", "functions.f:2", "functions.g:3"]


@pytest.mark.parametrize(
    ("options", "cause", "param"),
    [
        (ApiOptions(), "not recognised", "tools"),
        (
            ApiOptions(tool_call_parser="hermes", reasoning_parser="gpt-oss"),
            "--tool-call-parser gpt-oss",
            None,
        ),
    ],
)
def test_calls_that_could_not_be_parsed_are_refused(worker_with, options, cause, param):
    assert_error(worker_with(options).post(CHAT, {"messages": HELLO, "tools": FUNCTIONS}), 400, cause, param)


def test_two_names_of_one_format_are_one_model_version(format_tokenizer, tmp_path):
    tokenizer = cached_tokenizer(format_tokenizer("special"))

    def published(*names):
        settings = ApiSettings(tool_call_parser=names[0], reasoning_parser=names[1])
        return read_api_options(settings, tmp_path, None)

    # Release 0.1.0 knows "hermes" and "qwen25", and lacks "qwen3_json".
    one, other = published("qwen3_json", "deepseek_r1"), published("qwen25", "qwen3-thinking")
    assert [each.tool_call_parser for each in (one, other)] == ["hermes", "qwen25"]
    first, second = (ServedModel.of(worker_info("null", api=each), tokenizer) for each in (one, other))
    assert first.version == second.version


def test_a_router_that_lacks_a_workers_parser_says_so(servers):
    later = ApiOptions(tool_call_parser="format_of_a_later_release")
    router = servers.router([servers.worker("prefill", api=later)], [servers.worker("decode")])
    cause = "'format_of_a_later_release', which the router's release does not have; upgrade the router"
    wait_until(lambda: cause in json.dumps(router.call("GET", "/readiness")[1]), what="the reason")


@pytest.fixture(scope="module")
def real_engine(tiny_model, tmp_path_factory):
    """Starts one real worker, and returns its description and its tokenizer."""
    folder = shutil.copytree(tiny_model("mistral"), tmp_path_factory.mktemp("formats"), dirs_exist_ok=True)
    with start("serve", "--model", write_format_tokenizer(folder, "special"), *CPU) as worker:
        info = msgspec.convert(get_json(f"{worker.wait_ready().url}/server_info"), WorkerInfo)
        yield info, cached_tokenizer(str(folder))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_real_model_is_forced_to_call_a_tool(real_engine, servers, name):
    """Each format gets an HTTP API of its own in front of the one engine."""
    info, tokenizer = real_engine
    info = msgspec.structs.replace(info, api=options_of(name))
    server = AppServer(create_worker_app([info], "127.0.0.1", tokenizer, NO_KEY))
    servers.callback(server.close)
    schema = {"properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    # The random model would reason for ever, and pad its JSON.
    favoured = tokenizer.encode(SAMPLES[name].reasoning.split("%s")[1])[0]
    body = {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "logit_bias": {favoured: 100} | dict.fromkeys(tokenizer.encode(" \t\r\n"), -100),
        "temperature": 0,
        "max_tokens": 200,
    }
    (choice,) = ask(server.wait_ready(), CHAT, body)["choices"]
    server.begin_closing()
    assert [(tool, json.loads(arguments)) for tool, arguments in choice["calls"]] == [("f", {"a": 1})]
    assert (choice["text"], choice["finish_reason"]) == ("", "tool_calls")
