"""Cache-aware routing with real workers, which report their cached pages to a real router."""

import contextlib

import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.clusters import (
    CPU,
    STRICT,
    generate,
    greedy,
    info_of,
    stream,
    wait_until_empty,
    wait_until_healthy,
)
from support.servers.processes import start, wait_until

pytestmark = pytest.mark.slow

COMPUTED, TRANSFERRED = "twostroke_prompt_tokens_computed_total", "twostroke_kv_transfer_bytes_total"
PAGE = 16


@pytest.fixture(scope="module")
def workers(tiny_model):
    """Starts two prefill workers and one decode worker."""
    flags = ("--model", tiny_model("llama"), *CPU, "--max-total-tokens", 2048, "--gap-target-ms", 1000)
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(start(role, *flags)) for role in ("prefill", "prefill", "decode")]
        yield [worker.wait_ready() for worker in started]


@contextlib.contextmanager
def router_for(workers, *flags):
    first, second, decode = (worker.url for worker in workers)
    with start(
        "router", "--prefill", first, "--prefill", second, "--decode", decode, *STRICT, *flags
    ) as router:
        wait_until_healthy(router)
        yield router


def wait_for_index(router, pages):
    wait_until(
        lambda: router.metric("twostroke_cache_index_pages") == pages, 30, f"{pages} pages in the index"
    )


def flush(router, workers):
    wait_until_empty(*workers)
    assert router.post("/flush_cache", {})[0] == 200
    wait_for_index(router, 0)


def test_a_new_router_learns_the_workers_caches_and_routes_by_them(workers):
    prompts = random_prompts(4 * PAGE + 1, 6 * PAGE + 1)
    with router_for(workers) as router:
        flush(router, workers)
        before = [worker.metric(COMPUTED) for worker in workers]
        for prompt in prompts:
            generate(router, prompt, 2)
        wait_for_index(router, 2 * (4 + 6))
    with router_for(workers) as router:
        wait_for_index(router, 2 * (4 + 6))
        for index in (1, 1, 0, 0):
            generate(router, prompts[index], 2)
        computed = [
            worker.metric(COMPUTED) - earlier for worker, earlier in zip(workers, before, strict=True)
        ]
        assert computed == [4 * PAGE + 3, 6 * PAGE + 3, 0]
        flush(router, workers)


def test_decode_prefills_short_and_mostly_cached_prompts_locally_while_it_decodes(workers, tiny_model):
    decode = workers[-1]
    short, long, more = random_prompts(9, 8 * PAGE, 40, seed=1)
    with router_for(workers, "--local-prefill-tokens", 48) as router:
        flush(router, workers)
        generate(router, long, 1)
        wait_for_index(router, 2 * 8)
        computed, transferred = decode.metric(COMPUTED), decode.metric(TRANSFERRED)
        with stream(router, short, 1000) as events:
            next(events)
            assert is_greedy_answer(tiny_model("llama"), long + more, generate(router, long + more, 8))
        assert (decode.metric(COMPUTED) - computed, decode.metric(TRANSFERRED)) == (
            9 + 40,
            transferred,
        ) and transferred
        assert router.metric("twostroke_local_prefills_total") == 2
        assert router.metric("twostroke_unsplit_requests_total") == 0


def test_a_salt_keeps_tenants_apart_on_every_route(workers):
    (prompt,) = random_prompts(2 * PAGE + 1, seed=2)
    one_token = {"max_tokens": 1, "temperature": 0}
    bodies = {
        "/generate": greedy(prompt, 1),
        "/v1/completions": {"prompt": prompt[::-1], **one_token},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a" * 2 * PAGE}], **one_token},
        "/v1/embeddings": {"input": sorted(prompt)},
    }
    first, _, decode = workers

    def is_cached(route, salt):
        before = [first.metric(COMPUTED) + decode.metric(COMPUTED), decode.metric(TRANSFERRED)]
        status, answer = router.post(route, bodies[route] | {"cache_salt": salt})
        assert status == 200, answer
        is_hit = first.metric(COMPUTED) + decode.metric(COMPUTED) - before[0] <= PAGE
        pages = (decode.metric(TRANSFERRED) - before[1]) / info_of(decode)["kv_page_bytes"]
        assert route == "/v1/embeddings" or is_hit == (pages == 1)
        return is_hit

    with start("router", "--prefill", first.url, "--decode", decode.url, *STRICT) as router:
        flush(router.wait_ready(), workers)
        for route in bodies:
            hits = [is_cached(route, salt) for salt in (None, "a", "b", "a", None)]
            assert hits == [False, False, False, True, True], route
        status, answer = router.post("/generate", bodies["/generate"] | {"cache_salt": ""})
        assert status == 400 and "cache_salt" in answer["error"]["message"]
