"""A cluster gives transformers' tokens in float32, and its metrics show which worker did the work."""

import openai
import pytest
from transformers import AutoTokenizer

from support.models.tiny_models import random_prompts, reference_logits
from support.servers.clusters import CPU, Cluster, generate, generate_together, kv_bytes, wait_until_empty

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about the sea, the wind and a small boat that is far from home.",
    "Explain in a few sentences why the sky is blue.",
    "List three prime numbers.",
    "How does a two-stroke engine differ from a four-stroke engine?",
    "Translate 'good morning' into French, German and Spanish.",
]
# Prefill chunks end inside pages. Decode admits more requests than its pool can finish, so it must retract.
PREFILL = ("--chunked-prefill-size", 24, "--max-total-tokens", 2048)
DECODE = ("--chunked-prefill-size", 24, "--max-total-tokens", 256, "--num-reserved-decode-tokens", 0)


def check_against_transformers(cluster, model, prompts, count):
    """Checks that each token is transformers' argmax: alone, batched, cached and after retraction.

    Returns the answers.
    """
    prefill, decode, half = cluster.prefill, cluster.decode, len(prompts) // 2

    alone = [generate(cluster.router, prompt, count) for prompt in prompts[:half]]
    assert decode.metric("twostroke_prompt_tokens_computed_total") == 0 < kv_bytes(decode)
    assert generate(cluster.router, prompts[half - 1], count) == alone[-1]
    assert prefill.metric("twostroke_prompt_tokens_cached_total") >= 16

    cold, cached = (generate_together(cluster.router, prompts, count) for _ in range(2))
    for prompt, answer in zip(prompts, cold, strict=True):
        assert len(answer) == count and answer == reference_logits(model, prompt, answer).argmax(-1).tolist()
    assert alone == cold[:half] and cached == cold
    assert decode.metric("twostroke_num_retractions_total") > 0
    assert decode.metric("twostroke_kv_transfers_failed_total") == 0
    wait_until_empty(prefill, decode)
    return cold


@pytest.mark.parametrize(
    ("family", "host"),
    [
        ("qwen3", "127.0.0.1"),
        pytest.param("mistral", "::1", marks=pytest.mark.slow),
        pytest.param("qwen2", "localhost", marks=pytest.mark.slow),
        pytest.param("llama", "127.0.0.1", marks=pytest.mark.slow),
    ],
)
def test_each_family_matches_transformers_on_each_kind_of_address(tiny_model, family, host):
    model = tiny_model(family)
    with Cluster(model, *CPU, prefill=PREFILL, decode=DECODE, host=host) as cluster:
        check_against_transformers(cluster, model, random_prompts(1, 16, 17, 100, 32, 47, 30, 31), 120)


@pytest.mark.slow
def test_a_real_model_matches_transformers_and_serves_the_openai_client():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    with Cluster(SMOL, *CPU, prefill=PREFILL, decode=DECODE) as cluster:
        tokens, *_ = check_against_transformers(cluster, SMOL, prompts, 56)

        client = openai.OpenAI(base_url=f"{cluster.router.url}/v1", api_key="none")
        chunks = list(
            client.chat.completions.create(model=SMOL, messages=chats[0], temperature=0, stream=True)
        )
        text = tokenizer.decode(tokens[: tokens.index(tokenizer.eos_token_id)])
        assert "Paris" in text
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert chunks[-1].choices[0].finish_reason == "stop"
