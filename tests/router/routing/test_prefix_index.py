"""Tests cache-aware routing, from an engine's cache events through the prefix index to the chosen worker."""

import tracemalloc
from array import array
from random import Random

import msgspec
import pytest

from support.harness.dispatcher import DispatchHarness, pools, worker
from support.servers.processes import wait_until
from twostroke.common.page_hashes import (
    checkpoint_suffixes,
    extend_page_hashes,
    indexed_hashes,
    page_keys,
    with_next_token,
)
from twostroke.common.protocol.engine import (
    CacheNews,
    EngineStats,
    Sampling,
    Scoring,
    Status,
    Submit,
    decode_from_engine,
    encode,
)
from twostroke.engine.kv_cache import events
from twostroke.engine.kv_cache.page_pool import PagePool
from twostroke.router.routing import placement, prefix_match
from twostroke.router.routing.prefix_index import PrefixIndex

PAGE = 16
PROMPT = list(range(10 * PAGE + 3))


def cache(harness, holder, prompt):
    hashes = []
    extend_page_hashes(hashes, prompt, PAGE, len(prompt) // PAGE)
    harness.dispatcher.placer.index.watch(holder).on_cache_news(CacheNews(1, 0, page_keys(hashes), b""))


class Link:
    """An engine's page pool with its cache events, and a router's `WorkerCache` that follows them."""

    def __init__(self, has_draft_head=False):
        self.now, self.is_enabled, self.is_cut, self.sent = 0.0, True, False, []
        self.pool, self.random = PagePool(20), Random(0)
        self.feed = events.KvEventPublisher(self.pool, self.carry, lambda: self.now, has_draft_head)
        self.cache = PrefixIndex(lambda: self.is_enabled).watch(worker("decode"))

    def carry(self, client, news):
        self.sent.append(news)
        if not self.is_cut:
            self.cache.on_cache_news(decode_from_engine(encode(news)))

    def ping(self):
        self.feed.on_ping(b"router", self.cache.watch())

    def compute(self):
        """Caches and evicts pages at random, from a small set of hashes so that pages recur."""
        for page in (pages := self.pool.allocate(self.random.randint(1, 8))):
            name = bytes([self.random.randrange(40)]) * 32
            if self.feed.shares_keys:
                name = with_next_token(name, self.random.randrange(3))
            self.pool.add_to_cache([page], [name])
        self.pool.release(pages)

    @property
    def agrees(self):
        return set(self.cache.keys) == set(array("Q", page_keys(self.pool.cached_hashes())))


@pytest.mark.parametrize("has_draft_head", [False, True])
def test_two_pings_repair_the_index_after_any_missed_message(monkeypatch, has_draft_head):
    monkeypatch.setattr(events, "PAGES_PER_MESSAGE", 3)
    link, healed = Link(has_draft_head), 0
    for _ in range(300):
        for _ in range(4):
            link.is_cut = link.random.random() < 0.2
            actions = [link.compute] * 4 + [
                link.pool.flush,
                link.ping,
                lambda: link.feed.unsubscribe(b"router"),
            ]
            link.random.choice(actions)()
            link.feed.publish(is_busy=link.random.random() < 0.5)
        link.is_cut = False
        link.feed.publish(is_busy=False)
        healed += not link.agrees
        link.ping(), link.ping()
        assert link.agrees
    assert healed > 50


def test_an_engine_tracks_cache_events_only_while_a_client_watches():
    link = Link()
    for link.is_enabled in (False, True, False):
        link.sent.clear()
        link.ping(), link.compute(), link.feed.publish(is_busy=False)
        assert bool(link.sent) == bool(link.cache.keys) == (link.pool.changes is not None) == link.is_enabled


def test_a_busy_engine_batches_its_cache_events():
    link = Link()
    link.ping()
    for _ in range(100):
        link.now += events.INTERVAL_S / 10
        link.compute(), link.feed.publish(is_busy=True)
    assert 9 <= len(link.sent) <= 12


def test_cache_events_with_half_a_key_are_refused():
    data = msgspec.msgpack.encode(
        {"type": "CacheNews", "watch": 1, "serial": 0, "gained": b"1234", "lost": b""}
    )
    with pytest.raises(msgspec.DecodeError, match="8 bytes"):
        decode_from_engine(data)


def test_the_index_keeps_within_its_limit_and_still_finds_a_prefix():
    limit, random = 4096, Random(0)
    harness = DispatchHarness(workers := pools(500, 500), "cache_aware")
    index = harness.dispatcher.placer.index = PrefixIndex(lambda: True, limit)
    worker_caches = list(map(index.watch, workers))
    tracemalloc.start()
    for serial in range(2):
        for worker_cache in worker_caches:
            worker_cache.on_cache_news(CacheNews(1, serial, random.randbytes(8 * 30), b""))
            assert index.pages <= limit
    size_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size_bytes < 300 * limit and index.spacing == 16
    assert index.pages == sum(len(worker_cache.keys) for worker_cache in worker_caches)
    prompt = list(range(200 * PAGE))
    cache(harness, workers[123], prompt), cache(harness, workers[789], prompt)
    assert harness.submit(prompt=prompt) == (workers[123], workers[789])
    for each in workers:
        index.forget(each)
    assert not (index.pages or index.worker_caches or any(index._holders))


@pytest.mark.parametrize("size", [3, 50])
def test_the_longest_prefix_wins_until_its_queue_outweighs_it(size):
    harness = DispatchHarness(workers := pools(size, 1), "cache_aware")
    cache(harness, workers[1], PROMPT[: 5 * PAGE]), cache(harness, workers[2], PROMPT)
    assert harness.submit(prompt=PROMPT)[0] is workers[2] and workers[2].pending_prompt_tokens == 3
    workers[2].pending_prompt_tokens += 100 * len(PROMPT)
    assert harness.submit(prompt=PROMPT)[0] is workers[1] and workers[1].pending_prompt_tokens == 5 * PAGE + 3
    harness.emit(workers[1], request_id="1", finish="length")
    assert workers[1].pending_prompt_tokens == 0


@pytest.mark.parametrize(
    ("pages", "checkpoints", "resumed"),
    [(10, [], 0), (10, [2], 2), (10, [2, 8], 8), (7, [4, 8], 4), (10, [10], 10), (0, [2], 0)],
)
def test_a_recurrent_model_is_credited_only_with_a_prefix_that_can_resume(pages, checkpoints, resumed):
    workers = [worker(role, checkpoint_interval=2) for role in ("prefill", "prefill", "prefill", "decode")]
    harness, hashes = DispatchHarness(workers, "cache_aware"), []
    extend_page_hashes(hashes, PROMPT, PAGE, 10)
    names = [hashes[end - 1] + suffix for end in checkpoints for suffix in checkpoint_suffixes([1, 2], 3)]
    news = CacheNews(1, 0, page_keys(indexed_hashes(hashes[:pages] + names)), b"")
    harness.dispatcher.placer.index.watch(workers[1]).on_cache_news(news)
    cache(harness, workers[2], PROMPT)  # This worker has all the KV, and no checkpoint.
    chosen, _ = harness.submit(prompt=PROMPT)
    assert chosen is workers[1] or not resumed
    assert chosen.pending_prompt_tokens == len(PROMPT) - resumed * PAGE


def test_in_a_large_cluster_every_worker_with_the_prefix_gets_its_share():
    harness = DispatchHarness(workers := pools(100, 1), "cache_aware")
    for holder in (holders := [*workers[:4], workers[99]]):
        cache(harness, holder, PROMPT)
    assert {harness.submit(prompt=PROMPT)[0] for _ in range(20)} == set(holders)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_that_fails_at_once_does_not_draw_every_request(role):
    harness = DispatchHarness(workers := pools(4, 4), "cache_aware", disable_retries=True)
    broken = next(each for each in workers if each.role == role)
    for request_id in map(str, range(40)):
        if broken in harness.submit():
            harness.fail(broken, 503, request_id, source=broken)
    assert 5 <= len(harness.failures) <= 10
    for request_id in map(str, range(40, 50)):
        if broken in (chosen := harness.submit()):
            harness.emit(chosen[1], request_id=request_id, finish="stop")
            break
    assert broken in harness.submit() and broken in harness.submit()  # it has the shortest queue by far


def test_requests_do_not_rebuild_the_serving_set(monkeypatch):
    harness = DispatchHarness(workers := pools(20, 20), "cache_aware")
    harness.submit()
    monkeypatch.setattr(placement, "build_serving_set", None)
    for request_id in map(str, range(1, 20)):
        harness.emit(harness.submit()[1], request_id=request_id, finish="stop")
        harness.report(workers[0])
    monkeypatch.undo()
    for each in workers[1:20]:
        each.is_leaving = True
    assert harness.submit()[0] is workers[0]


@pytest.fixture
def hashed(monkeypatch):
    """Records how many pages each call hashes."""
    counts = []

    def extend(hashes, tokens, page_size, pages, seed, images):
        counts.append(pages - len(hashes))
        extend_page_hashes(hashes, tokens, page_size, pages, seed, images)

    monkeypatch.setattr(prefix_match, "extend_page_hashes", extend)
    return counts


@pytest.mark.parametrize(("size", "is_cached", "pages"), [(1, True, 0), (2, False, 4), (2, True, 10)])
def test_a_prompt_is_hashed_only_as_far_as_it_can_affect_the_choice(hashed, size, is_cached, pages):
    harness = DispatchHarness(workers := pools(size, 1), "cache_aware")
    cache(harness, workers[0], PROMPT if is_cached else [])
    harness.submit(prompt=PROMPT)
    assert sum(hashed) == pages


@pytest.mark.parametrize("meanwhile", ["nothing", "the client leaves", "the workers go"])
def test_a_long_prompt_is_hashed_over_several_loop_iterations(hashed, meanwhile):
    harness, prompt = (
        DispatchHarness(workers := pools(2, 1), "cache_aware"),
        [5] * (3 * prefix_match.PAGES_PER_ITERATION * PAGE),
    )
    cache(harness, workers[1], prompt)
    harness.dispatcher.submit(Submit("0", prompt, Sampling(1)), harness.events.append)
    assert sum(hashed) == prefix_match.PAGES_PER_ITERATION and not harness.sent
    if meanwhile == "the client leaves":
        harness.dispatcher.cancel("0")
    for each in workers if meanwhile == "the workers go" else ():
        harness.dispatcher.on_health(each, "gone")
    harness.wait(0)
    assert max(hashed) <= prefix_match.PAGES_PER_ITERATION
    assert harness.receivers(Submit) == ([workers[2], workers[1]] if meanwhile == "nothing" else [])
    assert [failure.status for failure in harness.failures] == [503] * (meanwhile == "the workers go")


def test_a_worker_that_begins_to_drain_while_a_prompt_is_hashed_is_not_chosen():
    harness, prompt = (
        DispatchHarness(workers := pools(20, 1), "cache_aware"),
        [5] * (2 * prefix_match.PAGES_PER_ITERATION * PAGE),
    )
    cache(harness, workers[1], prompt)
    harness.dispatcher.submit(Submit("0", prompt, Sampling(1)), harness.events.append)
    harness.report(workers[1], draining=True)
    harness.wait(0)
    assert harness.latest()[0] not in (None, workers[1])


@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
@pytest.mark.parametrize(
    ("limit", "prompt", "scoring", "is_local"),
    [
        (0, [1], None, False),
        (20, [9] * 20, None, True),
        (20, [9] * 21, None, False),
        (20, PROMPT + [9] * 17, None, True),
        (20, PROMPT + [9] * 18, None, False),
        (20, PROMPT, Scoring(prompt_from=1), False),
    ],
)
def test_a_decode_worker_prefills_a_prompt_that_it_has_almost_fully_cached(
    policy, limit, prompt, scoring, is_local
):
    harness = DispatchHarness(workers := pools(1, 1), policy, local_prefill_tokens=limit)
    cache(harness, workers[1], PROMPT)
    assert harness.submit(prompt=prompt, scoring=scoring) == (None if is_local else workers[0], workers[1])
    assert harness.sent[0][1].paced == harness.dispatcher.attempts.num_local_prefills == is_local
    assert harness.dispatcher.attempts.num_unsplit == 0


def test_prompts_are_handed_off_again_while_decode_has_too_many_local_prefills():
    harness = DispatchHarness(workers := pools(1, 1), local_prefill_tokens=20)
    chosen = [harness.submit(prompt=[9] * 20)[0] for _ in range(placement.LOCAL_PREFILL_QUEUE_FACTOR + 1)]
    assert chosen == [None] * placement.LOCAL_PREFILL_QUEUE_FACTOR + [workers[0]]
    harness.emit(workers[1])
    assert harness.submit(prompt=[9] * 20)[0] is None


@pytest.mark.parametrize(("ours", "running", "is_local"), [(0, 0, True), (1, 0, False), (0, 1, False)])
def test_a_worker_at_its_itl_limit_prefills_locally_only_while_it_is_idle(ours, running, is_local):
    prefill, decode = pools(1, 1)
    decode.load, decode.status = (
        ours,
        Status(1, "", True, EngineStats(num_running_reqs=running), pressed=True),
    )
    assert DispatchHarness([prefill, decode], local_prefill_tokens=None).submit()[0] is (
        None if is_local else prefill
    )


def test_the_index_drops_a_restarted_workers_pages_and_follows_its_new_cache(servers):
    first, second, decode = map(servers.worker, ("prefill", "prefill", "decode"))
    router, prompt = servers.router([first, second], [decode]), PROMPT[: 4 * PAGE + 1]

    def served_by(holder, pages):
        wait_until(lambda: f"twostroke_cache_index_pages {pages}.0" in router.call("GET", "/metrics")[1])
        wait_until(lambda: all(each["is_healthy"] for each in router.call("GET", "/workers")[1]["workers"]))
        seen = len(holder.engine.submits)
        for _ in range(3):
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
            assert router.post("/generate", body)[0] == 200
        wait_until(lambda: len(holder.engine.submits) == seen + 3)

    first.engine.cache(prompt), second.engine.cache(prompt[:PAGE])
    served_by(first, 4 + 1)
    first.close()
    reborn = servers.worker("prefill", port=first.address.port)
    served_by(second, 1)
    reborn.engine.cache(prompt[: 3 * PAGE])
    served_by(reborn, 3 + 1)
