"""The scheduler's part in images, with the simulator's model: the encoder's budget, and a full pool."""

from collections import defaultdict
from copy import deepcopy
from random import Random

import pytest

from support.harness.simulated_engine import check_events, pdmux_engine, simulated_engine
from support.simulation.images import StandInImages, context_of, has_broken_image, with_images
from support.simulation.model import IMAGE_TOKEN
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.common.protocol.images import PromptImage
from twostroke.deploy.simulator.model import stand_in_specs
from twostroke.engine.intake import build_request
from twostroke.engine.scheduler.config import ImageLimits
from twostroke.engine.scheduler.images import ImageScheduler


def add_images(engine, *executors):
    """Returns the preprocessor's pending work, which the test must call."""
    scheduler, pending = engine.scheduler, []
    images = StandInImages(scheduler.config.images, pending.append)
    scheduler.images = ImageScheduler(scheduler, scheduler.config.images, images)
    for executor in executors:
        executor.images = images
    return pending


@pytest.mark.parametrize("seed", range(16))
def test_all_requests_end_in_a_pool_that_barely_holds_one(seed):
    """Sliding-window pages come chunk by chunk, and a bidirectional image is larger than a chunk."""
    rng = Random(seed)
    limits = ImageLimits(IMAGE_TOKEN, 10, rng.choice([0, 30]), 1, True, max_block_tokens=10)
    config = {"images": limits, "kv_specs": stand_in_specs(1, 4, 2), "chunk_tokens": rng.choice([1, 3, 9])}
    engine, *executors = pdmux_engine(24, **config) if seed % 2 else [simulated_engine(24, **config)]
    pending, events, submits = add_images(engine, *executors or [engine.executor]), defaultdict(list), []
    for name in range(12):
        prompt, sampling = rng.choices(range(1, 50), k=rng.choice([2, 2, 60])), Sampling(rng.randint(1, 30))
        submits.append(with_images(Submit(str(name), prompt, sampling), rng))
        engine.scheduler.add(build_request(deepcopy(submits[-1]), b"", frozenset()))
    for _ in range(20_000):
        if pending and rng.random() < 0.3:
            pending.pop(rng.randrange(len(pending)))()
        if not engine.advance() and engine.scheduler.idle:
            break
    assert engine.scheduler.idle
    engine.scheduler.pool.audit([])
    for _, event in engine.scheduler.outbox:
        events[event.request_id].append(event)
    for submit in submits:
        check_events(events[submit.request_id], context_of(submit), submit.sampling)
        assert bool(events[submit.request_id][-1].failure) == has_broken_image(submit)


def test_a_request_gives_up_its_pages_if_it_finds_too_few_for_a_bidirectional_image():
    limits = ImageLimits(IMAGE_TOKEN, 10, 10, 1000, True, max_block_tokens=10)
    engine = simulated_engine(24, images=limits, kv_specs=stand_in_specs(1, 1, 2), chunk_tokens=4)
    scheduler, pending = engine.scheduler, add_images(engine, engine.executor)
    image = PromptImage(0, 10, bytes(32), (2, 5), data=bytes(10))
    submit = Submit("", [IMAGE_TOKEN] * 10 + [1] * 60, Sampling(2), images=(image,))
    scheduler.add(build_request(deepcopy(submit), b"", frozenset()))
    engine.advance()
    taken = scheduler.pool.allocate(scheduler.pool.available - 2)
    pending.pop()()
    while engine.advance():
        pass
    assert scheduler.stats.num_retractions_total == 1 and scheduler.pool.held == len(taken)
    scheduler.pool.release(taken)
    while engine.advance():
        pass
    check_events([event for _, event in scheduler.outbox], context_of(submit), submit.sampling)


@pytest.mark.parametrize(("is_paced", "longest_s"), [(True, 0.025), (False, 0.005 + 2000 * 1e-4)])
def test_a_large_image_is_encoded_in_steps_that_meet_the_budget(is_paced, longest_s, monkeypatch):
    """A decode step takes 5 ms, and a token of the budget 0.1 ms. The image alone would take a second."""
    engine = simulated_engine(256, images=ImageLimits(IMAGE_TOKEN, 10, 10, 1, True), chunk_tokens=2000)
    scheduler, pending, durations_s = engine.scheduler, add_images(engine, engine.executor), []
    monkeypatch.setattr("support.simulation.images._FLOPS_PER_TOKEN", 1000)

    def update_from_output(batch, output, _, real=scheduler.update_from_output):
        durations_s.append(0.005 + 1e-4 * (batch.encoder_tokens + batch.num_prefill_tokens))
        real(batch, output, durations_s[-1])

    scheduler.update_from_output = update_from_output
    image = PromptImage(0, 10, bytes(32), (2, 5), data=bytes(10))
    with_image = Submit("", [IMAGE_TOKEN] * 10 + [1], Sampling(1), paced=is_paced, images=(image,))
    stream, request = (
        build_request(each, b"", frozenset()) for each in (Submit("", [1], Sampling(900)), with_image)
    )
    scheduler.add(stream)
    engine.advance()
    scheduler.add(request)
    while not request.finished:
        engine.advance()
        while pending:
            pending.pop()()
    assert 0.8 * longest_s < max(durations_s) <= longest_s
    assert len(durations_s) < 1.5 / (longest_s - 0.005) + 5
