"""Two phases on one device: which lane and which processors each step gets, and that no answer changes."""

import json

import pytest
import torch

from support.clusters import generate_together, greedy, stream, wait_until_empty
from support.engines import LocalEngine
from support.processes import start
from support.simulation.model import expected_tokens
from support.stand_ins import stand_in_engine
from support.tiny_models import random_prompts, reference_tokens
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.deploy.up.settings import UpSettings
from twostroke.engine.pdmux.engine import PdmuxEngine, SmPartition
from twostroke.engine.pdmux.green_contexts import stream_pairs
from twostroke.engine.request import Request
from twostroke.engine.scheduler.config import PDMUX_PREFILL_TOKENS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROCESSORS = (24, 32, 48, 64, 132)
PROMPT_STEP_S = 0.1


class Device:
    """A stand-in model on a virtual clock. A step of streams takes `cost` over its processors."""

    def __init__(self, cost, chunk_tokens=8):
        self.cost, self.now, self.steps = cost, 0.0, []
        limits = {"chunk_tokens": chunk_tokens, "itl_target_s": 0.025, "weight_tokens": 3600}
        plain = stand_in_engine(4096, lambda: self.now, **limits)
        self.model, self.scheduler = plain.executor, plain.scheduler
        splits = [
            SmPartition(n, TimedLane(self, "streams", n), TimedLane(self, "prompts", n)) for n in PROCESSORS
        ]
        self.engine = PdmuxEngine(self.scheduler, splits, lambda: self.now)

    def add(self, prompt, count):
        self.scheduler.add(request := Request("r", list(prompt), Sampling(count)))
        return request

    def run(self, duration_s):
        """Returns the splits in which each phase has run meanwhile."""
        self.steps, end = [], self.now + duration_s
        while self.now < end:
            self.now += 0 if self.engine.turn() else 0.0005
        return [[n for phase, n in self.steps if phase == wanted] for wanted in ("streams", "prompts")]


class TimedLane:
    needs_polling = True

    def __init__(self, device, phase, num_sms):
        self.device, self.phase, self.num_sms = device, phase, num_sms

    def forward(self, plan, watched):
        self.device.steps.append((self.phase, self.num_sms))

    def sample(self, plan, choices):
        duration_s = PROMPT_STEP_S if self.phase == "prompts" else self.device.cost / self.num_sms
        self.plan, self.ends_at = plan, self.device.now + duration_s

    def blocks_done(self):
        return 0

    def result(self):
        if self.device.now < self.ends_at:
            return None
        self.device.model.forward(self.plan, watched=False)
        return self.device.model.result()


def test_a_phase_that_is_alone_has_the_whole_device():
    device = Device(cost=0.5)
    request = device.add(range(40), 30)
    streams, prompts = device.run(2)
    assert (streams, prompts) == ([132] * 29, [132] * 5)
    assert request.tokens[40:] == expected_tokens(list(range(40)), request.sampling)


def test_prompts_that_will_not_decode_keep_the_whole_device():
    device = Device(cost=0.5)
    for first in range(4):
        device.add([first] * 8, 1)
    assert device.run(1) == [[], [132] * 4]


def test_the_step_after_a_prompts_last_leaves_room_for_its_stream():
    device = Device(cost=0.5)
    device.add([1] * 8, 30)
    device.add([2] * 16, 30)
    streams, prompts = device.run(0.15)
    assert prompts == [132, 24, 24] and set(streams) == {24}


def test_streams_get_the_fewest_processors_that_keep_the_gap_target():
    device = Device(cost=0.5)
    request = device.add([1], 2000)
    device.add(range(4000), 1)
    for cost, expected in [(0.4, 24), (0.9, 48), (0.65, 32), (5.0, 64), (0.4, 24)]:
        device.cost = cost
        device.run(1.5)
        known = len(request.tokens)
        streams, prompts = device.run(1)
        assert set(streams) == set(prompts) == {expected}
        assert len(request.tokens) - known >= min(1 / 0.025, 0.9 * expected / cost)
        assert len(prompts) >= 0.9 / PROMPT_STEP_S


def test_a_split_that_has_kept_the_target_is_taken_again_after_a_pause():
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


def test_what_a_split_has_shown_is_scaled_to_the_contexts_of_the_moment():
    device = Device(cost=0.4, chunk_tokens=8192)
    device.add([1], 2000)
    device.run(0.05)
    device.add(range(9000), 1)
    assert set(device.run(0.7)[1]) == {24}
    device.add([2] * 1700, 500)  # with the weights, a step now reads 1.46 times as much
    assert device.run(0.05)[1] == [32]


def test_one_slow_step_does_not_take_processors_from_prompts():
    device = Device(cost=0.4)
    device.add([1], 2000)
    device.add(range(4000), 1)
    device.run(1.5)
    device.cost = 1.0
    device.run(0.02)
    device.cost = 0.4
    assert set(device.run(1)[1]) == {24}


@pytest.mark.parametrize(("has_stream", "steps"), [(False, 1), (True, 3)])
def test_beside_a_stream_a_step_of_prompts_is_no_longer_than_a_graph(has_stream, steps):
    device = Device(cost=0.4, chunk_tokens=8192)
    if has_stream:
        device.add([1], 90)
        device.run(0.05)
    device.add(range(2 * PDMUX_PREFILL_TOKENS + 2), 1)
    assert len(device.run(1)[1]) == steps


def test_the_end_of_a_step_of_prompts_does_not_shorten_the_gap_that_is_reported():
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

    shaped = [Sampling(30, 1.0, top_k=20, seed=n, frequency_penalty=0.5) for n in range(len(prompts))]
    assert engine.generate(prompts, shaped) == LocalEngine(path, device=device).generate(prompts, shaped)


@pytest.mark.parametrize("device", DEVICES)
def test_serve_answers_prompts_beside_a_stream(tiny_model, device):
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
        (WorkerSettings, {"disaggregation_mode": "decode"}, {}, "not a decode worker"),
        (UpSettings, {"decode": 1}, {}, "cannot go with --decode"),
    ],
)
def test_what_cannot_share_a_device_is_refused(kind, own, engine, reason):
    with pytest.raises(SetupError, match=reason):
        kind(engine=EngineSettings(model_path="m", enable_pdmux=True, **engine), **own)


@pytest.mark.gpu
def test_the_streams_of_a_pair_run_on_disjoint_processors_also_in_graphs():
    from support.sm_ids import sms_used

    *pairs, whole = stream_pairs(torch.device("cuda", 0))
    for count, first, second in pairs:
        for in_graph in (False, True):
            ours, theirs = (sms_used(each, in_graph) for each in (first, second))
            assert len(ours) == count and len(theirs) == whole.decode_sms - count and not ours & theirs
