"""Tests `plan --compare-devices`, and `plan` for workers with DP attention."""

import json
import statistics
from dataclasses import astuple
from pathlib import Path

import pytest
from msgspec.structs import replace

from twostroke.common.config.engine import EngineSettings
from twostroke.common.errors import SetupError
from twostroke.deploy.bench.settings import Lengths
from twostroke.deploy.bench.workload import Arrival, draw_arrivals
from twostroke.deploy.cli.main import parse
from twostroke.deploy.plan import traffic
from twostroke.deploy.plan.command import run_command
from twostroke.deploy.plan.dp_attention import DpAttention, StepWork
from twostroke.deploy.plan.prediction import Layout, predict
from twostroke.deploy.plan.profile import Profile, profile_text
from twostroke.deploy.plan.sizing import Load
from twostroke.deploy.plan.workload import Workload, mean_load
from twostroke.deploy.process.model_probe import find_moe_sizes
from twostroke.deploy.process.parent import MoeSizes

# A decode step takes 10 ms, and a prefill takes 1 ms for every 10 tokens.
PROFILE = Profile(
    prompt_steps=[(100, 10.0), (1000, 100.0)],
    decode_steps=[(1, 10.0), (100, 10.0)],
    prompt_attention_ns=0,
    decode_attention_ns=0,
    kv_bytes_per_token=100_000,
    max_total_tokens=16_000,
    max_running_requests=16,
)
# Every token uses every expert, so the experts take half of every step.
MODEL = MoeSizes(10**9, 10**9, num_layers=10, num_experts=2, top_k=2, token_bytes=1000, kv_share=1.0)


def four_ranks(has_all_to_all=False, bytes_per_s=1e18, latency_s=0.0):
    return DpAttention(PROFILE, MODEL, 4, has_all_to_all, bytes_per_s, latency_s)


@pytest.fixture
def plan(tmp_path):
    (path := tmp_path / "profile.json").write_text(profile_text(PROFILE))
    return lambda *words: run_command(parse(["plan", "--profile", str(path), *map(str, words)])[1])


