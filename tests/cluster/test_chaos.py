"""No request is lost on a fleet under load. `python -m tests.support.chaos` is the long run."""

import contextlib

import pytest

from support.chaos.faults import Fault
from support.chaos.fleet import DECODES, PAGE_BYTES, Fleet, write_wide_model
from support.chaos.trial import Trial
from support.clusters import CPU, SPLIT, generate, info_of
from support.processes import read_samples, wait_until
from support.tiny_models import random_prompts

pytestmark = pytest.mark.system  # network namespaces

RECEIVED = "twostroke_kv_transfer_bytes_total"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(write_wide_model(tmp_path_factory.mktemp("wide")), "tcp", *CPU) as fleet:
        assert info_of(fleet.workers["decode 0"].server)["kv_page_bytes"] == PAGE_BYTES
        yield fleet


@pytest.fixture
def trial(fleet, request):
    with contextlib.closing(Trial(fleet, request.node.name, requests_per_fault=20)) as trial:
        yield trial


def moves(fleet, cause):
    return read_samples(fleet.router.url, "twostroke_retries_total")[f'cause="{cause}"']


@pytest.fixture
def with_local_prefill(fleet):
    fleet.route()
    yield
    fleet.route(*SPLIT)


def test_no_answer_changes_while_workers_are_killed_frozen_and_cut_off(with_local_prefill, fleet, trial):
    trial.inflict(Fault("kill", ("decode 0",), in_transfer=True))
    trial.inflict(Fault("long freeze", ("prefill 0",), in_transfer=True))
    trial.inflict(Fault("brief cut", ("prefill 1", "decode 1"), 0.5, in_transfer=True))
    trial.inflict(Fault("brief freeze", ("decode 1",), 0.5))
    trial.wait_for_workers()
    trial.finish()
    assert moves(fleet, "worker_lost") >= 2 and fleet.router.metric("twostroke_local_prefills_total")


def test_a_rolling_restart_fails_no_request(fleet, trial):
    lost = moves(fleet, "worker_lost")
    for name in ("prefill 0", "decode 0", "prefill 1", "decode 1"):  # each waits for its role's other worker
        trial.inflict(Fault("restart", (name,)))
    trial.wait_for_workers()
    trial.finish()
    assert moves(fleet, "worker_lost") == lost


def test_decode_keeps_serving_when_a_prefill_host_vanishes_during_a_transfer(fleet, trial):
    """It comes last, as the host never returns."""
    trial.inflict(Fault("vanish", ("prefill 0",), in_transfer=True))
    trial.finish(("prefill 1", *DECODES))
    seeds = iter(range(1000))
    for decode in (fleet.workers[name].server for name in DECODES):

        def has_taken_pages(decode=decode):
            before, (prompt,) = decode.metric(RECEIVED), random_prompts(40, seed=next(seeds))
            assert generate(fleet.router, prompt, 5) == generate(fleet.single, prompt, 5)
            return decode.metric(RECEIVED) > before

        wait_until(has_taken_pages)
    assert fleet.router.readiness == "ready"
