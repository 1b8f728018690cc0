"""Tests pdmux: which executor and how many SMs each step gets, and that no output changes."""

import json
from collections import deque

import pytest
import torch

from support.harness.real_engine import LocalEngine
from support.harness.simulated_engine import simulated_engine
from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import generate_together, greedy, stream, wait_until_empty
from support.servers.processes import start, wait_until
from support.simulation.model import expected_tokens
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.up.settings import UpSettings
from twostroke.engine.pdmux.decode_costs import DecodeCosts, DecodeLoad
from twostroke.engine.pdmux.engine import PdmuxEngine, SmPartition
from twostroke.engine.pdmux.green_contexts import stream_pairs
from twostroke.engine.request import Request
from twostroke.engine.scheduler.config import PDMUX_PREFILL_TOKENS
from twostroke.engine.scheduler.output import SchedulerOutput, TokenSpan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DECODE_SMS = (24, 32, 48, 64, 132)
PREFILL_STEP_S = 0.1


class Device:
    """A fake model on a virtual clock. A decode step takes `cost` divided by its number of SMs."""

    def __init__(self, cost, chunk_tokens=8):
        self.cost, self.now, self.steps = cost, 0.0, []
        self.in_flight = {"decode": deque(), "prefill": deque()}  # the partition of each step
        limits = {"chunk_tokens": chunk_tokens, "itl_target_s": 0.025, "weight_tokens": 3600}
        plain = simulated_engine(4096, lambda: self.now, **limits)
        self.model, self.scheduler = plain.executor, plain.scheduler
        partitions = [
            SmPartition(n, TimedExecutor(self, "decode", n), TimedExecutor(self, "prefill", n))
            for n in DECODE_SMS
        ]
        self.engine = PdmuxEngine(self.scheduler, partitions, lambda: self.now)

    def add(self, prompt, count):
        self.scheduler.add(request := Request("r", list(prompt), Sampling(count)))
        return request

    def run(self, duration_s):
        """Runs for this long, and returns the partition (by decode's SMs) of each decode and each prefill
        step.
        """
        self.steps, end = [], self.now + duration_s
        while self.now < end:
            self.now += 0 if self.engine.advance() else 0.0005
        return [[n for phase, n in self.steps if phase == wanted] for wanted in ("decode", "prefill")]


class TimedExecutor:
    needs_polling = True

    def __init__(self, device, phase, num_sms):
        self.device, self.phase, self.num_sms = device, phase, num_sms

    def forward(self, batch, track_completion):
        self.device.steps.append((self.phase, self.num_sms))
        self.device.in_flight[self.phase].append(self.num_sms)
        if self.phase == "decode":  # It may not take SMs that a prefill step has been given.
            assert self.num_sms <= min(self.device.in_flight["prefill"], default=132)

    def sample(self, batch, inputs):
        duration_s = PREFILL_STEP_S if self.phase == "prefill" else self.device.cost / self.num_sms
        self.batch, self.ends_at = batch, self.device.now + duration_s

    def layer_slices_done(self):
        return 0

    def result(self):
        if self.device.now < self.ends_at:
            return None
        self.device.in_flight[self.phase].popleft()
        self.device.model.forward(self.batch, track_completion=False)
        return self.device.model.result()


def test_a_phase_that_is_alone_has_the_whole_device():
    device = Device(cost=0.5)
    request = device.add(range(40), 30)
    decode_sms, prefill_sms = device.run(2)
    assert (decode_sms, prefill_sms) == ([132] * 29, [132] * 5)
    assert request.tokens[40:] == expected_tokens(list(range(40)), request.sampling)


def test_prompts_that_will_not_decode_keep_the_whole_device():
    device = Device(cost=0.5)
    for first in range(4):
        device.add([first] * 8, 1)
    assert device.run(1) == [[], [132] * 4]


def test_the_step_after_a_prompts_last_chunk_leaves_sms_for_its_decode():
    device = Device(cost=0.5)
    device.add([1] * 8, 30)
    device.add([2] * 16, 30)
    decode_sms, prefill_sms = device.run(0.15)
    assert prefill_sms == [132, 24, 24] and set(decode_sms) == {24}


