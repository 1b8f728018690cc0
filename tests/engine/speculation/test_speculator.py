"""Speculation in the scheduler, stepped by hand over a stand-in model."""

import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.harness.simulated_engine import (
    check_events,
    pdmux_engine,
    random_sampling_fields,
    simulated_engine,
)
from support.simulation.drafters import StandInDraftModel, StandInLookup, add_drafter
from support.simulation.grammar import StandInGrammars
from support.simulation.model import expected_tokens, hybrid_specs, next_token
from twostroke.common.protocol.engine import Failure, Sampling
from twostroke.deploy.simulator.model import PAGE_SIZE, VOCAB_SIZE, stand_in_specs
from twostroke.engine.request import Request, sampling_of
from twostroke.engine.scheduler.output import Speculation
from twostroke.engine.speculation.draft_lengths import MAX_DRAFTING_REQUESTS, MAX_VERIFIED_TOKENS


class Harness:
    """An engine with real constraints, whose jobs wait in `jobs`. A step takes `step_s(plan)`.

    Without `draft_pages`, the drafts are the right answers with a share of the tokens made `wrong`. By
    default their length does not adapt.
    """

    def __init__(self, wrong=0.0, pages=256, draft_pages=0, step_s=lambda plan: 1, num_executors=1, **limits):
        self.now, self.jobs, self.step_s, self.wrong = 0, [], step_s, wrong
        limits = {"draft_tokens": 4, "adapts_drafts": False} | limits
        if num_executors == 1:
            self.executors = [(engine := simulated_engine(pages, **limits)).executor]
        else:
            engine, *self.executors = pdmux_engine(pages, **limits)
        self.engine, self.scheduler, self.executor = engine, engine.scheduler, self.executors[0]
        self.stats, config = self.scheduler.stats, self.scheduler.config
        self.drafter, self._answers, self._rng = (
            StandInLookup(self._propose),
            defaultdict(list),
            random.Random(0),
        )
        if draft_pages:
            self.drafter = StandInDraftModel(replace(config, kv_specs=config.kv_specs.paged), draft_pages)
        add_drafter(self.scheduler, self.executors, self.drafter, lambda: self.now)
        self._grammars = StandInGrammars(SimpleNamespace(post=self.jobs.append))
        self._grammars.threads = SimpleNamespace(submit=lambda job, *a: self.jobs.append(lambda: job(*a)))
        self._sample, self.executor.sample = self.executor.sample, self._take_time

    def _propose(self, tokens, sampling, length):
        whole = next((each for each in self._answers[sampling.seed] if each[: len(tokens)] == tokens), [])
        wrong = self.wrong(tokens) if callable(self.wrong) else self.wrong
        return [
            (token + (self._rng.random() < wrong)) % VOCAB_SIZE for token in whole[len(tokens) :][:length]
        ]

    def _take_time(self, plan, choices):
        self.now += self.step_s(plan)
        self._sample(plan, choices)

    def add(self, prompt, count, **sampling):
        request = Request("r", list(prompt), Sampling(count, **sampling))
        for sample in range(request.sampling.samples):
            answer = expected_tokens(prompt, request.sampling, sample)
            self._answers[sampling_of(request.sampling, sample).seed].append([*prompt, *answer])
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

    def draft_lengths(self):
        """Returns the longest draft of each step."""
        return [max(span.draft_length for span in plan.spans) for plan in self.executor.plans]


def cost_per_draft_token(cost):
    return lambda plan: 1 + cost * max(span.draft_length for span in plan.spans)


@pytest.mark.parametrize(
    "options", [{}, {"presence_penalty": 1.0}, {"grammar": "stand-in"}, {"samples": 2}], ids=str
)
def test_right_drafts_bring_five_tokens_a_step_in_one_span(options):
    harness = Harness()
    harness.executor.forward_done = lambda: False  # so every mask is on time
    harness.drain(harness.add([1, 2, 3], 54, **options))
    samples = options.get("samples", 1)
    assert harness.draft_lengths() == [0] + [4] * 10 + [2]
    assert all(len(plan.spans) == samples for plan in harness.executor.plans[1:])
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total == 42 * samples
    assert harness.stats.generation_tokens_total == 54 * samples


def test_an_answer_ends_wherever_in_a_draft_its_stop_token_or_its_limit_falls():
    whole = expected_tokens([1, 2, 3], Sampling(24))
    for length in range(8, 24):
        for options in ({}, {"stop_token_ids": frozenset(whole[length - 1 : length])}):
            harness = Harness()
            harness.drain(harness.add([1, 2, 3], 24 if options else length, **options))
            assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total


def test_the_cache_gets_the_pages_of_accepted_tokens_and_none_with_a_rejected_one():
    harness = Harness(wrong=0.4)
    harness.drain(first := harness.add([1, 2, 3], 60))
    assert 0 < harness.stats.spec_accepted_tokens_total < harness.stats.spec_drafted_tokens_total
    harness.drain(again := harness.add(first.tokens, 3))
    assert again.cached_tokens == 60


