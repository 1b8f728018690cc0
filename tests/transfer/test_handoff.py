"""Tests the invariants of the hand-off on the real exporter, importer and schedulers, in virtual time."""

import gc
import itertools
import random
from collections import defaultdict
from itertools import chain

import pytest
from msgspec.structs import replace

from support.harness.handoff_pair import IDENTITY, PIPELINED, PROMPT, SIZES, TIMEOUT_S, Pair, is_correct
from support.harness.simulated_engine import check_events, random_sampling_fields
from support.simulation.model import expected_tokens
from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Export, Failure, Import, Sampling, Scoring
from twostroke.deploy.simulator.model import LAYOUT
from twostroke.engine.request import Request
from twostroke.prefill.kv_writes import KvWrites
from twostroke.transfer.bootstrap import NoRoute
from twostroke.transfer.protocol import (
    Accepted,
    Closed,
    Done,
    Heartbeat,
    Hello,
    Reserve,
    Slots,
)
from twostroke.transfer.transports.interface import WriteResult


def test_prefill_holds_no_pages_until_decode_has_reserved():
    pair = Pair()
    pair.submit_prefill(PROMPT, room=5)
    pair.run(3)
    assert pair.held == (0, 0) and not pair.prefill.executor.plans
    request = pair.submit_decode(PROMPT, room=5)
    pair.run(2)
    assert is_correct(request) and pair.held == (0, 0)


def test_the_request_may_reach_decode_before_prefill():
    pair = Pair()
    request = pair.submit_decode(PROMPT, room=5)
    pair.run(3)
    pair.submit_prefill(PROMPT, room=5)
    pair.run(2)
    assert is_correct(request)


@pytest.mark.parametrize("alone", ["prefill", "decode"])
def test_a_request_that_reaches_only_one_worker_times_out_and_frees_its_pages(alone):
    pair = Pair()
    request = pair.submit_prefill(PROMPT, 5) if alone == "prefill" else pair.submit_decode(PROMPT)
    pair.run(TIMEOUT_S + 2)
    assert pair.failure_of(request).status == 504
    assert pair.held == (0, 0)


def test_a_request_in_the_queue_of_a_healthy_peer_does_not_time_out():
    pair = Pair(max_running=1)
    requests = [pair.submit([n] * 9, count=150)[0] for n in range(5)]
    pair.run(6 * TIMEOUT_S)
    assert all(map(is_correct, requests))


@pytest.mark.parametrize("limits", [{"max_running": 1}, {"decode_pages": 12}])
@pytest.mark.parametrize("flood", ["local", "handoff"])
def test_local_requests_and_handoffs_do_not_starve_each_other(flood, limits):
    pair, numbers = Pair(**limits), itertools.count()

    def submit(kind):
        prompt = [next(numbers)] * 30
        if kind == "handoff":
            return pair.submit(prompt)[0]
        pair.decode.scheduler.add(request := Request("local", prompt, Sampling(5)))
        return request

    others = [submit(flood) for _ in range(3)]
    pair.run(0.2)
    lone = submit("handoff" if flood == "local" else "local")
    while not lone.finished and len(others) < 10:
        if sum(not each.finished for each in others) < 3:
            others.append(submit(flood))
        pair.run(0.05)
    assert is_correct(lone)
    pair.run(5)
    assert all(map(is_correct, others)) and pair.held == (0, 0)


def test_reservations_take_at_most_half_the_pool_unless_there_is_only_one():
    pair = Pair(decode_pages=20)
    pair.writes_land = False
    requests = [pair.submit([n] * length)[0] for n, length in enumerate([60, 16, 16, 16])]
    pair.run(2)
    assert pair.held[1] == 15
    pair.cancel_on_decode(requests.pop(0))
    while pair.writes:
        pair.writes.pop(0)()
    pair.run(2)
    assert pair.held[1] == 8
    pair.writes_land = True
    pair.run(3)
    assert all(map(is_correct, requests))


@pytest.mark.parametrize("kind", [Hello, Heartbeat, Reserve, Accepted, Done, Closed])
def test_a_lost_message_is_sent_again(kind):
    pair, drops = Pair(), iter([False] * 3)
    pair.delivers = lambda body: not isinstance(body, kind) or next(drops, True)
    pair.prefill.executor.paused = True  # long enough for `Reserve` to repeat and be acknowledged
    request, _ = pair.submit(PROMPT)
    pair.run(4)
    pair.prefill.executor.paused = False
    pair.run(5)
    assert next(drops, None) is None
    assert is_correct(request) and pair.held == (0, 0)
    assert pair.prefill.scheduler.stats.kv_transfers_failed_total == 0