def test_a_comparison_finds_the_capacity_of_the_best_split_and_says_that_it_is_simulated(
    plan, monkeypatch, capsys, tmp_path
):
    """A prompt takes 40 ms, so a device prefills 25 a second.

    The 45th of the 50 requests may wait 150 ms, so 3 devices can pass at up to 100 a second, and 4 at 150.
    """

    def draw(rate):
        arrivals = draw_arrivals(rate, Lengths(400, 400), Lengths(3, 3), 50)
        return Workload(Load(rate, 400, 3), arrivals, slice(None))

    monkeypatch.setitem(traffic.TRAFFIC, "chat", traffic.Traffic("short prompts", Load(1, 400, 3), draw))
    limits = "--gap-limit-ms", 35, "--first-token-limit-ms", 150
    plan("--compare-devices", 4, "--traffic", "chat", *limits, "--json", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["simulated"]
    split, unsplit = row["disaggregated"], row["unsplit"]
    assert (row["traffic"], split["prefill"], split["decode"], unsplit["unsplit"]) == ("chat", 3, 1, 4)
    assert 50 < split["goodput_per_s"] < 100 and 50 < unsplit["goodput_per_s"] < 150
    assert unsplit["chunked_prefill_size"] <= 384 and min(split["good_share"], unsplit["good_share"]) >= 0.9
    assert capsys.readouterr().out.startswith("Simulated from the step times of one worker")


@pytest.mark.parametrize("name", traffic.TRAFFIC)
def test_drawn_traffic_has_the_means_that_the_estimate_assumes(name):
    workload = traffic.TRAFFIC[name].draw(20.0)
    found = mean_load(workload.arrivals[workload.measured])
    assert astuple(found)[:3] == pytest.approx(astuple(workload.load)[:3], rel=0.1)


def test_agent_traffic_has_the_published_lengths_and_reuse():
    workload = traffic.TRAFFIC["agent"].draw(20.0)
    measured = workload.arrivals[workload.measured]
    lengths, load = [each.input_length for each in measured], mean_load(measured)
    assert (min(lengths), max(lengths)) == (12_000, 80_000)
    assert load.prompt_tokens / load.output_tokens == pytest.approx(131, rel=0.05)
    seen = {block for each in workload.arrivals[: workload.measured.start] for block in each.hash_ids}
    new_blocks = {block for each in measured for block in each.hash_ids} - seen
    assert 1 - 512 * len(new_blocks) / sum(lengths) == pytest.approx(0.94, abs=0.01)


def test_a_request_that_outlasts_the_patience_fails():
    short, long = predict(PROFILE, Layout(1, 1), [Arrival(0, 1000, 2), Arrival(0, 1000, 900)], patience_s=2)
    assert not short.error and "had not ended" in long.error


def test_attention_ranks_share_the_experts_work_and_wait_for_the_slowest():
    prompt, idle = StepWork(prefill_tokens=1000), StepWork()
    assert four_ranks().step_s([prompt] * 4) == pytest.approx(0.1)
    assert four_ranks().step_s([prompt, idle, idle, idle]) == pytest.approx(0.05 + 0.05 / 4)
    assert four_ranks().step_s([StepWork(8)] * 4) == pytest.approx(0.005 + 0.005 / 4)


@pytest.mark.parametrize(("has_all_to_all", "copies"), [(False, 3), (True, 3 * (1 - 0.75**2))])
def test_each_layer_pays_for_a_dispatch_and_a_combine(has_all_to_all, copies):
    costs = four_ranks(has_all_to_all, bytes_per_s=1e9, latency_s=1e-4)
    prompts, decodes = [StepWork(prefill_tokens=1000)] * 4, [StepWork(8)] * 4
    assert costs.step_s(prompts) - four_ranks().step_s(prompts) == pytest.approx(20 * (1e-4 + copies / 1e3))
    assert costs.step_s(decodes) - four_ranks().step_s(decodes) == pytest.approx(20 * (1e-4 + 3 * 8e-6))


def test_a_rank_gains_the_memory_of_the_other_ranks_experts_and_gets_its_share_of_the_limits():
    rank = four_ranks().rank_profile()
    assert (rank.max_total_tokens, rank.max_running_requests, rank.chunked_prefill_size) == (23_500, 4, 2048)
    halved = DpAttention(PROFILE, replace(MODEL, kv_share=0.5), 4, False, 1, 0)
    assert halved.rank_profile().max_total_tokens == 31_000


def test_a_prefill_on_one_rank_delays_the_tokens_of_another():
    costs, arrivals = four_ranks(), [Arrival(0, 1000, 60), Arrival(200, 2000, 1)]
    stream, _ = predict(costs.rank_profile(), Layout(0, 1, ranks=4), arrivals, dp_attention=costs)
    assert statistics.median(stream.itls_ms) == pytest.approx(5 + 5 / 4, abs=0.1)
    assert max(stream.itls_ms) == pytest.approx(100 + 100 / 4, abs=0.2)


@pytest.mark.parametrize(("family", "kv_share"), [("qwen3_moe", 0.5), ("deepseek_v3", 1.0)])
def test_the_probe_finds_the_bytes_of_the_routed_experts(tiny_model, family, kv_share):
    config = json.loads(Path(model := tiny_model(family), "config.json").read_text())
    sizes = find_moe_sizes(EngineSettings(model_path=model, tp_size=4, attn_dp_size=2, ep_size=4))
    weights = (
        sizes.num_layers * sizes.num_experts * 3 * config["hidden_size"] * config["moe_intermediate_size"]
    )
    assert (sizes.expert_bytes, sizes.kv_share) == (2 * weights // 2, kv_share)  # bf16, at TP 2
    assert sizes.top_k == config["num_experts_per_tok"] and sizes.dense_bytes > 0


def test_plan_recommends_whole_workers_with_their_flags_and_states_its_assumption(plan, tiny_model, capsys):
    sizes = "--model", tiny_model("qwen3_moe"), "--attn-dp-size", 2, "--moe-a2a-backend", "torch"
    plan(*sizes, "--rate", 20, "--input-len", 20, "--output-len", 2, "--gap-limit-ms", 500)
    printed = capsys.readouterr().out
    assert "assumed to take 20 µs plus their bytes at 400 Gbit/s" in printed
    assert "1 unsplit (each worker with --tp-size 2 --attn-dp-size 2 --ep-size 2 --moe-a2a-backend" in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--compare-devices 1", "must be from 2 to 256"),
        ("--compare-devices 12 --attn-dp-size 8 --model m", "must be from 16 to 256, and divide into"),
        ("--compare-devices 8 --trace t", "leave out --rate, --trace and --plot"),
        ("--trace t --traffic chat", "--traffic needs --compare-devices"),
        ("--compare-devices 8 --ep-size 2", "--ep-size needs --attn-dp-size"),
        ("--compare-devices 8 --attn-dp-size 2", "needs --model-path"),
        ("--compare-devices 8 --attn-dp-size 2 --model m --tp-size 3", "must be a multiple of 2"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(plan, flags, cause, capsys):
    with pytest.raises(SystemExit):
        plan(*flags.split())
    assert cause in capsys.readouterr().err


def test_traffic_that_does_not_fit_a_worker_is_refused_before_any_simulation(plan):
    with pytest.raises(SetupError, match=r"for agent traffic, a request of \d+ tokens does not fit"):
        plan("--compare-devices", 8)
