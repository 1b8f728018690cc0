"""Real clients run tool loops through a real cluster, on the chat, Responses and Messages APIs.

The model has Qwen3's chat template, and nothing forces its calls.
"""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import agents
import openai
import pytest
from transformers import AutoTokenizer

from support.models.agent_model import CITIES, CONTEXT_LENGTH, REASONING, WEATHER, write_agent_model
from support.models.real_templates import real_template
from support.servers.agent_clients import AGENT_CLIENTS, API_KEY, CHAT_TOOLS, MODEL
from support.servers.clusters import CPU, SPLIT, Cluster, generate, wait_until_empty
from support.servers.processes import start, status_of, wait_until

PAGE_SIZE = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("agent"), real_template("qwen3"))


@pytest.fixture(scope="module")
def cluster(model):
    """The cluster's own router hands every request off. Two more servers front the same workers."""
    flags = (*CPU, "--served-model-name", MODEL, "--max-total-tokens", 4 * CONTEXT_LENGTH)
    with Cluster(model, *flags) as cluster:
        workers = ("--prefill", cluster.prefill.url, "--decode", cluster.decode.url, "--api-key", API_KEY)
        cluster.default_router = cluster.enter_context(start("router", *workers))
        cluster.mini_lb = cluster.enter_context(start("router", "--mini-lb", *workers))
        cluster.default_router.wait_ready()
        wait_until(lambda: status_of(f"{cluster.mini_lb.url}/readiness") == 200)
        yield cluster


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("server", ["router", "mini_lb", "decode"])
@pytest.mark.parametrize("api", AGENT_CLIENTS)
def test_a_client_runs_a_tool_loop(cluster, api, server, streams):
    events = []
    client = AGENT_CLIENTS[api](getattr(cluster, server).url, "Be brief.", events.append if streams else None)
    call = client.ask("What is the weather in Oslo?")
    answer = client.give_result("rainy")
    assert call[:3] == (REASONING, "", [("get_weather", {"location": "Oslo"})])
    assert answer[:3] == (REASONING, "It is rainy there.", [])
    assert streams == any(event.type == client.ARGUMENTS_EVENT for event in events)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_the_agents_sdk_runs_a_tool_loop_with_its_defaults(cluster, streams):
    asked = []

    @agents.function_tool
    def get_weather(location: str) -> str:
        """Looks up the weather."""
        asked.append(location)
        return "sunny"

    async def run():
        url = f"{cluster.router.url}/v1"
        async with openai.AsyncOpenAI(
            base_url=url, api_key=API_KEY, _strict_response_validation=True
        ) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[get_weather])
            if not streams:
                return await agents.Runner.run(agent, "What is the weather in San Francisco?")
            result = agents.Runner.run_streamed(agent, "What is the weather in San Francisco?")
            assert "tool_output" in [getattr(event, "name", None) async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()).final_output == "It is sunny there."
    assert asked == ["San Francisco"]


def test_one_conversation_gives_transformers_prompt_and_one_answer_on_every_api(cluster, model):
    """Each API's prompt has the length of transformers' prompt, and finds all its full pages in the cache."""
    system, call = "Answer in English.", {"name": "get_weather", "arguments": {"location": "Paris"}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": "Paris?"},
        {"role": "assistant", "content": "", "reasoning_content": REASONING, "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
        {"role": "assistant", "content": "It is sunny there.", "reasoning_content": REASONING},
        {"role": "user", "content": "And Oslo?"},
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [
        tokenizer.apply_chat_template(messages[:end], CHAT_TOOLS, add_generation_prompt=True)["input_ids"]
        for end in (2, 4, 6)
    ]
    for prompt in prompts:
        generate(cluster.router, prompt, 1)
    sizes = [(len(prompt), (len(prompt) - 1) // PAGE_SIZE * PAGE_SIZE) for prompt in prompts]
    conversations = []
    for client_class in AGENT_CLIENTS.values():
        client = client_class(cluster.router.url, system)
        replies = [client.ask("Paris?"), client.give_result("sunny"), client.ask("And Oslo?")]
        assert [(reply.prompt_tokens, reply.cached_tokens) for reply in replies] == sizes
        conversations.append(replies)
    assert all(replies == conversations[0] for replies in conversations)


@pytest.mark.parametrize("api", AGENT_CLIENTS)
def test_a_long_conversation_finds_its_earlier_prompts_in_the_cache(cluster, api):
    client, replies = AGENT_CLIENTS[api](cluster.default_router.url, f"You speak through {api}."), []
    for city, weather in itertools.islice(zip(itertools.cycle(CITIES), itertools.cycle(WEATHER)), 20):
        replies += client.ask(f"And in {city}?"), client.give_result(weather)
        assert replies[-2].calls == [("get_weather", {"location": city})]
        assert replies[-1].text == f"It is {weather} there."
    repeated_tokens = sum(reply.prompt_tokens for reply in replies[:-1])
    assert sum(reply.cached_tokens for reply in replies[1:]) >= 0.9 * repeated_tokens


def test_a_decode_worker_that_is_killed_inside_a_calls_arguments_changes_no_reply(cluster):
    """This test is the last, because it leaves the cluster without its decode worker."""
    workers = ("--prefill", cluster.prefill.url, "--decode", cluster.decode.url)
    router = cluster.enter_context(start("router", *workers, *SPLIT)).wait_ready()

    def run_all(when_all_are_in_arguments):
        """Streams one long call on each API at once. Returns each reply, and the types of its events."""
        all_in_arguments = threading.Barrier(len(AGENT_CLIENTS), when_all_are_in_arguments, timeout=60)

        def run(client_class):
            types = []

            def on_event(event):
                types.append(event.type)
                if event.type == client_class.ARGUMENTS_EVENT and types.count(event.type) == 3:
                    all_in_arguments.wait()

            client = client_class(router.url, "Be brief.", on_event, temperature=0, frequency_penalty=0.03)
            with contextlib.closing(client.client):
                return client.ask("Write my diary.")[:4], types

        with ThreadPoolExecutor(len(AGENT_CLIENTS)) as threads:
            return list(threads.map(run, AGENT_CLIENTS.values()))

    expected = run_all(lambda: None)
    assert all(calls[0][1]["text"].count("la") > 500 for (_, _, calls, _), _ in expected)
    assert run_all(cluster.decode.kill) == expected
    assert router.metric("twostroke_retries_total") >= len(AGENT_CLIENTS)
    wait_until_empty(cluster.prefill)
