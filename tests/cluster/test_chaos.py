"""A 2P2D cluster under load loses no request while its workers are killed, frozen and partitioned.

These tests inject a few chosen faults. `python -m tests.support.chaos` injects many random ones.
"""

import contextlib

import pytest

from support.chaos.cluster import DECODES, PAGE_BYTES, ChaosCluster, write_wide_model
from support.chaos.faults import Fault
from support.chaos.runner import ChaosRun
from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, SPLIT, generate, info_of
from support.servers.processes import read_samples, wait_until

pytestmark = pytest.mark.system  # network namespaces

RECEIVED = "twostroke_kv_transfer_bytes_total"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ChaosCluster(write_wide_model(tmp_path_factory.mktemp("wide")), "tcp", *CPU) as cluster:
        assert info_of(cluster.workers["decode 0"].server)["kv_page_bytes"] == PAGE_BYTES
        yield cluster


@pytest.fixture
def chaos(cluster, request):
    with contextlib.closing(ChaosRun(cluster, request.node.name, requests_per_fault=20)) as chaos:
        yield chaos


def retries(cluster, cause):
    """Returns how many requests the router has retried for this cause."""
    return read_samples(cluster.router.url, "twostroke_retries_total")[f'cause="{cause}"']


@pytest.fixture
def with_local_prefill(cluster):
    cluster.route()
    yield
    cluster.route(*SPLIT)


def test_no_answer_changes_while_workers_are_killed_frozen_and_cut_off(with_local_prefill, cluster, chaos):
    chaos.inject(Fault("kill", ("decode 0",), in_transfer=True))
    chaos.inject(Fault("long freeze", ("prefill 0",), in_transfer=True))
    chaos.inject(Fault("brief cut", ("prefill 1", "decode 1"), 0.5, in_transfer=True))
    chaos.inject(Fault("brief freeze", ("decode 1",), 0.5))
    chaos.wait_for_workers()
    chaos.finish()
    assert retries(cluster, "worker_lost") >= 2 and cluster.router.metric("twostroke_local_prefills_total")


def test_a_rolling_restart_fails_no_request(cluster, chaos):
    lost = retries(cluster, "worker_lost")
    for name in ("prefill 0", "decode 0", "prefill 1", "decode 1"):  # each waits for its role's other worker
        chaos.inject(Fault("restart", (name,)))
    chaos.wait_for_workers()
    chaos.finish()
    assert retries(cluster, "worker_lost") == lost


def test_decode_keeps_serving_when_a_prefill_host_vanishes_during_a_transfer(cluster, chaos):
    """This test must come last, because the host never returns."""
    chaos.inject(Fault("vanish", ("prefill 0",), in_transfer=True))
    chaos.finish(("prefill 1", *DECODES))
    seeds = iter(range(1000))
    for decode in (cluster.workers[name].server for name in DECODES):

        def has_received_pages(decode=decode):
            before, (prompt,) = decode.metric(RECEIVED), random_prompts(40, seed=next(seeds))
            assert generate(cluster.router, prompt, 5) == generate(cluster.single, prompt, 5)
            return decode.metric(RECEIVED) > before

        wait_until(has_received_pages)
    assert cluster.router.readiness == "ready"
