"""Page hashes are stable, and a cache salt separates tenants in the engine, the hand-off and the router."""

from array import array

from support.harness.dispatcher import DispatchHarness, pools
from support.harness.handoff_pair import Pair
from twostroke.common.page_hashes import chain_seed, extend_page_hashes, page_keys
from twostroke.common.protocol.engine import CacheNews, Sampling, Submit
from twostroke.engine.intake import build_request
from twostroke.router.routing.prefix_match import PrefixMatch

SEED = chain_seed(cache_salt="tenant")
PROMPT = list(range(65))


def hashes_of(tokens, seed):
    hashes = []
    extend_page_hashes(hashes, tokens, 16, len(tokens) // 16, seed)
    return hashes


def test_the_hashes_that_name_stored_pages_never_change():
    assert chain_seed(cache_salt=None) == b""
    assert [hashes_of(PROMPT, seed)[-1].hex()[:16] for seed in (b"", SEED)] == [
        "2ed4d42143a6fc75",
        "2827fc3eb40f89d8",
    ]


def test_a_salt_equal_to_the_bytes_of_a_page_does_not_continue_its_hash_chain():
    seed = chain_seed(cache_salt=array("I", PROMPT[:16]).tobytes().decode())
    assert not set(hashes_of(PROMPT[16:], seed)) & set(hashes_of(PROMPT, b""))


def test_different_seed_fields_give_different_seeds():
    seeds = [chain_seed(a="x"), chain_seed(b="x"), chain_seed(a="x", b="y"), chain_seed(a="xby")]
    assert len(set(seeds)) == 4 and chain_seed(b="y", a="x") == seeds[2]


def test_a_forked_sample_inherits_the_hash_seed():
    request = build_request(Submit("0", [1], Sampling(40, samples=2), hash_seed=SEED), b"", frozenset())
    assert request.fork(1).hash_seed == SEED


def test_a_hand_off_fails_before_prefill_if_the_two_workers_got_different_salts():
    pair = Pair()
    request = pair.submit_decode(PROMPT[:20], room=5)
    request.hash_seed = SEED
    pair.submit_prefill(PROMPT[:20], room=5)
    pair.run(1)
    assert "salts" in pair.failure_of(request).message and not pair.prefill.executor.plans


def test_the_router_finds_only_pages_of_the_same_salt_and_resumes_with_it():
    harness = DispatchHarness(workers := pools(2, 2), "cache_aware")
    index, holder = harness.dispatcher.placer.index, workers[0]
    index.watch(holder).on_cache_news(CacheNews(1, 0, page_keys(hashes_of(PROMPT, SEED)), b""))
    for seed, lacking in (b"", 65), (chain_seed(cache_salt="other"), 65), (SEED, 1):
        submit = Submit("0", PROMPT, Sampling(9), hash_seed=seed)
        lookup = PrefixMatch(index, submit, 16, {"prefill": holder.cache_bit})
        assert lookup.advance() and lookup.num_uncached_tokens(holder) == lacking
    harness.dispatcher.submit(submit, harness.events.append)
    harness.emit(decode := harness.latest()[1])
    harness.lose(decode)
    assert [(bool(sent.resume), sent.hash_seed) for _, sent in harness.submits()[2:]] == [(True, SEED)] * 2
