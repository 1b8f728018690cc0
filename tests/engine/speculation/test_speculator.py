"""Speculation in the scheduler, stepped by hand over a stand-in model."""

import random
from collections import defaultdict
from itertools import groupby
from types import SimpleNamespace

import pytest

from support.harness.simulated_engine import (
    check_events,
    pdmux_engine,
    random_sampling_fields,
    simulated_engine,
)
from support.simulation.executor import add_draft_model
from support.simulation.grammar import StandInGrammars
from support.simulation.model import expected_tokens, next_token
from twostroke.common.protocol.engine import Failure, Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE, VOCAB_SIZE
from twostroke.engine.request import Request
from twostroke.engine.speculation.auto_disable import MAX_PAUSE_STEPS, MIN_PAUSE_STEPS
from twostroke.engine.speculation.ngram import NgramDrafter
from twostroke.engine.speculation.speculator import MAX_SPEC_REQUESTS, MAX_SPEC_SPANS, Speculator


class OracleDrafter(NgramDrafter):
    """Drafts the correct output under any sampling options, with a share of the tokens made wrong."""

    def __init__(self, wrong=0.0):
        self.wrong, self._rng, self._answers = wrong, random.Random(0), {}

    def may_draft(self, request, count):
        return True

    def draft(self, request, count):
        if request not in self._answers:
            prompt = request.tokens[: request.output_start]
            self._answers[request] = prompt + expected_tokens(prompt, request.sampling)
        right = self._answers[request][len(request.tokens) :][:count]
        return [(token + (self._rng.random() < self.wrong)) % VOCAB_SIZE for token in right]


class Harness:
    """An engine with real constraints, whose jobs wait in `jobs`. A step takes `step_s(plan)`."""

    def __init__(
        self, drafter=None, pages=256, draft_pages=256, step_s=lambda plan: 1, num_executors=1, **limits
    ):
        self.now, self.jobs, self.step_s = 0, [], step_s
        limits = {"draft_tokens": 4} | limits
        if num_executors == 1:
            self.executors = [(engine := simulated_engine(pages, **limits)).executor]
        else:
            engine, *self.executors = pdmux_engine(pages, **limits)
        self.engine, self.scheduler, self.executor = engine, engine.scheduler, self.executors[0]
        self.stats, count = self.scheduler.stats, self.scheduler.config.draft_tokens
        if drafter is None:
            add_draft_model(self.scheduler, self.executor, draft_pages, lambda: self.now)
        else:
            self.scheduler.speculator = Speculator(drafter, count, self.stats, lambda: self.now)
        self._grammars = StandInGrammars(SimpleNamespace(post=self.jobs.append))
        self._grammars.threads = SimpleNamespace(submit=lambda job, *a: self.jobs.append(lambda: job(*a)))
        self._sample, self.executor.sample = self.executor.sample, self._take_time

    def _take_time(self, plan, choices):
        self.now += self.step_s(plan)
        self._sample(plan, choices)

    def add(self, prompt, count, **sampling):
        request = Request("r", list(prompt), Sampling(count, **sampling))
        if "grammar" in sampling:
            self._grammars.constrain(request, pytest.fail)
        self.scheduler.add(request)
        return request

    def events_of(self, request):
        return [event for owner, event in self.scheduler.outbox if owner.samples is request.samples]

    def drain(self, *requests):
        while not self.scheduler.idle:
            moved = self.engine.advance()
            assert moved or self.engine.busy or self.jobs, "stuck"
            while self.jobs:
                self.jobs.pop()()
        self.scheduler.pool.audit([])
        for request in requests:
            check_events(self.events_of(request), request.tokens[: request.prompt_length], request.sampling)

    def spans(self):
        return [len(plan.spans) for plan in self.executor.plans if not plan.draft_tokens]


@pytest.mark.parametrize(
    "options", [{}, {"presence_penalty": 1.0}, {"grammar": "stand-in"}, {"samples": 2}], ids=str
)
def test_right_drafts_bring_five_tokens_a_step_as_single_token_spans(options):
    harness = Harness(OracleDrafter())
    harness.executor.forward_done = lambda: False  # so every mask is on time
    harness.drain(harness.add([1, 2, 3], 53, **options))
    samples = options.get("samples", 1)
    assert harness.spans()[-10:] == [5 * samples] * 9 + [3 * samples] and len(harness.spans()) == 15
    assert all(len(span.tokens) == 1 for plan in harness.executor.plans[1:] for span in plan.spans)
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total == 38 * samples
    assert harness.stats.generation_tokens_total == 53 * samples