def test_a_decode_worker_that_prefill_cannot_connect_to_is_told_why():
    pair = Pair()
    pair.resolve_targets = lambda targets, done: done(NoRoute("::1 is not allowed"))
    request, _ = pair.submit(PROMPT)
    pair.run(0.3)
    assert "cannot connect to the decode worker: ::1 is not allowed" in pair.failure_of(request).message
    assert pair.held == (0, 0)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_cancelling_on_one_worker_ends_the_request_on_the_other_at_once(role):
    pair = Pair()
    pair.prefill.executor.paused = True
    on_decode, on_prefill = pair.submit(PROMPT)
    pair.run(1)
    pair.cancel_on_prefill(on_prefill) if role == "prefill" else pair.cancel_on_decode(on_decode)
    pair.prefill.executor.paused = False
    pair.run(0.2)
    assert "cancelled" in pair.failure_of(on_decode if role == "prefill" else on_prefill).message
    assert pair.held == (0, 0)


def test_a_tombstone_fails_the_decode_request_that_arrives_after_a_cancellation():
    pair = Pair()
    pair.cancel_on_prefill(pair.submit_prefill(PROMPT, room=5))
    late = pair.submit_decode(PROMPT, room=5)
    pair.run(0.5)
    assert pair.failure_of(late) and pair.held == (0, 0)


def test_a_429_reaches_the_peer_and_does_not_count_as_a_failed_transfer():
    pair = Pair()
    request, on_prefill = pair.submit(PROMPT)
    pair.exporter.cancel(on_prefill, Failure(429, "the queue is full"))
    pair.run(0.5)
    assert pair.failure_of(request) == Failure(429, "the queue is full")
    assert [e.scheduler.stats.kv_transfers_failed_total for e in (pair.prefill, pair.decode)] == [0, 0]


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("delay_s", [0, 1])
def test_a_request_that_one_api_refuses_fails_on_the_peer_with_the_same_reason(role, delay_s):
    pair, failure = Pair(), Failure(400, "the prompt is too long")
    request = pair.submit_decode(PROMPT, room=5) if role == "prefill" else pair.submit_prefill(PROMPT, 5)
    pair.run(delay_s)
    if role == "prefill":
        pair.exporter.refuse(Export(5), failure)
    else:
        pair.importer.refuse(Import(5, Address("::1", 1)), failure)
    pair.run(1)
    assert pair.failure_of(request) == failure and pair.held == (0, 0)
    assert len(pair.prefill.scheduler.outbox + pair.decode.scheduler.outbox) == 1


def test_a_refusal_does_not_affect_a_room_that_is_in_use():
    pair = Pair()
    request, _ = pair.submit(PROMPT)
    pair.exporter.refuse(Export(1), Failure(400, "no"))
    pair.importer.refuse(Import(1, Address("::1", 1)), Failure(400, "no"))
    pair.run(2)
    assert is_correct(request)


def test_a_failed_write_ends_in_a_counted_error():
    pair = Pair(revocable=True)
    pair.write = lambda *arguments: pair.writes.append(
        lambda: arguments[-1](WriteResult("the cable was cut"))
    )
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert "the cable was cut" in pair.failure_of(request).message
    assert request.tokens == PROMPT and pair.held == (0, 0)
    assert [e.scheduler.stats.kv_transfers_failed_total for e in (pair.prefill, pair.decode)] == [1, 1]


def test_different_prompts_in_one_room_fail_before_the_prefill():
    pair = Pair()
    request = pair.submit_decode(PROMPT, room=5)
    pair.submit_prefill(PROMPT[::-1], room=5)
    pair.run(1)
    assert "the prompts differ" in pair.failure_of(request).message
    assert not pair.prefill.executor.plans and pair.held == (0, 0)


@pytest.mark.parametrize(
    "slots",
    [[], [Slots(1, 0, [*range(8)])], [Slots(0, 0, [*range(7)])], [Slots(0, 7, [64])], [Slots(0, 8, [])] * 2],
)
def test_a_reservation_that_does_not_match_the_prompt_or_the_pool_fails_before_the_prefill(slots):
    pair = Pair()
    send = pair.send
    pair.send = lambda body: send(replace(body, slots=slots) if isinstance(body, Reserve) else body)
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    assert "the reservation does not" in pair.failure_of(request).message
    assert not pair.prefill.executor.plans and pair.held == (0, 0)


