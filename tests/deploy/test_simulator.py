"""Runs seeded simulations of clusters under faults, and checks that the simulation catches planted bugs.

Each function that takes `patch` plants one bug in the real code. `tests/support/simulation` has the checks.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.simulation import scenario
from support.simulation.__main__ import COMMAND, main
from support.simulation.connectors import TRANSITIONS
from support.simulation.oracle import Violation
from support.simulation.run import simulate
from support.simulation.world import RunStats
from twostroke.decode.importer import Importer
from twostroke.deploy.simulator.model import PAGE_SIZE
from twostroke.deploy.worker.build_handoff import Handoff
from twostroke.engine import event_loop, intake
from twostroke.engine.data_parallel.agreement import Call, StepAgreement
from twostroke.engine.data_parallel.engine import DpAttentionEngine
from twostroke.engine.handoff_accounting import HandoffAccounting
from twostroke.engine.kv_cache.allocator import KvAllocator
from twostroke.engine.kv_cache.page_pool import PageAccountingError, PagePool
from twostroke.engine.sampling.grammar import _Constraint
from twostroke.engine.scheduler.batch import ScheduledBatch
from twostroke.engine.scheduler.scheduler import Scheduler
from twostroke.router.dispatch import attempts, failover
from twostroke.router.dispatch.request_state import Attempt, RequestState
from twostroke.router.routing.prefix_index import WorkerCache
from twostroke.router.workers import connections
from twostroke.transfer import receiver_states, sender_states

RUNS = 200
RUNS_WITH_STATE = 25
RUNS_WITH_IMAGES = 25
RUNS_WITH_DRAFT_HEAD = 25
RUNS_WITH_DP_ATTENTION = 30
ROOT = Path(__file__).parents[2]


def run_seed(seed, has_state=False, has_images=False, has_draft_head=False, has_dp_attention=False):
    try:
        return simulate(seed, None, has_state, has_images, has_draft_head, has_dp_attention)
    except Exception as error:
        error.add_note(
            f"replay it with: {COMMAND} --runs 1 --first-seed {seed} --trace{' --state' * has_state}"
            + " --images" * has_images
            + " --draft-head" * has_draft_head
            + " --dp-attention" * has_dp_attention
        )
        raise


def test_runs_pass_every_check_and_together_reach_every_transition():
    total = RunStats()
    for seed in range(8 * RUNS):
        if seed >= RUNS and total.transitions == set(TRANSITIONS):  # The rarest takes about 100 runs.
            break
        stats = run_seed(seed)
        assert stats.requests.total() >= 20 and stats.faults.total() >= 3
        total.add(stats)
    assert total.transitions == set(TRANSITIONS)
    assert total.runs["mild"] + total.runs["poisoned"] >= RUNS * 0.4
    for outcome in (
        "answered after a move",
        "cancelled",
        "ended with their router",
        "error 429",
        "error 500",
    ):
        assert total.requests[outcome], outcome
    for effect in ("retractions", "samples cancelled", "writes revoked", "writes landed after their error"):
        assert total.effects[effect], effect
    assert total.effects["attempts that met NaN"] > RUNS // 4
    assert total.faults["role switched"] and total.faults["worker cordoned"]
    assert total.effects["local prefills"] > RUNS and total.effects["draft tokens accepted"] > RUNS


def test_runs_with_a_recurrent_state_pass_every_check():
    total = RunStats()
    for seed in range(RUNS_WITH_STATE):
        total.add(run_seed(seed, has_state=True))
    assert total.requests["answered after a move"]
    for effect in ("retractions", "local prefills", "attempts that met NaN", "hand-offs failed"):
        assert total.effects[effect], effect
    assert total.effects["draft tokens accepted"] > RUNS_WITH_STATE


def test_runs_with_a_draft_head_pass_every_check():
    total = RunStats()
    for seed in range(RUNS_WITH_DRAFT_HEAD):
        total.add(run_seed(seed, has_state=seed % 3 == 1, has_images=seed % 5 == 2, has_draft_head=True))
    assert total.requests["answered after a move"]
    for effect in ("retractions", "local prefills", "attempts that met NaN", "hand-offs failed"):
        assert total.effects[effect], effect


def test_runs_with_images_pass_every_check():
    total = RunStats()
    for seed in range(RUNS_WITH_IMAGES):
        total.add(run_seed(seed, has_state=seed % 4 == 1, has_images=True))
    assert total.requests["answered after a move"] and total.requests["error 400"]
    for effect in ("retractions", "local prefills", "images encoded", "encoder cache hits"):
        assert total.effects[effect], effect


def test_runs_with_dp_attention_pass_every_check():
    total = RunStats()
    for seed in range(RUNS_WITH_DP_ATTENTION):
        total.add(run_seed(seed, seed % 4 == 1, seed % 5 == 2, seed % 3 == 1, has_dp_attention=True))
    assert total.requests["answered after a move"] and total.faults["worker killed"]
    for effect in ("idle steps", "workers ended by a stalled rank", "retractions", "hand-offs failed"):
        assert total.effects[effect], effect


def test_a_second_crash_of_a_worker_with_several_ranks_counts_against_the_poison_request():
    """In this seed, the request kills one worker twice, each time through another of its attention ranks."""
    assert run_seed(4156, has_dp_attention=True).faults["worker poisoned"] <= 3


@pytest.mark.parametrize("seed", [1296, 1308])
def test_a_nan_request_gets_its_400_after_two_lost_workers_and_two_broken_hand_offs(seed):
    assert run_seed(seed, has_state=True).requests["error 400"]


def test_a_request_outlasts_a_quarantine_of_all_four_pools():
    """In this seed, only the poison request may fail."""
    assert {how: count for how, count in run_seed(85866).requests.items() if "error" in how} == {
        "error 500": 1
    }


def test_a_seed_gives_the_same_trace_in_another_process():
    lines = []
    simulate(5, lines.append)
    command = [sys.executable, *COMMAND.split()[1:], "--runs", "1", "--first-seed", "5", "--trace"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    replay = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert len(lines) > 500 and replay.stdout.splitlines() == lines


def change_row(patch, machine, state, event, after, *actions):
    """Replaces one transition of a hand-off state machine."""
    row = machine.State[after], tuple(machine.Action[action] for action in actions)
    patch.setitem(machine.TRANSITIONS, (machine.State[state], machine.Event[event]), row)


def wrap(patch, owner, name, wrapper):
    """Replaces a method by `wrapper`, which gets the real method as its first argument."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(real, *arguments))