def test_an_answer_ends_wherever_in_a_draft_its_stop_token_or_its_limit_falls():
    whole = expected_tokens([1, 2, 3], Sampling(24))
    for length in range(8, 24):
        for options in ({}, {"stop_token_ids": frozenset(whole[length - 1 : length])}):
            harness = Harness(OracleDrafter())
            harness.drain(harness.add([1, 2, 3], 24 if options else length, **options))
            assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total


def test_the_cache_gets_the_pages_of_accepted_tokens_and_none_with_a_rejected_one():
    harness = Harness(OracleDrafter(wrong=0.4))
    harness.drain(first := harness.add([1, 2, 3], 60))
    assert 0 < harness.stats.spec_accepted_tokens_total < harness.stats.spec_drafted_tokens_total
    harness.drain(again := harness.add(first.tokens, 3))
    assert again.cached_tokens == 60


def test_a_span_that_samples_nothing_does_not_shift_the_tokens_of_later_spans():
    """An embedding's last token is scheduled as a decode. Samples fork after it has started."""
    harness = Harness(OracleDrafter())
    harness.scheduler.speculator.auto_disable.allows = lambda batch_size: True
    samples = harness.add([1, 2, 3], 6, samples=2)
    harness.scheduler.add(Request("e", [4] * 30, Sampling(1), embed=True))
    harness.drain(samples)
    assert [span.sampling is None for span in harness.executor.plans[2].spans] == [True] + [False] * 10
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total == 8


def steps_ahead(harness):
    """Returns how many steps the engine schedules while none ends."""
    for _ in range(21):
        harness.engine.advance()
    harness.executor.paused = True
    for _ in range(4):
        harness.engine.advance()
    return len(harness.scheduler._in_flight)


@pytest.mark.parametrize(
    ("batch_size", "ahead"), [(1, 1), (MAX_SPEC_REQUESTS, 1), (MAX_SPEC_REQUESTS + 1, 2)]
)
def test_a_large_batch_gets_no_drafts_and_is_scheduled_ahead(batch_size, ahead):
    harness = Harness(OracleDrafter(), pages=1024, max_running=64, chunk_tokens=64)
    for index in range(batch_size):
        harness.add([index], 100)
    assert steps_ahead(harness) == ahead
    assert bool(harness.stats.spec_drafts_total) == (ahead == 1) and max(harness.spans()) <= MAX_SPEC_SPANS


def test_without_a_match_and_during_a_pause_steps_are_scheduled_ahead():
    for harness in (
        Harness(NgramDrafter()),
        Harness(OracleDrafter(), step_s=lambda plan: len(plan.spans) ** 3),
    ):
        harness.add([1, 2, 3], 100)
        assert steps_ahead(harness) == 2


def test_speculation_pauses_ever_longer_while_it_does_not_pay_and_then_resumes():
    harness = Harness(
        OracleDrafter(), pages=512, step_s=lambda plan: len(plan.spans) ** 2 if harness.now < 400 else 1
    )
    harness.drain(harness.add([1, 2, 3], 600))
    runs = [(spans > 1, len(list(run))) for spans, run in groupby(harness.spans())]
    pauses = [length for drafts, length in runs if not drafts][1:]
    assert [pause // MIN_PAUSE_STEPS for pause in pauses[:4]] == [1, 2, 4, 8] and max(
        pauses
    ) < MAX_PAUSE_STEPS
    assert harness.spans()[-10:-1] == [5] * 9


def test_a_request_whose_drafts_are_wrong_gets_few_and_its_neighbour_gets_all():
    harness = Harness(oracle := OracleDrafter())
    good, bad, draft = harness.add([1], 500), harness.add([2], 100), oracle.draft
    oracle.draft = lambda request, count: [(t + (request is bad)) % VOCAB_SIZE for t in draft(request, count)]
    harness.drain(good, bad)
    assert 5 <= bad.speculation.misses <= 8 and harness.stats.spec_accepted_tokens_total > 390


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 9, 1, 2, 4, 8, 1, 2], [4, 8, 1, 2]),  # the latest
        ([7, 1, 2, 3, 9, 1, 2, 4, 7, 1, 2], [3, 9, 1, 2]),  # the longest
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([0, 0, 0], [0, 0, 0, 0]),
        ([0xD800, 200_000, 3, 0xD800, 200_000], [3, 0xD800, 200_000, 3]),
        ([1, 2, 3, 2], []),
        ([1, 1], []),
    ],
    ids=str,
)
def test_an_ngram_draft_is_what_followed_the_last_tokens_before(tokens, draft):
    request, drafter = Request("r", tokens, Sampling(9)), NgramDrafter()
    assert (drafter.may_draft(request, 4), drafter.draft(request, 4)) == (bool(draft), draft)