def test_a_second_request_for_a_room_is_refused_and_the_first_finishes():
    pair = Pair()
    request, _ = pair.submit(PROMPT)
    duplicates = pair.submit_decode([1], room=1), pair.submit_prefill([1], room=1)
    pair.run(2)
    assert [pair.failure_of(each).status for each in duplicates] == [409, 409]
    assert is_correct(request)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"protocol_versions": (1, 2)},
            "share no hand-off protocol version: the prefill worker speaks [3] and the decode worker [1, 2]",
        ),
        ({"backend": "tcp"}, "transfer backend is stand-in on prefill and tcp on decode"),
        (
            {"fingerprint": replace(IDENTITY.fingerprint, weights="new")},
            "weights is weights on prefill and new on",
        ),
        (
            {"fingerprint": replace(IDENTITY.fingerprint, layout=replace(LAYOUT, dtype="float16"))},
            "dtype is float32 on prefill and float16 on decode",
        ),
    ],
)
def test_the_error_for_incompatible_workers_names_both_values(changes, message):
    pair = Pair(decode_identity=replace(IDENTITY, **changes))
    request, _ = pair.submit(PROMPT)
    pair.run(0.1)
    assert message in pair.failure_of(request).message
    assert pair.held == (0, 0)


@pytest.mark.parametrize("versions", [(2, 3), (3, 4)], ids=["release 0.1.0", "a later release"])
def test_workers_that_share_one_protocol_version_pair(versions):
    pair = Pair(decode_identity=replace(IDENTITY, protocol_versions=versions))
    request, _ = pair.submit(PROMPT)
    pair.run(2)
    assert is_correct(request)


@pytest.mark.parametrize("rows", [2, 8])
def test_the_prompt_of_many_samples_is_prefilled_and_transferred_once(rows):
    pair, params = Pair(max_running=rows), {"scoring": Scoring(prompt_from=3), "grammar": "stand-in"}
    first_tokens = frozenset([expected_tokens(PROMPT, Sampling(1, **params))[0]])  # sample 0 ends at once
    request, on_prefill = pair.submit(PROMPT, samples=6, stop_token_ids=first_tokens, **params)
    pair.run(4)
    for half in (request, on_prefill):
        check_events(pair.events_of(half), PROMPT, half.sampling)
    assert not pair.failure_of(request) and pair.held == (0, 0)
    assert [(e.sample, bool(e.finish)) for e in pair.events_of(on_prefill)] == [(n, True) for n in range(6)]
    assert pair.prefill.scheduler.stats.prompt_tokens_computed_total == len(PROMPT)
    assert pair.decode.scheduler.stats.prompt_tokens_computed_total == 0
    assert pair.decode.scheduler.stats.kv_transfer_bytes_total == 8 * LAYOUT.page_bytes


def test_each_sample_of_a_reservation_counts_as_a_row():
    pair = Pair(max_running=4)
    pair.writes_land = False
    pair.submit(PROMPT, samples=4), pair.submit([1, 2])
    pair.run(2)
    assert pair.held[1] == 8


