"""A cluster gives transformers' tokens in float32, and its counters show where the work was done."""

import openai
import pytest
from transformers import AutoTokenizer

from support.clusters import CPU, Cluster, generate, generate_together, info_of, wait_until_empty
from support.processes import start
from support.tiny_models import random_prompts, reference_tokens

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about the sea, the wind and a small boat that is far from home.",
    "Explain in a few sentences why the sky is blue.",
    "List three prime numbers.",
    "How does a two-stroke engine differ from a four-stroke engine?",
    "Translate 'good morning' into French, German and Spanish.",
]
# Chunks that end inside pages, and a decode pool that admits more requests than can finish in it.
PREFILL = ("--chunked-prefill-size", 24, "--max-total-tokens", 2048)
DECODE = ("--chunked-prefill-size", 24, "--max-total-tokens", 256, "--num-reserved-decode-tokens", 0)


def check_against_transformers(cluster, model, prompts, count):
    prefill, decode = cluster.prefill, cluster.decode
    expected = [reference_tokens(model, prompt, count) for prompt in prompts]
    half = len(prompts) // 2

    assert [generate(cluster.router, prompt, count) for prompt in prompts[:half]] == expected[:half]
    assert decode.metric("twostroke_prompt_tokens_computed_total") == 0
    assert generate(cluster.router, prompts[half - 1], count) == expected[half - 1]
    assert prefill.metric("twostroke_prompt_tokens_cached_total") >= 16

    for _cold_then_cached in range(2):
        assert generate_together(cluster.router, prompts, count) == expected
    assert decode.metric("twostroke_num_retractions_total") > 0
    assert decode.metric("twostroke_kv_transfers_failed_total") == 0
    wait_until_empty(prefill, decode)


@pytest.mark.parametrize(
    ("family", "host"),
    [("llama", "127.0.0.1"), ("mistral", "::1"), ("qwen2", "localhost"), ("qwen3", "127.0.0.1")],
)
def test_each_family_on_each_kind_of_address(tiny_model, family, host):
    model = tiny_model(family)
    with Cluster(model, *CPU, prefill=PREFILL, decode=DECODE, host=host) as cluster:
        check_against_transformers(cluster, model, random_prompts(1, 16, 17, 100, 32, 47, 30, 31), 120)


def test_a_real_model():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    with Cluster(SMOL, *CPU, prefill=PREFILL, decode=DECODE) as cluster:
        check_against_transformers(cluster, SMOL, prompts, 56)

        client = openai.OpenAI(base_url=f"{cluster.router.url}/v1", api_key="none")
        chunks = list(
            client.chat.completions.create(model=SMOL, messages=chats[0], temperature=0, stream=True)
        )
        tokens = reference_tokens(SMOL, prompts[0], 56)
        text = tokenizer.decode(tokens[: tokens.index(tokenizer.eos_token_id)])
        assert "Paris" in text
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Cluster(
        tiny_model("llama"), *CPU, "--max-total-tokens", 4096, prefill=("--chunked-prefill-size", 100)
    ) as up:
        yield up


@pytest.fixture(scope="module")
def single(tiny_model):
    with start("serve", "--model", tiny_model("llama"), *CPU, "--max-total-tokens", 4096) as server:
        yield server.wait_ready()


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


def test_the_first_token_ends_a_request_as_any_other_does(cluster, single):
    (prompt,) = random_prompts(40, seed=12)
    first, second = generate(single, prompt, 2)
    for sampling in ({"max_new_tokens": 1}, {"stop_token_ids": [first]}, {"stop_token_ids": [second]}):
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 9} | sampling}
        (_, split), (_, whole) = (server.post("/generate", body) for server in (cluster.router, single))
        assert split["output_ids"] == whole["output_ids"] == [first, second][: len(whole["output_ids"])]
        assert split["text"] == whole["text"]
        assert split["meta_info"]["finish_reason"] == whole["meta_info"]["finish_reason"]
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