@pytest.mark.parametrize("wrong", [0, 0.3, 1])
def test_drafts_skip_no_checkpoint_of_a_recurrent_state(wrong):
    harness = Harness(wrong, kv_specs=hybrid_specs(checkpoint_tokens=8))
    harness.drain(first := harness.add([1, 2, 3], 70))
    harness.drain(again := harness.add(first.tokens, 3))
    assert again.cached_tokens == 64 and harness.stats.spec_drafted_tokens_total > 40


def test_a_span_that_samples_nothing_does_not_shift_the_tokens_of_other_spans():
    """An embedding's last token is scheduled as a decode, and the samples fork after it has started."""
    harness = Harness()
    samples = harness.add([1, 2, 3], 6, samples=2)
    harness.scheduler.add(Request("e", [4] * 30, Sampling(1), embed=True))
    harness.drain(samples)
    assert [span.sampling is None for span in harness.executor.plans[2].spans] == [False, False, True]
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total == 8


@pytest.mark.parametrize(
    ("batch_size", "length"), [(1, 4), (64, 3), (MAX_DRAFTING_REQUESTS, 1), (MAX_DRAFTING_REQUESTS + 1, 0)]
)
def test_a_larger_batch_gets_shorter_drafts_and_every_step_is_scheduled_ahead(batch_size, length):
    harness = Harness(0.5, pages=2048, max_running=256, chunk_tokens=256)
    for index in range(batch_size):
        harness.add([index % VOCAB_SIZE], 30)
    for _ in range(5):
        harness.engine.advance()
    harness.executor.paused = True
    harness.engine.advance()
    assert len(harness.scheduler.steps_in_flight) == 2 and harness.draft_lengths()[-2:] == [length] * 2
    assert batch_size * (1 + length) <= MAX_VERIFIED_TOKENS


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(("wrong", "cost"), [(1, 0.1), (1, 0.4), (0, 1.5)])
def test_speculation_that_does_not_pay_costs_under_five_percent(batch_size, wrong, cost):
    harness = Harness(wrong, pages=2048, step_s=cost_per_draft_token(cost), adapts_drafts=True)
    length = 1000 // batch_size + 300 * (not wrong)
    for turn in range(batch_size):
        harness.drain(*[harness.add([turn, index], length) for index in range(1 + (batch_size > 1))])
    assert harness.stats.spec_drafts_total and harness.now < 1.05 * batch_size * length


def test_the_draft_length_follows_the_acceptance():
    def wrong(tokens):
        return 0 if len(tokens) < 200 or len(tokens) > 500 else 0.6

    harness = Harness(wrong, pages=512, step_s=cost_per_draft_token(0.15), adapts_drafts=True)
    harness.drain(harness.add([1, 2, 3], 1200))
    lengths = harness.draft_lengths()
    assert lengths[1:12] == lengths[-14:-3] == [4] * 11 and 0.5 < sum(lengths[150:230]) / 80 < 2.5


def test_a_request_whose_drafts_are_wrong_gets_few_and_its_neighbour_gets_all():
    harness = Harness(lambda tokens: tokens[0] == 2, adapts_drafts=True)
    good, bad = harness.add([1], 500), harness.add([2], 100)
    harness.drain(good, bad)
    assert 5 <= bad.speculation.misses <= 12 and harness.stats.spec_accepted_tokens_total > 390


def test_a_draft_model_catches_up_in_chunks_between_steps_and_reuses_its_own_cache():
    harness = Harness(draft_pages=256)
    harness.drafter._draw = next_token
    harness.drain(first := harness.add(range(50), 40))
    assert harness.drafter.prefill_sizes == [16, 16, 16, 4]
    harness.drafter.prefill_sizes.clear()
    harness.drain(harness.add(first.tokens, 40))
    assert sum(harness.drafter.prefill_sizes) < 16
    assert harness.stats.spec_accepted_tokens_total == harness.stats.spec_drafted_tokens_total > 50


def test_a_draft_model_leaves_a_tenants_pages_to_that_tenant():
    harness = Harness(draft_pages=256, chunk_tokens=64)
    (first := harness.add([1], 43)).hash_seed = b"tenant"
    harness.drain(first)
    harness.drain(other := harness.add(first.tokens, 9))
    assert other.cached_tokens == 0 and harness.drafter.prefill_sizes[0] == 43


def test_requests_that_the_draft_pool_cannot_hold_decode_without_drafts():
    harness = Harness(draft_pages=10)
    harness.drain(harness.add(range(45), 30), *(harness.add([n] * 9, 30) for n in range(3)))
    assert harness.stats.spec_accepted_tokens_total


@pytest.mark.parametrize("seed", range(120))
def test_any_mix_of_requests_and_faults_gives_the_right_tokens_and_loses_no_page(seed):
    rng = random.Random(seed)
    pages = rng.choice([8, 12, 40])
    harness = Harness(
        rng.choice([0, 0.3]),
        pages,
        num_executors=1 + seed % 2,
        draft_pages=rng.choice([0, 0, 0, 4, 12, 40]),
        kv_specs=rng.choice([stand_in_specs(), stand_in_specs(1, 1, 6), hybrid_specs()]),
        adapts_drafts=rng.random() < 0.3,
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
    if isinstance(harness.drafter, StandInDraftModel):
        assert not harness.drafter.planner.select(Speculation(1), {}, 1)
        harness.drafter.planner.pool.audit([])