def test_a_request_whose_grammar_is_compiling_holds_no_page_and_blocks_no_request():
    pair = Pair()
    pair.masks_ready = False
    (slow, _), (other, _) = pair.submit(PROMPT, grammar="stand-in"), pair.submit([1, 2])
    pair.run(3 * TIMEOUT_S)
    assert is_correct(other) and pair.held == (0, 0)
    pair.masks_ready = True
    pair.run(2)
    assert is_correct(slow)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"samples": 3}, "sent 1 first tokens, and decode was asked for 3"),
        ({"scoring": Scoring()}, "sent 0 logprobs of first tokens"),
        ({"grammar": "stand-in"}, "grammar does not allow prefill's first token"),
    ],
)
def test_first_tokens_that_do_not_match_the_sampling_parameters_are_refused(params, message):
    pair = Pair()
    prompt = next([n] for n in range(50) if expected_tokens([n], Sampling(1))[0] % 3)
    request = pair.submit_decode(prompt, room=5, **params)
    pair.submit_prefill(prompt, room=5)
    pair.run(1)
    (event,) = pair.events_of(request)
    assert message in event.failure.message and pair.held == (0, 0)


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.slow
def test_under_random_faults_no_token_is_wrong_and_no_page_is_lost(seed):
    rng = random.Random(seed)
    sizes, stages = rng.choice([(each, (1, 1)) for each in [(1, 1), *SIZES]] + PIPELINED)
    pair = Pair(
        revocable=seed % 2,
        decode_pages=rng.choice([12, 40]),
        sizes=sizes,
        stages=stages,
        checksums=(rng.random() < 0.2, rng.random() < 0.2),
        max_running=rng.choice([2, 8]),
    )
    pair.delivers = lambda _: rng.random() < 0.85
    requests, cancelled = [], defaultdict(set)
    for _ in range(300):
        if rng.random() < 0.1:
            prompt = [rng.randrange(2)] * rng.randint(0, 20)
            prompt += [rng.randrange(9) for _ in range(rng.randint(1, 9))]
            params = random_sampling_fields(rng, prompt) | {"stop_token_ids": frozenset([rng.randrange(50)])}
            requests.append(pair.submit(prompt, rng.randint(1, 18), **params if seed % 4 > 1 else {}))
        if requests and rng.random() < 0.05:
            on_decode, on_prefill = rng.choice(requests[-4:])
            half = on_decode if rng.random() < 0.6 else on_prefill
            cancelled[half].update(half.samples)
            pair.cancel_on_decode(half) if half is on_decode else pair.cancel_on_prefill(half)
        if requests and rng.random() < 0.1 and len((on_decode := rng.choice(requests[-4:])[0]).samples) > 1:
            cancelled[on_decode].add(sample := rng.choice(list(on_decode.samples)))
            pair.decode.scheduler.end_sample(on_decode, sample)
        pair.masks_ready = rng.random() < 0.7
        pair.messages += [message for message in pair.messages if rng.random() < 0.2]
        rng.shuffle(pair.messages)
        rng.shuffle(pair.writes)
        pair.writes_land ^= rng.random() < 0.1
        pair.prefill_frozen = rng.random() < (0.9 if pair.prefill_frozen else 0.01)
        pair.run(rng.choice([0.05] * 40 + [TIMEOUT_S + 1]))
    pair.delivers, pair.writes_land, pair.prefill_frozen = lambda _: True, True, False
    pair.masks_ready = True
    pair.run(4 * TIMEOUT_S)
    while not pair.decode.scheduler.idle and pair.now < 10_000:  # many samples on two rows take long
        pair.run(TIMEOUT_S)
    assert pair.held == (0, 0)
    assert not pair.importer._imports and not pair.exporter._exports
    assert any(not (cancelled[request] or pair.failure_of(request)) for request, _ in requests)
    assert not any("checksums" in str(pair.failure_of(request)) for request, _ in requests)
    for half in chain.from_iterable(requests):
        assert half.finished and not half.samples
        check_events(pair.events_of(half), half.tokens[: half.prompt_length], half.sampling, cancelled[half])


@pytest.mark.parametrize("boot_id", ["restarted", "prefill 0", None])
def test_only_a_request_that_names_the_new_boot_id_survives_a_prefill_restart(boot_id):
    pair = Pair()
    pair.submit([5] * 9)
    pair.run(1)
    pair.route, pair.delivers = replace(pair.route, boot_id="restarted"), lambda body: False
    pair.exited.add("prefill 0")
    request = pair.submit_decode(PROMPT, boot_id=boot_id)
    pair.submit_prefill(PROMPT, request.request_id)
    pair.run(3)
    pair.delivers = lambda body: True
    pair.run(2)
    assert is_correct(request) if boot_id == "restarted" else "has ended" in pair.failure_of(request).message
    assert pair.held == (0, 0)


def count_kv_writes():
    return sum(type(each) is KvWrites for each in gc.get_objects())


def test_an_ended_export_leaves_no_reference_cycle():
    """A cycle would keep the prompt in memory until a full garbage collection."""
    gc.collect()
    gc.disable()
    try:
        before, pair = count_kv_writes(), Pair()
        pair.submit_prefill(PROMPT, room=5)
        request = pair.submit_decode(PROMPT, room=5)
        pair.run(3)
        assert is_correct(request) and count_kv_writes() == before
    finally:
        gc.enable()