def test_decode_gets_the_fewest_sms_that_meet_the_itl_target():
    device = Device(cost=0.5)
    request = device.add([1], 2000)
    device.add(range(4000), 1)
    for cost, expected in [(0.4, 24), (0.9, 48), (0.65, 32), (5.0, 64), (0.4, 24)]:
        device.cost = cost
        device.run(1.5)
        known = len(request.tokens)
        decode_sms, prefill_sms = device.run(1)
        assert set(decode_sms) == set(prefill_sms) == {expected}
        assert len(request.tokens) - known >= min(1 / 0.025, 0.9 * expected / cost)
        assert len(prefill_sms) >= 0.9 / PREFILL_STEP_S


def test_a_partition_that_met_the_target_is_used_again_after_a_pause():
    """On the whole device a step is bound by memory, and so says little about a part of it."""
    device = Device(cost=0.4)
    device.add([1], 2000)
    device.add(range(200), 1)
    device.run(2.6)
    device.cost = 1.4
    assert set(device.run(0.3)[0]) == {132}
    device.cost = 0.4
    device.add(range(300, 500), 1)
    assert set(device.run(1)[1]) == {24}


def test_a_partitions_measured_cost_is_scaled_to_the_current_context_lengths():
    device = Device(cost=0.4, chunk_tokens=8192)
    device.add([1], 2000)
    device.run(0.05)
    device.add(range(9000), 1)
    assert set(device.run(0.7)[1]) == {24}
    device.add([2] * 1700, 500)  # with the weights, a step now reads 1.46 times as much
    assert device.run(0.05)[1] == [32]


def test_one_slow_decode_step_does_not_take_sms_from_prefill():
    device = Device(cost=0.4)
    device.add([1], 2000)
    device.add(range(4000), 1)
    device.run(1.5)
    device.cost = 1.0
    device.run(0.02)
    device.cost = 0.4
    assert set(device.run(1)[1]) == {24}


def test_a_second_token_waits_for_little_more_than_one_step_that_lacks_it():
    device, step_s = Device(cost=0.48), 0.02
    device.add([1], 2000)
    device.add(range(80), 1)
    device.run(0.5)
    requests, times = [device.add([2 + index] * (8 + index), 2) for index in range(6)], {}
    device.add(range(100, 200), 1)
    while not all(request.finished for request in requests):
        device.run(0.0004)
        for request in requests:
            times.setdefault((request, len(request.tokens) - request.prompt_length), device.now)
    gaps_s = [times[request, 2] - times[request, 1] for request in requests]
    assert max(gaps_s) < 2 * step_s + 0.006 and min(gaps_s) < 2 * step_s


def test_a_larger_bucket_of_requests_is_expected_to_be_slower_until_it_has_been_measured():
    costs, full, one_more = DecodeCosts([32, 40, 132]), DecodeLoad(64, 1000), DecodeLoad(65, 1000)
    assert costs.longest_s(0, full) == costs.shortest_s(0, full) == 0
    for _ in range(2):
        costs.record(0, full, 0.020)
    assert costs.longest_s(0, full) == pytest.approx(0.020)
    assert costs.longest_s(0, one_more) > 0.025 > costs.longest_s(1, one_more)
    for _ in range(2):
        costs.record(1, one_more, 0.0168)
    assert costs.longest_s(0, one_more) == pytest.approx(0.021)


@pytest.mark.parametrize(("has_decode", "steps"), [(False, 1), (True, 3)])
def test_while_a_request_decodes_a_prefill_step_fits_a_graph(has_decode, steps):
    device = Device(cost=0.4, chunk_tokens=8192)
    if has_decode:
        device.add([1], 90)
        device.run(0.05)
    device.add(range(2 * PDMUX_PREFILL_TOKENS + 2), 1)
    assert len(device.run(1)[1]) == steps


