"""Images through a real cluster: each API's own client, the prefix cache, a proxy, and hostile input."""

import contextlib
import resource
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from support.models.image_inputs import (
    chat_parts,
    chat_with,
    data_url,
    messages_parts,
    png_claiming,
    responses_parts,
)
from support.models.vision_models import is_greedy_answer, picture, prompt_of
from support.servers.clusters import CPU, STRICT, Cluster, greedy, info_of, wait_until_empty
from support.servers.fake_servers import cached_tokenizer
from support.servers.image_server import ImageServer
from support.servers.processes import start, status_of, wait_until

CHAT, PAGE_SIZE, SPARE_BYTES = "/v1/chat/completions", 16, 2**30
FETCHING = ("--allowed-media-networks", "127.0.0.1", "--media-url-timeout", 1)
CLIENT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("qwen3_vl")


@pytest.fixture(scope="module")
def cluster(model):
    flags = (*CPU, *FETCHING, "--max-total-tokens", 2048)
    with Cluster(model, *flags, router=(*STRICT, *FETCHING)) as cluster:
        workers = ("--prefill", cluster.prefill.url, "--decode", cluster.decode.url)
        cluster.mini_lb = cluster.enter_context(start("router", "--mini-lb", *workers))
        cluster.images = cluster.enter_context(contextlib.closing(ImageServer(cat=picture(70, 50, seed=9))))
        wait_until(lambda: status_of(f"{cluster.mini_lb.url}/readiness") == 200)
        yield cluster


def num_encoded(worker):
    return worker.metric("twostroke_images_encoded_total")


@pytest.mark.parametrize("server", ["router", "mini_lb"])
def test_each_apis_client_gets_transformers_answer(cluster, model, server):
    url, tokenizer = getattr(cluster, server).url, cached_tokenizer(model)
    parts = ("Is", picture(40, 64, len(server)), "like", cluster.images.files["cat"], "?")
    by_url = chat_parts(*parts[:3], [f"{cluster.images.url}/cat"], "?")
    with openai.OpenAI(base_url=f"{url}/v1", **CLIENT) as client:
        chat = client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": by_url}],
            max_tokens=6,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        response = client.responses.create(
            model="m",
            input=[{"role": "user", "content": responses_parts(*parts)}],
            max_output_tokens=6,
            temperature=0,
        )
        (item,) = client.responses.input_items.list(response.id).data
    with anthropic.Anthropic(base_url=url, **CLIENT) as client:
        fields = {"model": "m", "messages": [{"role": "user", "content": messages_parts(*parts)}]}
        with client.messages.stream(**fields, max_tokens=6, extra_body={"temperature": 0}) as stream:
            message = stream.get_final_message()
        count = client.messages.count_tokens(**fields)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    opening, closing = "<|vision_start|>", "<|vision_end|>"
    expected = prompt_of(
        model,
        encode(f"<|start|>user\nIs{opening}"),
        parts[1],
        encode(f"{closing}like{opening}"),
        parts[3],
        encode(f"{closing}?<|end|>\n<|start|>assistant\n"),
    )
    assert chat.prompt_token_ids == expected.tokens
    assert is_greedy_answer(model, expected, chat.choices[0].token_ids)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert count.input_tokens == response.usage.input_tokens == len(expected.tokens)
    assert [part.type for part in item.content].count("input_image") == 2
    assert num_encoded(cluster.decode) == 0


def test_requests_share_the_text_before_a_different_image_and_a_second_turn_encodes_nothing(cluster):
    def ask(body):
        before = num_encoded(cluster.prefill)
        status, reply = cluster.router.post(CHAT, body | {"return_token_ids": True})
        assert status == 200, reply
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["prompt_token_ids"], cached, num_encoded(cluster.prefill) - before

    text = "A long introduction, which both requests share. " * 3
    first, second = (chat_with(text, picture(64, 64, seed), text) for seed in (21, 22))
    tokens, cached, encoded = ask(first)
    assert (cached, encoded) == (0, 1)
    image_start = tokens.index(max(tokens))
    assert ask(second) == (tokens, image_start // PAGE_SIZE * PAGE_SIZE, 1)
    first["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    assert ask(first)[1:] == (len(tokens) // PAGE_SIZE * PAGE_SIZE, 0)


def test_workers_behind_a_proxy_refuse_a_hand_off_between_different_images(cluster, model):
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 7}
    room["bootstrap_port"] = info_of(cluster.prefill)["disaggregation_bootstrap_port"]
    body = greedy(prompt_of(model, [1], picture(32, 32)).tokens, 2) | room

    def post(worker, seed):
        return worker.post("/generate", body | {"image_data": data_url(picture(32, 32, seed))})

    with ThreadPoolExecutor() as threads:
        for status, reply in threads.map(post, (cluster.prefill, cluster.decode), (1, 2)):
            assert status == 503 and "differ" in reply["message"]


@contextlib.contextmanager
def memory_cap(*servers):
    """Leaves each process of the servers less spare memory than a billion pixels take."""
    processes = [psutil.Process(server.process.pid) for server in servers]
    processes += [child for process in processes for child in process.children(recursive=True)]
    for process in processes:
        process.rlimit(
            resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES, resource.RLIM_INFINITY)
        )
    yield
    for process in processes:
        process.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize("server", ["router", "mini_lb"])
def test_hostile_images_get_a_400_under_a_memory_cap(cluster, server):
    front, whole = getattr(cluster, server), picture(64, 64, seed=31)
    with contextlib.closing(ImageServer("127.0.0.2", cat=whole)) as refused:
        causes = {
            data_url(png_claiming(32_000, 32_000)): "limit of 67108864 pixels",
            data_url(whole[: len(whole) // 2]): "damaged or incomplete",
            f"{cluster.images.url}/stall": "did not arrive within 1 s",
            cluster.images.redirect_to(f"{refused.url}/cat"): "is not allowed",
        }
        with memory_cap(front, cluster.prefill, cluster.decode):
            for url, cause in causes.items():
                status, reply = front.post(CHAT, chat_with(whole, [url]) | {"stream": True})
                assert status == 400 and cause in reply["message"], reply
                assert "`messages[0].content[1]`: " in reply["message"]
            assert front.post(CHAT, chat_with(whole))[0] == 200
    assert not refused.paths
    wait_until_empty(cluster.prefill, cluster.decode)