def change_resumes(patch, change):
    """Applies `change` to each `Submit` with which the router resumes a request on another worker."""

    def submits(real, request, decode_worker):
        return [
            (samples, change(each) if each.resume else each) for samples, each in real(request, decode_worker)
        ]

    wrap(patch, RequestState, "submits", submits)


def decode_frees_pages_on_a_time_out(patch):
    def tick(real, importer):
        for entry in importer._accounting.overdue():
            if entry in importer._imports.values():
                importer._fire(entry, receiver_states.Event.FENCED)
        real(importer)

    wrap(patch, Importer, "tick", tick)


def prefill_takes_an_error_for_a_fence(patch):
    change_row(patch, sender_states, "FLUSHING", "FAIL", "ENDED", "SEND_CLOSED")


def the_router_drops_a_cancel(patch):
    def cancel_on_both(real, dispatcher, attempt, cancel):
        if attempt.awaiting_first_token:
            real(dispatcher, attempt, cancel)

    wrap(patch, attempts.Attempts, "_cancel_on_both", cancel_on_both)


def a_worker_drops_the_cancel_of_a_sample(patch):
    def cancel(real, requests, key, sample):
        if sample is None:
            real(requests, key, sample)

    wrap(patch, intake.OpenRequests, "cancel", cancel)


def a_worker_keeps_a_dead_routers_requests(patch):
    patch.setattr(event_loop.EngineLoop, "_drop_client", lambda engine_loop, client: None)


def a_resume_repeats_a_token(patch):
    def without_the_last(submit):
        can_lose_one = len(submit.prompt) > submit.resume.output_length + 1 > 1
        return replace(submit, prompt=submit.prompt[:-1]) if can_lose_one else submit

    change_resumes(patch, without_the_last)


def a_resume_loses_its_seed(patch):
    change_resumes(patch, lambda each: replace(each, sampling=replace(each.sampling, seed=0)))


def a_resume_loses_the_grammars_state(patch):
    def submit_mask(real, constraint, tokens):
        is_first_mask = len(constraint._request.tokens) == constraint._request.prompt_length
        real(constraint, [] if is_first_mask else tokens)

    wrap(patch, _Constraint, "submit_mask", submit_mask)


