"""`plan --measure` finds the step times of a simulated cluster, in which they are known exactly."""

import asyncio
import itertools
import json
import selectors
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from support.servers.fake_engine import worker_info
from support.simulation.worker import open_requests
from twostroke.common.errors import SetupError
from twostroke.deploy.bench.results import Trace
from twostroke.deploy.bench.workload import Arrival
from twostroke.deploy.plan import probe
from twostroke.deploy.plan.fit import fit
from twostroke.deploy.plan.prediction import Layout, ProfiledCluster
from twostroke.deploy.plan.profile import Profile, Sharing

TRUE = Profile(
    prompt_steps=[(128, 6.0), (512, 11.5), (2048, 46.0)],
    decode_steps=[(1, 6.0), (16, 6.5)],
    prompt_attention_ns=1,
    decode_attention_ns=60,
    overhead_ms=9,
    handoff_ms=4,
    sharing=Sharing(2.1, [2.4], prefill_wait_ms=3),
    kv_bytes_per_token=1,
    max_total_tokens=40_000,
    max_running_requests=16,
)


def measure(true, monkeypatch):
    """Runs the probe in the cluster's own time, with the router's dispatcher in place of HTTP."""
    cluster = ProfiledCluster(true, Layout(1, 1, is_shared=true.sharing is not None))
    world, numbers = cluster.world, itertools.count()

    class Idling(selectors.DefaultSelector):
        def select(self, timeout=None):
            if timeout != 0:
                world.run(0.0005)
            return []

    async def stream_request(session, url, body, started_s):
        asked, number, trace = json.loads(body), next(numbers), Trace(started_s)
        cluster.submit(number, Arrival(0, len(asked["prompt"]), asked["max_tokens"]), trace)
        try:
            while not 0 < trace.ended_s <= world.now:
                await asyncio.sleep(0.0005 if asked["stream"] else 1)
        finally:
            cluster.dispatcher.cancel(str(number))
        return trace

    async def get(session, url):
        if url.endswith("/server_info"):
            limits = {"context_length": 4200, "max_total_num_tokens": 40_000, "max_running_requests": 16}
            pair = {role: [worker_info(role, page_size=16, **limits)] for role in ("prefill", "decode")}
            return msgspec.json.encode(
                pair | {"workers_count": 2, "local_prefill_tokens": true.local_prefill_tokens}
            )
        counts = [
            (len(each.scheduler.running), len({r.request_id for r in open_requests(each)}))
            for each in world.workers_by_host.values()
        ]
        return json.dumps(
            [{"num_running_reqs": n, "num_waiting_reqs": max(0, every - n)} for n, every in counts]
        )

    def virtual_loop():
        loop = asyncio.SelectorEventLoop(Idling())
        loop.time = world.clock
        return loop

    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=world.clock, monotonic=world.clock))
    monkeypatch.setattr(probe, "stream_request", stream_request)
    monkeypatch.setattr(probe, "_get", get)
    with asyncio.Runner(loop_factory=virtual_loop) as runner:
        return fit(runner.run(probe.measure_timings("", lambda _: None)))


@pytest.mark.parametrize(("local_tokens", "sharing"), [(128, TRUE.sharing), (0, None)])
def test_the_probe_finds_the_true_profile(monkeypatch, local_tokens, sharing):
    true = replace(TRUE, local_prefill_tokens=local_tokens, sharing=sharing)
    found, near = measure(true, monkeypatch), partial(pytest.approx, rel=0.03)
    for step in (
        (1, 100, 0, 0),
        (12, 20_000, 0, 0),
        (0, 0, 4000, 8e6),
        (0, 0, 64, 2000),
        (8, 9000, 256, 1e5),
    ):
        assert found.step_s(*step) == near(true.step_s(*step))
    assert (found.overhead_s(2000), found.local_prefill_tokens) == (near(0.009), local_tokens)
    assert found.handoff_ms == near(4 * bool(local_tokens))
    if sharing:
        assert [found.sharing.prefill, *found.sharing.decode] == near([2.1] + [2.4] * 10)
        assert found.sharing.prefill_wait_ms == near(3)
    else:
        assert found.sharing is None


def test_a_router_that_would_hand_off_none_of_the_prompts_is_refused(monkeypatch):
    with pytest.raises(SetupError, match="--local-prefill-tokens is 2048"):
        measure(replace(TRUE, local_prefill_tokens=2048), monkeypatch)
