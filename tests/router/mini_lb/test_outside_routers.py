"""Runs SGLang's two routers and `--mini-lb`, each in front of the same two real workers, over IPv6."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from support.servers.clusters import CPU, wait_until_empty
from support.servers.processes import (
    START_TIMEOUT_S,
    get_json,
    open_request,
    post_json,
    start,
    status_of,
    stream_events,
    wait_until,
)
from support.system import namespaces

pytestmark = pytest.mark.system  # a network namespace

PREFILL, DECODE = "http://[::1]:30001", "http://[::1]:30002"
PORTS = {"rust": 8001, "their mini-lb": 8002, "our mini-lb": 8003}  # all are free in a private namespace
THEIRS = (sys.executable, "-m", "sglang_router.launch_router")
ENV = {"TWOSTROKE_CLUSTER_KEY": "the-cluster-key-of-this-test", "HF_HUB_OFFLINE": "1"}

LONG, SHORT = list(range(3, 43)), list(range(50, 70))
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Tell me about two-stroke engines."}]}
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
SCORED = {"sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
CASES = {
    "chat": ("/v1/chat/completions", CHAT | {"temperature": 0, "max_tokens": 6}),
    "chat with n and logprobs": (
        "/v1/chat/completions",
        CHAT | {"temperature": 1, "seed": 7, "n": 3, "max_tokens": 6, "logprobs": True, "top_logprobs": 2},
    ),
    "a list of prompts with n": (
        "/v1/completions",
        {"model": "m", "prompt": ["One stroke up.", "One down."], "n": 2, "seed": 7, "max_tokens": 6},
    ),
    "prompt logprobs": ("/generate", {"input_ids": LONG} | SCORED),
    "a batch with prompt logprobs": ("/generate", {"input_ids": [LONG, SHORT]} | SCORED),
}


@pytest.fixture(scope="module")
def pair(tiny_model, tiny_adapters):
    """The workers take an SGLang command line, and register with our proxy, which starts with none."""
    flags = ("--model-path", tiny_model("llama"), *CPU, "--host", "::1", "--max-total-tokens", 2048)
    flags += ("--trust-remote-code", "--tp", 1, "--pdlb-url", f"http://[::1]:{PORTS['our mini-lb']}")
    flags += ("--disaggregation-transfer-backend", "tcp", "--served-model-name", "m")
    flags += ("--lora-paths", f"tuned={tiny_adapters['plain']}")
    theirs = ("--pd-disaggregation", "--prefill", PREFILL, 8998, "--decode", DECODE, "--log-level", "warn")
    rust = ("--host", "[::1]", "--prometheus-host", "127.0.0.1", "--worker-startup-check-interval", 1)
    with namespaces.private() as host, contextlib.ExitStack() as stack:

        def run(*args, **more):
            return stack.enter_context(start(*args, env=ENV, **more))

        with host.entered():
            prefill = run("serve", *flags, "--disaggregation-mode", "prefill", "--port", 30001)
            decode = run("serve", *flags, "--disaggregation-mode", "decode", "--port", 30002)
            run("router", "--pd-disaggregation", "--mini-lb", "--host", "::1", "--port", PORTS["our mini-lb"])
            run(*theirs, "--mini-lb", "--host", "::1", "--port", PORTS["their mini-lb"], command=THEIRS)
            prefill.wait_ready()
            decode.wait_ready()
            run(*theirs, *rust, "--policy", "power_of_two", "--port", PORTS["rust"], command=THEIRS)
        yield SimpleNamespace(host=host, prefill=prefill, decode=decode)


@pytest.fixture(params=PORTS)
def router(request, pair):
    """The URL of a router that is ready. The test runs inside the namespace."""
    url = f"http://[::1]:{PORTS[request.param]}"
    probe = f"{url}/{'health' if request.param == 'their mini-lb' else 'readiness'}"
    with pair.host.entered():
        wait_until(lambda: status_of(probe) == 200, START_TIMEOUT_S, probe)
        yield url


def comparable(value):
    """Returns a response without the fields that differ between requests."""
    if isinstance(value, dict):
        varying = ("id", "created", "e2e_latency")
        return {name: comparable(each) for name, each in value.items() if name not in varying}
    if isinstance(value, list):
        return list(map(comparable, value))
    return value


def leaves(value, path=""):
    if not value or not isinstance(value, dict | list):
        return {path: repr(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, each in items for name, leaf in leaves(each, f"{path}/{key}").items()}


def ask(url, path, body):
    if not body["stream"]:
        status, answer = post_json(url + path, body)
        assert status == 200, answer
        return comparable(answer)
    with open_request(url + path, body) as response:
        lines = response.readlines()
    assert (response.status, lines[-2]) == (200, b"data: [DONE]\n"), lines
    # Each prompt's or sample's events keep their order, but those of several interleave by chance.
    return sorted(
        map(comparable, stream_events(lines)),
        key=lambda event: event.get("choices", [event])[0].get("index", 0),
    )


def flush(router):
    with open_request(f"{router}/flush_cache", {}) as response:
        assert response.status == 200, response.read()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES)
def test_the_output_equals_that_of_one_worker_and_comes_from_transferred_kv(pair, router, case, stream):
    path, body = CASES[case][0], CASES[case][1] | {"stream": stream}
    flush(router)
    alone = ask(DECODE, path, body)
    flush(router)
    names = "twostroke_kv_transfer_bytes_total", "twostroke_prompt_tokens_computed_total"
    received, computed = map(pair.decode.metric, names)
    assert leaves(ask(router, path, body)) == pytest.approx(leaves(alone), abs=1e-4)
    assert pair.decode.metric(names[0]) > received
    assert pair.decode.metric(names[1]) == computed
    wait_until_empty(pair.prefill, pair.decode)


def test_the_routers_read_our_workers_and_pass_a_refusal_on(pair, router):
    assert get_json(f"{router}/get_model_info")["is_generation"] is True
    names = [each["id"] for each in get_json(f"{router}/v1/models")["data"]]
    assert names == (["m"] if router.endswith(str(PORTS["rust"])) else ["m", "tuned"])
    assert status_of(f"{router}/health_generate") == 200
    status, answer = post_json(f"{router}/generate", {"input_ids": [5] * 5000, "sampling_params": GREEDY})
    assert status == 400 and "5000" in str(answer)
    if router.endswith(str(PORTS["rust"])):
        assert [each["load"] for each in get_json(f"{router}/get_loads")["workers"]] == [0, 0]  # unread is -1


def test_an_adapter_is_passed_on_however_it_is_named(pair, router):
    def answer(url, path, body):
        reply = ask(url, path, body | {"stream": False})
        return reply.get("output_ids") or reply["choices"][0].get("text") or reply["choices"][0]["message"]

    short = {"temperature": 0, "max_tokens": 6}
    for path, body in {
        "/generate": {"input_ids": LONG, "sampling_params": GREEDY},
        "/v1/completions": {"model": "m", "prompt": "One stroke up."} | short,
        "/v1/chat/completions": {"messages": CHAT["messages"]} | short,
    }.items():
        tuned = answer(DECODE, path, body | {"lora_path": "tuned"})
        assert answer(router, path, body) == answer(DECODE, path, body) != tuned
        for naming in {"lora_path": "tuned"}, {"model": "tuned"}, {"model": "m:tuned"}:
            assert answer(router, path, body | naming) == tuned, (path, naming)
    wait_until_empty(pair.prefill, pair.decode)


def test_a_cache_salt_is_passed_on_where_the_manual_says(pair, router):
    def computed(path, body, salt):
        before = pair.prefill.metric("twostroke_prompt_tokens_computed_total")
        ask(router, path, body | {"stream": False, "cache_salt": f"{salt} at {router}"})
        return pair.prefill.metric("twostroke_prompt_tokens_computed_total") - before

    text = "Tell me about two-stroke engines. " * 4
    bodies = {
        "/generate": {"input_ids": LONG[::-1], "sampling_params": GREEDY},
        "/v1/completions": {"model": "m", "prompt": text, "max_tokens": 1},
        "/v1/chat/completions": CHAT | {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    }
    kept = [path for path, body in bodies.items() if computed(path, body, "a") == computed(path, body, "b")]
    assert kept == (["/v1/completions"] if router.endswith(str(PORTS["rust"])) else list(bodies))
    wait_until_empty(pair.prefill, pair.decode)