def a_resume_loses_its_penalties(patch):
    change_resumes(patch, lambda each: replace(each, sampling=replace(each.sampling, presence_penalty=0.0)))


def a_write_goes_missing(patch):
    change_row(patch, sender_states, "COMPUTING", "PROMPT_COMPUTED", "FLUSHING")


def a_fence_frees_nothing(patch):
    change_row(patch, receiver_states, "QUARANTINED", "CLOSED", "ENDED")


def pages_are_freed_twice(patch):
    def act(real, importer, entry, action):
        if action is receiver_states.Action.FREE:
            importer._scheduler.pool.release(entry.pages)
        real(importer, entry, action)

    wrap(patch, Importer, "_run_action", act)


def a_lost_done_is_not_repeated(patch):
    change_row(patch, sender_states, "CONFIRMING", "TICK", "CONFIRMING")


def reservations_overlook_the_exports_of_their_worker(patch):
    patch.setattr(HandoffAccounting, "oldest_export", lambda accounting: None)
    patch.setattr(scenario, "_ROLE_SWAP_PROBABILITY", 1)


def the_router_forgets_to_lower_a_load(patch):
    patch.setattr(Attempt, "on_prefill_done", lambda attempt, name: None)


def the_prefix_index_ignores_a_missed_cache_update(patch):
    wrap(
        patch,
        WorkerCache,
        "on_cache_news",
        lambda real, cache, news: real(cache, replace(news, serial=cache._serial)),
    )


def the_importer_is_wired_to_one_rank_only(patch):
    wrap(patch, Handoff, "_start_importer", lambda real, handoff, targets: real(handoff, targets[:1]))


def the_router_does_not_reconnect(patch):
    patch.setattr(connections, "_RETRY_S", 1e6)


def the_router_gives_up_early(patch):
    patch.setattr(failover, "CRASHES_BEFORE_ISOLATION", 0)


def a_worker_settles_before_its_steps_have_ended(patch):
    patch.setattr(Scheduler, "steps_in_flight", ())


def poison_is_retried_for_ever(patch):
    patch.setattr(failover, "CRASHES_BEFORE_ISOLATION", 100)


def a_step_that_turned_nan_has_its_pages_cached(patch):
    def publish(scheduler, request):
        request.num_computed_tokens = min(request.num_scheduled_tokens, len(request.tokens))
        scheduler.allocator.cache_full_pages(request)

    patch.setattr(Scheduler, "evict_cached_pages", publish)


def a_span_is_sampled_at_its_upper_bound(patch):
    def processor_inputs(real, batch):
        inputs = real(batch)
        if plan := batch.output.speculation:
            plan.starts = [span.start for span in batch.output.spans[: len(plan.starts)]]
        return inputs

    wrap(patch, ScheduledBatch, "processor_inputs", processor_inputs)