def draft_prefill_sizes(harness):
    plans = [plan for plan in harness.executor.plans if plan.draft_tokens]
    return [count for plan in plans if (count := sum(len(s.tokens) for s in plan.spans)) > 2]


def test_a_draft_model_catches_up_in_chunks_between_steps_and_reuses_its_own_cache():
    harness = Harness(step_s=lambda plan: 0 if plan.draft_tokens else 1)
    harness.executor.draft._draw = next_token
    harness.drain(first := harness.add(range(50), 40))
    assert draft_prefill_sizes(harness)[:3] == [16] * 3
    assert not any(
        a.draft_tokens and b.draft_tokens
        for a, b in zip(harness.executor.plans, harness.executor.plans[1:], strict=False)
    )
    harness.executor.plans.clear()
    harness.drain(harness.add(first.tokens, 40))
    assert sum(draft_prefill_sizes(harness)) < 16
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total > 50


def test_a_draft_model_leaves_a_tenants_pages_to_that_tenant():
    harness = Harness(chunk_tokens=64)
    harness.scheduler.speculator.auto_disable.allows = lambda batch_size: True
    (first := harness.add([1], 43)).hash_seed = b"tenant"
    harness.drain(first)
    harness.executor.plans.clear()
    harness.drain(other := harness.add(first.tokens, 9))
    assert other.cached_tokens == 0 and draft_prefill_sizes(harness)[0] > 40


def test_requests_that_the_draft_pool_cannot_hold_decode_without_drafts():
    harness = Harness(draft_pages=10, step_s=lambda plan: 0)
    harness.drain(harness.add(range(45), 30), *(harness.add([n] * 9, 30) for n in range(3)))
    assert harness.stats.spec_accepted_tokens_total


@pytest.mark.parametrize("seed", range(120))
def test_any_mix_of_requests_and_faults_gives_the_right_tokens_and_loses_no_page(seed):
    rng = random.Random(seed)
    pages = rng.choice([8, 12, 40])
    harness = Harness(
        [None, OracleDrafter(rng.choice([0, 0.3])), NgramDrafter()][seed % 5 // 2],
        pages,
        num_executors=1 + seed % 2,
        draft_pages=rng.choice([4, 12, 40]),
        step_s=lambda plan: rng.choice([0, 0, 1, 9]),
        draft_tokens=rng.choice([1, 4, 9]),
        max_running=rng.choice([1, 3, 16]),
        chunk_tokens=rng.choice([5, 64]),
        prefix_cache=rng.random() < 0.8,
    )
    prompts, aborted, cancelled = {}, set(), defaultdict(set)
    for _ in range(150):
        if rng.random() < 0.1:
            prompt = [rng.randrange(2)] * rng.randint(0, 12) + rng.choices(range(3), k=rng.randint(1, 8))
            count = rng.randint(1, min(40, pages * PAGE_SIZE - len(prompt)))
            stops = {
                "stop_token_ids": frozenset(rng.sample(range(50), 2)),
                "min_new_tokens": rng.choice([0, 9]),
            }
            prompts[harness.add(prompt, count, **stops, **random_sampling_fields(rng, prompt))] = prompt
        if rng.random() < 0.03:
            harness.scheduler.add(Request("e", rng.choices(range(3), k=11), Sampling(1), embed=True))
        if prompts and rng.random() < 0.05 and (request := rng.choice(list(prompts))).samples:
            harness.scheduler.abort(request, Failure(503, "no"))
            aborted.add(request)
        if prompts and rng.random() < 0.05:
            request, sample = rng.choice(list(prompts)), rng.randrange(3)
            harness.scheduler.end_sample(request, sample)
            cancelled[request].add(sample)
        while harness.jobs and rng.random() < 0.8:
            harness.jobs.pop(rng.randrange(len(harness.jobs)))()
        for executor in harness.executors:
            executor.paused = rng.random() < 0.3
        harness.engine.advance()
    for executor in harness.executors:
        executor.paused = False
    harness.drain()
    for request, prompt in prompts.items():
        assert any(event.failure for event in harness.events_of(request)) == (request in aborted)
        check_events(harness.events_of(request), prompt, request.sampling, cancelled[request])
    if harness.executor.draft:
        assert harness.scheduler.speculator.drafter.schedule([], 1) is None
        harness.scheduler.speculator.drafter.pool.audit([])
