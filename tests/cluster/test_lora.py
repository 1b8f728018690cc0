"""LoRA adapters give PEFT's tokens through a real cluster, with TP 2 on prefill and TP 1 on decode."""

import contextlib
from types import SimpleNamespace

import openai
import pytest
from transformers import AutoTokenizer

from support.models.tiny_adapters import is_pefts_answer, lora_paths
from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, greedy, wait_until_empty, wait_until_healthy, workers_of
from support.servers.fake_servers import FakeServers
from support.servers.processes import open_request, start, stream_events, wait_until
from support.servers.replies import assert_error

pytestmark = pytest.mark.slow

PAGE = 16
NAMES = [None, "plain", "uneven", "late"]
COMPUTED, CACHED = (f"twostroke_prompt_tokens_{kind}_total" for kind in ("computed", "cached"))
GENERATED = "twostroke_generation_tokens_total"


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_adapters, tmp_path_factory):
    """Starts one prefill worker and two decode workers, of which `mismatched` has other adapters.

    It has the same `plain`, lacks `late`, and has different weights under the name `uneven`.
    """
    model, paths = tiny_model("llama"), lora_paths(tiny_adapters)
    flags = ("--model", model, "--served-model-name", "base", *CPU, "--max-total-tokens", 2048)
    tiers = ("--enable-hierarchical-cache", "--hicache-storage-prefetch-policy", "wait_complete")
    tiers += ("--hicache-storage-backend", "file", "--hicache-storage-path", tmp_path_factory.mktemp("pages"))
    other_adapters = lora_paths(dict.fromkeys(("plain", "uneven"), tiny_adapters["plain"]))
    commands = (
        ("prefill", "--tp-size", 2, "--chunked-prefill-size", 40, *tiers, "--lora-paths", *paths),
        ("decode", "--enable-lora", "--lora-modules", *paths),
        ("decode", "--lora-paths", *other_adapters),
    )
    with contextlib.ExitStack() as stack:
        prefill, decode, mismatched = [stack.enter_context(start(*each, *flags)) for each in commands]
        workers = ("--prefill", prefill.url, "--decode", decode.url, "--decode", mismatched.url)
        router = stack.enter_context(start("router", *workers, "--local-prefill-tokens", 0))
        wait_until_healthy(router)

        def is_right(name, prompt, answer):
            return answer and is_pefts_answer(model, tiny_adapters.get(name), prompt, answer)

        yield SimpleNamespace(
            model=model,
            router=router,
            prefill=prefill,
            decode=decode,
            mismatched=mismatched,
            is_right=is_right,
        )


def ask(cluster, names, prompt):
    """Sends the prompt once for each adapter, in one batch.

    Checks the answers, and returns each one's cached tokens.
    """
    body = greedy([prompt] * len(names), 12) | {"lora_path": names}
    status, answers = cluster.router.post("/generate", body)
    assert status == 200, answers
    assert len({tuple(answer["output_ids"]) for answer in answers}) == len(set(names))
    for name, answer in zip(names, answers, strict=True):
        assert cluster.is_right(name, prompt, answer["output_ids"])
    return [answer["meta_info"]["cached_tokens"] for answer in answers]


