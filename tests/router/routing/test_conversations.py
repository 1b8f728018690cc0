"""Measures the prefill that `cache_aware` saves, in a simulation of the real router and workers."""

from dataclasses import replace
from random import Random

import pytest

from support.simulation.client import Client
from support.simulation.model import expected_tokens
from support.simulation.router import CheckedRouter
from support.simulation.worker import Fleet
from support.simulation.world import FaultyWorld
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.router import RouterSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.deploy.simulator.model import PAGE_SIZE, VOCAB_SIZE, stand_in_specs
from twostroke.deploy.simulator.worker import WorkerSpec
from twostroke.engine.scheduler.config import SchedulerConfig

ROLES = ("prefill", "decode")
ANSWER = Sampling(4)


class Cluster:
    """Four workers of each role, and no faults. Every token is checked."""

    def __init__(self, pages=2048, step_s=0.01, itl_target_s=0.025, local_prefill_tokens=0, **settings):
        limits = SchedulerConfig(
            stand_in_specs(),
            pages * PAGE_SIZE,
            max_running=64,
            chunk_tokens=64,
            growth_tokens=0,
            itl_target_s=itl_target_s,
        )
        engine = EngineSettings(model_path="stand-in")
        plans = [
            WorkerSpec(
                f"{role}-{n}", role, pages, limits, WorkerSettings(engine=engine, disaggregation_mode=role)
            )
            for role in ROLES
            for n in range(4)
        ]
        self.world = world = FaultyWorld(0)
        world.scenario = replace(
            world.scenario,
            workers=plans,
            router_settings=RouterSettings(
                disable_retries=True, local_prefill_tokens=local_prefill_tokens, **settings
            ),
            step_s=step_s,
            message_s=0.0005,
            write_s=0.0003,
        )
        Fleet(world)
        self.router = CheckedRouter(world, "router")
        self.random = Random(1)
        world.run(1)

    def tokens(self, count):
        return self.random.choices(range(VOCAB_SIZE), k=count)

    def ask(self, prompt, sampling=ANSWER):
        request = Submit(f"r{self.random.getrandbits(64)}", prompt, sampling)
        client = Client(self.router, request, may_fail=False)
        client.submit()
        return client

    def converse(self, conversations, at_once):
        """The next turn is that of any conversation which is not waiting for an answer."""
        system = self.tokens(16)
        resting, asking = [(system, 8)] * conversations, {}
        while resting or asking:
            while resting and len(asking) < at_once:
                history, turns = resting.pop(self.random.randrange(len(resting)))
                asking[self.ask(history + self.tokens(self.random.randint(8, 40)))] = turns - 1
            self.world.run(0.01)
            for client in [client for client in asking if not client.is_open]:
                if turns := asking.pop(client):
                    prompt = client.request.prompt
                    resting.append((prompt + expected_tokens(prompt, ANSWER), turns))

    def figures(self, role, name):
        workers = self.world.workers_by_host.values()
        return [getattr(each.scheduler.stats, name) for each in workers if each.spec.role == role]

    def total(self, role, name):
        return sum(self.figures(role, name))


@pytest.mark.parametrize("at_once", [1, 32])
def test_shuffled_conversations_cost_at_most_half_the_prompt_tokens_of_round_robin(at_once):
    aware, blind = Cluster(), Cluster(policy="round_robin")
    for cluster in (aware, blind):
        cluster.converse(32, at_once)
    for role, name in ("prefill", "prompt_tokens_computed_total"), ("decode", "kv_transfer_bytes_total"):
        assert aware.total(role, name) <= 0.4 * blind.total(role, name)
        assert all(aware.figures(role, "generation_tokens_total"))
    assert aware.total("decode", "prompt_tokens_computed_total") == 0


@pytest.mark.parametrize("at_once", [1, 16, 64])
def test_a_hot_prefix_does_not_pile_onto_one_worker(at_once):
    cluster = Cluster()
    prefix = cluster.tokens(200)
    for count in [1] + [at_once] * (64 // at_once):
        clients = [cluster.ask(prefix + cluster.tokens(5)) for _ in range(count)]
        while any(client.is_open for client in clients):
            cluster.world.run(0.01)
    for role in ROLES:
        served = cluster.figures(role, "generation_tokens_total")
        assert min(served) > 0 and max(served) <= 0.4 * sum(served)


def test_popular_prefixes_stay_apart_where_no_cache_could_hold_them_all():
    cluster = Cluster(pages=4 * 16 // PAGE_SIZE)
    prefixes = [cluster.tokens(16) for _ in range(8)]
    for _ in range(2):
        before = cluster.total("prefill", "prompt_tokens_cached_total")
        for prefix in cluster.random.choices(prefixes, k=200):
            client = cluster.ask(prefix + cluster.tokens(1))
            while client.is_open:
                cluster.world.run(0.01)
    assert cluster.total("prefill", "prompt_tokens_cached_total") - before >= 0.75 * 200 * 16


def test_later_chat_turns_are_prefilled_on_decode_and_only_first_ones_are_handed_off():
    cluster = Cluster(itl_target_s=0.1, local_prefill_tokens=48)
    for _ in range(4):  # each decode worker learns that it has time to spare
        cluster.ask(cluster.tokens(49), Sampling(10))
    cluster.world.run(1)
    cluster.converse(8, 2)
    assert cluster.router.dispatcher.attempts.num_local_prefills >= 8 * 7
    assert cluster.total("decode", "prompt_tokens_computed_total") <= 48 * 8 * 8
    assert cluster.router.dispatcher.attempts.num_unsplit == 0


@pytest.mark.parametrize("step_s", [0.003, 0.1])
def test_by_default_a_short_prompt_on_a_busy_decode_worker_has_about_the_ttft_of_a_hand_off(step_s):
    waits_s, local_prefills = [], []
    for cluster in Cluster(step_s=step_s), Cluster(step_s=step_s, local_prefill_tokens=None):
        world, attempts = cluster.world, cluster.router.dispatcher.attempts
        for _ in range(4):
            cluster.ask(cluster.tokens(5), Sampling(400))
        world.run(0.6 + 10 * step_s)
        began, before, client = (
            world.now,
            attempts.num_local_prefills,
            cluster.ask(cluster.tokens(128), Sampling(1)),
        )
        while client.is_open:
            world.run(step_s / 10)
        waits_s.append(world.now - began)
        local_prefills.append((before, attempts.num_local_prefills - before))
    assert local_prefills == [(0, 0), (4, step_s < 0.025)]
    assert waits_s[1] < 2 * waits_s[0]


def test_the_index_follows_evictions_and_a_restart():
    cluster = Cluster(pages=96)
    for victim in ("prefill-0", "decode-0"):
        cluster.converse(4, 2)
        cluster.world.workers_by_host[victim].kill()
        cluster.world.run(cluster.world.faults_end_at + 1 - cluster.world.now)
        assert not any(cluster.router.leftovers().values())
        assert 0 < cluster.router.dispatcher.placer.index.pages <= 7 * 96