@pytest.mark.parametrize(
    ("plant", "expected_error"),
    [
        (decode_frees_pages_on_a_time_out, "landed on page .* released before a fence"),
        (prefill_takes_an_error_for_a_fence, "released before a fence|pages are held"),
        (the_router_drops_a_cancel, "a cancel was lost"),
        (a_worker_drops_the_cancel_of_a_sample, "a cancel was lost"),
        (a_worker_keeps_a_dead_routers_requests, "that (has|have) gone"),
        (a_resume_repeats_a_token, "wrong token"),
        (a_resume_loses_its_seed, "wrong token"),
        (a_resume_loses_the_grammars_state, "wrong token"),
        (a_resume_loses_its_penalties, "wrong token"),
        (a_write_goes_missing, "wrong (token|pages)"),
        (a_fence_frees_nothing, "pages are held"),
        (pages_are_freed_twice, "freed twice"),
        (a_lost_done_is_not_repeated, "stuck"),
        (reservations_overlook_the_exports_of_their_worker, "stuck"),
        (the_router_forgets_to_lower_a_load, "workers with a load"),
        (the_prefix_index_ignores_a_missed_cache_update, "prefix caches indexed wrongly"),
        (the_importer_is_wired_to_one_rank_only, "wrong (token|pages)|before a fence"),
        (the_router_does_not_reconnect, "stuck.*workers out of use"),
        (the_router_gives_up_early, "an error without an excuse"),
        (a_worker_settles_before_its_steps_have_ended, "settled"),
        (a_span_is_sampled_at_its_upper_bound, "wrong (token|pages|logprobs)"),
        (poison_is_retried_for_ever, "took 4 workers"),
        (a_step_that_turned_nan_has_its_pages_cached, "cached pages that hold NaN"),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, plant, expected_error):
    plant(monkeypatch)
    with pytest.raises((Violation, PageAccountingError), match=expected_error):
        for seed in range(RUNS):
            simulate(seed)


def a_position_is_computed_twice(patch):
    def advance_states(real, batch, checkpoints):
        real(batch, checkpoints)
        batch.output.resampled_spans.clear()

    wrap(patch, ScheduledBatch, "advance_states", advance_states)


def a_checkpoint_is_copied_before_its_step(patch):
    def advance_states(real, batch, checkpoints):
        real(batch, checkpoints)
        output = batch.output
        batch._allocator._pool.retain(source for source, _ in output.checkpoint_copies)
        output.page_copies, output.checkpoint_copies = output.page_copies + output.checkpoint_copies, []

    wrap(patch, ScheduledBatch, "advance_states", advance_states)


def samples_share_one_state(patch):
    patch.setattr(PagePool, "is_shared", lambda pool, page: False)


@pytest.mark.parametrize(
    "plant", [a_position_is_computed_twice, a_checkpoint_is_copied_before_its_step, samples_share_one_state]
)
def test_a_planted_bug_in_the_recurrent_state_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(Violation, match=r"wrong (token|pages|logprobs|embedding)"):
        for seed in range(RUNS_WITH_STATE):
            simulate(seed, has_state=True)


def a_pages_name_lacks_the_next_token(patch):
    patch.setattr("twostroke.engine.kv_cache.prefix_lookup.with_next_token", lambda name, token: name)


def samples_share_a_full_last_page(patch):
    def fork(real, allocator, prompt, sample, is_first):
        real(allocator, prompt, sample, is_first=is_first or prompt.prompt_length % PAGE_SIZE == 0)

    wrap(patch, KvAllocator, "fork", fork)


@pytest.mark.parametrize("plant", [a_pages_name_lacks_the_next_token, samples_share_a_full_last_page])
def test_a_planted_bug_in_the_draft_heads_kv_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(Violation, match="the draft head's KV is wrong"):
        for seed in range(RUNS_WITH_DRAFT_HEAD):
            simulate(seed, has_draft_head=True)


def a_rank_forgets_a_call_that_follows_the_agreed_sizes_at_once(patch):
    def receive(real, agreement, message):
        if not (isinstance(message, Call) and agreement._agreed):
            real(agreement, message)

    wrap(patch, StepAgreement, "receive", receive)


def the_sizes_are_in_the_wrong_order(patch):
    def launch(real, engine, batch):
        batch.output.rank_sizes = batch.output.rank_sizes[::-1]
        real(engine, batch)

    wrap(patch, DpAttentionEngine, "_launch", launch)


def the_router_takes_attention_ranks_for_replicas(patch):
    def sync_replicas(real, cluster, first, info):
        real(cluster, first, replace(info, attn_dp_size=1))

    wrap(patch, connections.Cluster, "_sync_replicas", sync_replicas)


@pytest.mark.parametrize(
    ("plant", "expected_error"),
    [
        (a_rank_forgets_a_call_that_follows_the_agreed_sizes_at_once, "stalled without a fault"),
        (the_sizes_are_in_the_wrong_order, "expects the sizes"),
        (the_router_takes_attention_ranks_for_replicas, "which has lost a rank"),
    ],
)
def test_a_planted_bug_in_dp_attention_is_caught(monkeypatch, plant, expected_error):
    plant(monkeypatch)
    with pytest.raises(Violation, match=expected_error):
        for seed in range(RUNS):
            simulate(seed, has_dp_attention=True)


def test_a_failure_prints_the_command_that_replays_it(monkeypatch, capsys):
    a_write_goes_missing(monkeypatch)
    assert main(["--runs", "2", "--first-seed", "40"]) == 1
    expected_error, command, *_ = capsys.readouterr().out.splitlines()
    assert expected_error.startswith("seed 40 failed: Violation: wrong")
    assert main(command.removeprefix(f"  {COMMAND}").split()) == 1
    trace = capsys.readouterr().out
    assert "Submit(" in trace and trace.endswith(expected_error.partition("Violation: ")[2] + "\n")