def test_a_mixed_batch_gives_pefts_tokens_cold_and_cached(cluster):
    for prompt in random_prompts(1, 2 * PAGE, 100):
        assert ask(cluster, NAMES, prompt) == [0] * 4
        assert ask(cluster, NAMES, prompt) == [(len(prompt) - 1) // PAGE * PAGE] * 4
    assert cluster.decode.metric(COMPUTED) == cluster.mismatched.metric(COMPUTED) == 0
    wait_until_empty(cluster.prefill, cluster.decode, cluster.mismatched)


def test_no_cache_gives_one_adapter_the_pages_of_another(cluster):
    (prompt,) = random_prompts(3 * PAGE + 1, seed=1)
    assert [ask(cluster, [name], prompt) for name in (None, "plain")] == [[0], [0]]
    wait_until(lambda: not cluster.prefill.metric("twostroke_hicache_pending_pages"))
    with open_request(f"{cluster.router.url}/flush_cache?timeout=60", {}) as response:
        assert response.status == 200
    assert ask(cluster, NAMES, prompt) == [3 * PAGE, 3 * PAGE, 0, 0]
    assert cluster.prefill.metric("twostroke_hicache_storage_read_pages_total") == 6


def test_the_openai_client_lists_and_selects_adapters_as_models(cluster):
    client = openai.OpenAI(base_url=f"{cluster.router.url}/v1", api_key="none")
    parents = {each.id: each.parent for each in client.models.list()}
    assert parents == {"base": None} | dict.fromkeys(NAMES[1:], "base")
    tokenizer, chat = AutoTokenizer.from_pretrained(cluster.model), [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    options = {"temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
    for asked, name in {"base": None, "plain": "plain", "base:late": "late"}.items():
        _, expected = cluster.router.post("/generate", greedy(prompt, 12) | {"lora_path": name})
        assert cluster.is_right(name, prompt, expected["output_ids"])
        completion = client.completions.create(model=asked, prompt=prompt, **options)
        assert (completion.choices[0].text, completion.model) == (expected["text"], name or "base")
        chunks = client.chat.completions.create(model=asked, messages=chat, stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["text"]
    with pytest.raises(openai.NotFoundError, match="'plane'"):
        client.completions.create(model="plane", prompt=prompt)


def test_a_worker_with_a_missing_or_different_adapter_gets_no_request_for_it(cluster):
    assert "has other adapters" in cluster.router.log
    complete, _, mismatched = (each["adapters"] for each in workers_of(cluster.router))
    assert mismatched == {"plain": complete["plain"], "uneven": complete["plain"]}
    before = cluster.mismatched.metric(GENERATED)
    ask(cluster, ["late", "uneven"] * 4, random_prompts(20, seed=2)[0])
    assert cluster.mismatched.metric(GENERATED) == before


def test_behind_mini_lb_a_pair_with_different_adapters_returns_an_error(cluster):
    body = greedy(random_prompts(20, seed=3)[0], 4)
    with FakeServers(cluster.model) as servers:
        proxy = servers.router([cluster.prefill], [cluster.mismatched], mini_lb=True).wait_ready()
        status, answer = proxy.post("/generate", body | {"lora_path": "plain"})
        assert status == 200 and cluster.is_right("plain", body["input_ids"], answer["output_ids"])
        assert_error(proxy.post("/generate", body | {"lora_path": "uneven"}), 503, "the adapters differ")
        status, answer = proxy.post("/generate", body | {"lora_path": "late"})
        assert status == 400 and "there is no adapter 'late'" in answer["message"]
    wait_until_empty(cluster.prefill, cluster.mismatched)


def test_a_request_keeps_its_adapter_when_it_fails_over(cluster):
    """This test must come last, because the worker stays dead."""
    (prompt,), prefill = random_prompts(20, seed=4), cluster.prefill

    def prefilled_tokens():
        return prefill.metric(COMPUTED) + prefill.metric(CACHED)

    before, body = prefilled_tokens(), greedy(prompt, 1000) | {"lora_path": "plain", "stream": True}
    with open_request(f"{cluster.router.url}/generate", body) as response:
        next(events := stream_events(response))
        (cluster.decode if workers_of(cluster.router)[1]["load"] else cluster.mismatched).kill()
        wait_until(lambda: prefilled_tokens() > before + 2 * len(prompt), what="the resumed prefill")
        wait_until_empty(prefill)
        resumed_at = prefilled_tokens() - before - 2 * len(prompt)
        answer = next(each["output_ids"] for each in events if len(each["output_ids"]) > resumed_at + 20)
    assert cluster.is_right("plain", prompt, answer)
    assert cluster.router.metric("twostroke_retries_total") == 1