def test_the_end_of_a_prefill_step_does_not_shorten_the_reported_itl():
    device = Device(cost=5.0)
    device.add([1], 2000)
    device.add(range(4000), 1)
    device.run(1)
    gaps = device.scheduler.stats.timings.token_gaps_s
    count, total_s = sum(gaps.counts), gaps.total
    device.run(2)
    assert (gaps.total - total_s) / (sum(gaps.counts) - count) == pytest.approx(5.0 / 64, rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_equal_transformers_through_chunks_the_cache_and_retraction(tiny_model, device):
    path, prompts = tiny_model("qwen3"), random_prompts(1, 15, 16, 17, 51, 130, 333)
    limits = {"max_total_tokens": 400, "chunked_prefill_size": 50, "num_reserved_decode_tokens": 0}
    engine = LocalEngine(path, device=device, enable_pdmux=True, **limits)
    assert isinstance(engine.engine, PdmuxEngine) and bool(engine.loaded.sm_partitions) == (device == "cuda")
    prompts += random_prompts(*[40] * 8, seed=1)
    expected = [reference_tokens(path, prompt, 40) for prompt in prompts]
    assert engine.generate(prompts, 40) == engine.generate(prompts[::-1], 40)[::-1] == expected
    assert engine.stats.prompt_tokens_cached_total and engine.stats.num_retractions_total

    penalised = [Sampling(30, 1.0, top_k=20, seed=n, frequency_penalty=0.5) for n in range(len(prompts))]
    assert engine.generate(prompts, penalised) == LocalEngine(path, device=device).generate(
        prompts, penalised
    )


@pytest.mark.parametrize("device", DEVICES)
def test_serve_prefills_new_requests_while_another_decodes(tiny_model, device):
    path, prompts = tiny_model("qwen3"), random_prompts(17, 100, 333)
    flags = ("--device", device, "--chunked-prefill-size", 50, "--max-total-tokens", 4096)
    with start("serve", "--model", path, "--enable-pdmux", *flags) as server:
        server.wait_ready()
        with stream(server, [1, 2, 3], 1000) as events:
            next(events)
            answers = generate_together(server, prompts, 30)
        assert answers == [reference_tokens(path, prompt, 30) for prompt in prompts]
        schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
        grammar = json.dumps(schema | {"additionalProperties": False})
        _, samples = server.post(
            "/generate", greedy(prompts[1], 200, n=2, json_schema=grammar, ignore_eos=False)
        )
        assert [json.loads(sample["text"]) for sample in samples] == [{"a": 7}] * 2
        wait_until_empty(server)


@pytest.mark.parametrize(
    ("kind", "own", "engine", "reason"),
    [
        (WorkerSettings, {}, {"tp_size": 2}, "--tp-size 2"),
        (WorkerSettings, {"disaggregation_mode": "decode"}, {}, "unlike a decode worker"),
        (UpSettings, {"decode": 1}, {}, "cannot go with --decode"),
    ],
)
def test_settings_that_conflict_with_pdmux_are_refused(kind, own, engine, reason):
    with pytest.raises(SetupError, match=reason):
        kind(engine=EngineSettings(model_path="m", enable_pdmux=True, **engine), **own)


@pytest.mark.gpu
def test_the_streams_of_a_pair_run_on_disjoint_sms_also_in_graphs():
    from support.gpu.sm_ids import sms_used

    *pairs, whole = stream_pairs(torch.device("cuda", 0))
    decode_sets = [sms_used(pair.decode, False) for pair in pairs]
    assert all(map(set.issubset, decode_sets, decode_sets[1:]))  # A change of partition relies on that.
    for count, rest, first, second, _ in pairs:
        for in_graph in (False, True):
            ours, theirs = (sms_used(each, in_graph) for each in (first, second))
            assert len(ours) == count and len(theirs) == rest and not ours & theirs
        assert count + rest == whole.decode_sms


@pytest.mark.gpu
def test_a_prefill_step_waits_for_a_decode_step_that_uses_its_sms(tiny_model):
    loaded = LocalEngine(tiny_model("qwen3"), device="cuda", enable_pdmux=True).loaded
    decode, prefill, row = (
        loaded.sm_partitions[-1].decode,
        loaded.sm_partitions[0].prefill,
        loaded.runner.max_running,
    )
    with torch.cuda.stream(decode._stream):
        torch.cuda._sleep(200_000_000)
    decode.forward(SchedulerOutput([TokenSpan(row, 0, [1], None)]), track_completion=True)
    prefill.forward(SchedulerOutput([TokenSpan(row, 0, [1, 2], None)]), track_completion=True)
    wait_until(prefill.forward_done)
    assert decode.forward_done()
