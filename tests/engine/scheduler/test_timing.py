"""The stage timings and trace spans of requests, on a virtual clock."""

import pytest

from support.harness.handoff_pair import PROMPT, Pair, is_correct
from support.harness.simulated_engine import simulated_engine
from twostroke.common.observability.request_timing import TraceMark
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.request import Request, RequestTiming
from twostroke.engine.scheduler.timing import MAX_UNSENT_SPANS
from twostroke.transfer.transports.interface import WriteResult

MARK = TraceMark(bytes(16), bytes(8), 0)


def gauges(side):
    """Returns the stages that have requests, and the queued prompt tokens."""
    side.scheduler.stages.update_gauges()
    stats = side.scheduler.stats
    held = {stage: each.requests for stage, each in stats.timings.stages.items() if each.requests}
    return held, stats.queued_prompt_tokens


def seconds(side):
    stages = side.scheduler.stats.timings.stages
    return {stage: each.seconds.total for stage, each in stages.items() if sum(each.seconds.counts)}


def test_each_wait_of_a_hand_off_is_charged_to_its_stage():
    pair = Pair()
    pair.decode_frozen, pair.prefill.executor.paused, pair.writes_land = True, True, False
    request, _ = pair.submit(PROMPT, 20)
    pair.run(1)
    assert (gauges(pair.prefill), gauges(pair.decode)) == (({"reservation": 1}, 0), ({"admission": 1}, 0))
    pair.decode_frozen = False
    pair.run(2)
    assert (gauges(pair.prefill), gauges(pair.decode)) == (({"prefill": 1}, 30), ({"receive": 1}, 0))
    pair.prefill.executor.paused = False
    pair.run(3)
    assert gauges(pair.prefill) == ({"transfer": 1}, 0)
    pair.writes_land = True
    pair.run(3)
    assert is_correct(request) and gauges(pair.prefill) == gauges(pair.decode) == ({}, 0)
    on_prefill = {"reservation": 1, "queue": 0, "prefill": 2, "transfer": 3}
    assert seconds(pair.prefill) == pytest.approx(on_prefill, abs=0.35)
    on_decode = {"admission": 1, "receive": 5, "queue": 0, "decode": 1}
    assert seconds(pair.decode) == pytest.approx(on_decode, abs=0.35)
    assert sum(pair.prefill.scheduler.stats.timings.transfers_gb_s.counts) == 1


def test_a_failed_hand_off_is_logged_with_the_requests_id_and_leaves_its_stages(caplog):
    pair = Pair()
    pair.writes_land = False
    for request in pair.submit(PROMPT):
        request.rid = "mine"
    pair.run(1)
    pair.writes.pop().report(WriteResult("the link broke"))
    pair.run(1)
    assert [record.fields for record in caplog.records if "failed" in record.message] == [
        {"request_id": "mine"}
    ] * 2
    assert gauges(pair.prefill) == gauges(pair.decode) == ({}, 0)


def test_queued_tokens_fall_chunk_by_chunk_and_itl_excludes_idle_time():
    now = [0.0]
    engine, queued = simulated_engine(clock=lambda: now[0]), []
    for name in "ab":
        now[0] += 100
        engine.scheduler.add(Request(name, [ord(name) % 50] * 40, Sampling(4)))
        while not engine.scheduler.idle:
            queued.append(gauges(engine)[1])
            now[0] += 0.25
            engine.advance()
    assert list(dict.fromkeys(queued)) == [40, 24, 8, 0]
    gaps = engine.scheduler.stats.timings.token_gaps_s
    assert (sum(gaps.counts), gaps.total) == (6, 1.5)


def test_a_traced_request_reports_contiguous_spans_for_all_its_stages():
    now = [5.0]
    engine = simulated_engine(pages=8, clock=lambda: now[0])
    engine.scheduler.add(Request("plain", [1] * 8, Sampling(20), b"router"))
    engine.scheduler.add(Request("retracted", [2] * 8, Sampling(20), b"router", timing=RequestTiming(MARK)))
    while not engine.scheduler.idle:
        now[0] += 1
        engine.advance()
    spans = engine.scheduler.stages.pop_spans(b"router")
    assert [span.stage for span in spans] == ["queue", "prefill", "decode"] * 2
    assert [span.start_s for span in spans] == [0, *(span.start_s + span.length_s for span in spans[:-1])]
    assert not engine.scheduler.stages.pop_spans(b"router")


def test_spans_that_nobody_fetches_are_bounded_and_go_with_their_client():
    stages = simulated_engine().scheduler.stages
    for client in (b"stays", b"goes"):
        request = Request("a", [1], Sampling(1), client, timing=RequestTiming(MARK))
        for _ in range(MAX_UNSENT_SPANS + 1):
            stages.enter(request, "queue")
            stages.leave(request)
    stages.keep_spans_of({b"stays"})
    assert [len(stages.pop_spans(client)) for client in (b"stays", b"goes")] == [MAX_UNSENT_SPANS, 0]
