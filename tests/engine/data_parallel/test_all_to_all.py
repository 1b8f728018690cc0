"""All-to-all experts and two-batch overlap give transformers' logits, and move only the routed tokens."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.gpu.kernel_cases import DEVICE
from support.harness.attention_ranks import ALWAYS_OVERLAP, on_ranks, ranks_over_gloo
from support.harness.thread_ranks import PROMPTS as SHORT_PROMPTS
from support.harness.thread_ranks import ThreadCollectives, logits_on_ranks
from support.models import quantized_models
from support.models.tiny_models import random_prompts, reference_model, write_model
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.errors import SetupError
from twostroke.deploy.cli.main import parse
from twostroke.engine.data_parallel.overlap_rule import OverlapRule
from twostroke.engine.kernels.attention.interface import MhaHeadShape, Sequences
from twostroke.engine.kernels.interface import LinearKernel
from twostroke.engine.kernels.mla.interface import MlaHeadShape
from twostroke.engine.kernels.reference.moe import ReferenceMoe
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.runner.cuda_graphs import graph_shapes, with_overlap
from twostroke.engine.runner.input_batch import HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, Speculation, StepSize, TokenSpan

# The middle of rank 0's batch is inside a prompt. Rank 1's second half is empty in decode. Rank 2 is idle.
PROMPTS = [random_prompts(9, 40, 6), random_prompts(31, seed=1), [], random_prompts(5, 5, seed=2)]
PARTS = slice(0, 3), slice(3, -1), slice(-1, None)  # two prefill chunks and a decode step
ROW_BYTES = 64 * 4  # of a token's hidden state


def run_parts(ranks, prompts, rule=None):
    """Returns for each rank its last logits, and the `ExpertStats` of each step."""

    def run(rank):
        rank.runner.overlap_rule = rule
        logits, stats = zip(*(rank.step(prompts, part) for part in PARTS), strict=True)
        return logits[-1], stats

    return on_ranks(ranks, run)


def assert_transformers_logits(model, ranks, prompts):
    with torch.no_grad():
        expected = [[reference_model(model)(torch.tensor([p])).logits[0, -1] for p in own] for own in prompts]
    for rule in (ALWAYS_OVERLAP, None):  # Overlap comes first, so that it cannot read the other run's KV.
        for rank, (logits, _) in zip(ranks, run_parts(ranks, prompts, rule), strict=True):
            if prompts[rank.index]:
                torch.testing.assert_close(logits, torch.stack(expected[rank.index]), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "size", "attn_dp_size", "settings"),
    [
        *((family, n, n, {}) for family in ("deepseek_v3", "qwen3_moe", "gpt_oss") for n in (2, 4)),
        ("deepseek_v3", 4, 2, {"deepep_mode": "normal"}),
        ("gpt_oss", 4, 2, {"moe_a2a_backend": "none"}),
        ("gemma4_text", 4, 4, {"moe_a2a_backend": "none"}),
        *((family, 4, 2, {}) for family in ("longcat_flash", "gemma4_text", "qwen3_next", "glm_moe_dsa")),
    ],
)
def test_logits_are_transformers_with_and_without_overlap(tiny_model, family, size, attn_dp_size, settings):
    model = tiny_model(family)
    ranks = ranks_over_gloo(model, size, attn_dp_size, **settings)
    assert_transformers_logits(model, ranks, PROMPTS[:attn_dp_size])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "longcat_flash", "qwen3_next"])
def test_a_layer_s_update_may_be_partial_sums_or_none(tiny_model, monkeypatch, family):
    """The GEMMs return what Hopper's do, which depends on the batch size. Qwen3-MoE's last layer is dense."""
    splits_seen = set()

    def forward_add_residual(linear, x, residual):
        output, splits = linear.forward(x), (len(x) - 1) % 4
        splits_seen.add(splits)
        if splits:
            return torch.stack([output / splits] * splits)
        residual += output
        return None

    def fused_mlp(gate_up, down, x, residual, norm, add_residual, activation="silu"):
        hidden = gate_up._kernels.act_and_mul(gate_up.norm_forward(x, residual, norm), activation)
        return down.forward_add_residual(hidden, residual) if add_residual else down.forward(hidden)

    monkeypatch.setattr(LinearKernel, "forward_add_residual", forward_add_residual)
    monkeypatch.setattr(LinearKernel, "fused_mlp", fused_mlp)
    model = tiny_model(family)
    assert_transformers_logits(model, ranks_over_gloo(model, 2, 2), PROMPTS[:2])
    assert splits_seen == {0, 1, 2, 3}


def test_the_routing_of_a_single_received_token_is_aligned(tiny_model, monkeypatch):
    """Otherwise Triton would compile a kernel while the worker serves."""
    offsets, forward_chosen = [], ReferenceMoe.forward_chosen

    def recording_forward_chosen(experts, x, chosen):
        offsets.extend(each.data_ptr() % 16 for each in chosen if len(x) == 1)
        return forward_chosen(experts, x, chosen)

    monkeypatch.setattr(ReferenceMoe, "forward_chosen", recording_forward_chosen)
    run_parts(ranks_over_gloo(tiny_model("qwen3_moe"), 2, 2, deepep_mode="normal"), [PROMPTS[1], []])
    assert set(offsets) == {0}


def test_no_token_is_dropped_when_all_go_to_one_expert(tmp_path):
    source = write_model(tmp_path / "source", "gpt_oss", num_experts_per_tok=1, num_hidden_layers=2)
    tensors = quantized_models.tensors_of(source)
    biases = {name: torch.tensor([0, 0, 0, 0, 99.0, 0]) for name in tensors if name.endswith("router.bias")}
    model = quantized_models.write_checkpoint(source, tmp_path / "model", tensors | biases)
    ranks = ranks_over_gloo(model, 4, 4, deepep_mode="normal")
    assert_transformers_logits(model, ranks, PROMPTS)

    # Expert 4 is on rank 3. Each of two layers sends it a token with one expert and one weight.
    stats = [steps[1] for _, steps in run_parts(ranks, PROMPTS)]
    assert [each.tokens for each in stats] == [[0, 0, 0, 0, 2 * count, 0] for count in (43, 27, 0, 2)]
    dispatched, combined = [2 * count * (ROW_BYTES + 8) for count in (43, 27, 0)], 2 * (43 + 27) * ROW_BYTES
    assert [each.sent_bytes for each in stats] == [
        {"all_to_all": n, "gather": 0} for n in (*dispatched, combined)
    ]


@pytest.mark.parametrize("rule", [None, ALWAYS_OVERLAP], ids=["whole", "halves"])
def test_prefill_sends_a_token_once_to_each_rank_with_its_experts(tiny_model, rule):
    """The model has one MoE layer, in which a token has 3 of 8 experts."""
    model, prompts = tiny_model("qwen3_moe"), [random_prompts(24, 24, seed=rank) for rank in range(4)]
    results = run_parts(ranks_over_gloo(model, 4, 4), prompts, rule)
    num_sent = 0
    for rank, (own, (_, stats)) in enumerate(zip(prompts, results, strict=True)):
        with torch.no_grad():
            (router_logits,) = (
                reference_model(model).model(torch.tensor(own), output_router_logits=True).router_logits
            )
        chosen = router_logits.topk(3).indices.view(2, 24, 3)
        for part, step in zip(PARTS, stats, strict=True):
            assert step.tokens == chosen[:, part].flatten().bincount(minlength=8).tolist()
            assert step.overlapped_steps == (rule is not None)
        num_sent += sum(
            len({*owners} - {rank}) for owners in (chosen[:, PARTS[1]] // 2).flatten(0, 1).tolist()
        )
    prefill, decode = ([stats[step].sent_bytes for _, stats in results] for step in (1, 2))
    assert sum(each["all_to_all"] for each in prefill) == num_sent * (2 * ROW_BYTES + 3 * 8)
    assert num_sent < 0.7 * 160 * 3 and not any(each["gather"] for each in prefill)
    # That is what each rank sends in one ring all-reduce of all 8 tokens.
    assert decode == [{"all_to_all": 0, "gather": 2 * 8 * ROW_BYTES * 3 // 4}] * 4


def test_without_dp_attention_each_layer_has_two_all_reduces_of_all_tokens(tiny_model, monkeypatch):
    """So a decode step moves twice the bytes that the previous test has counted for an MoE layer."""
    sizes, all_reduce = [], ThreadCollectives.all_reduce

    def counting_all_reduce(collectives, part):
        sizes.extend([part.nbytes] * (collectives.rank == 0))
        return all_reduce(collectives, part)

    monkeypatch.setattr(ThreadCollectives, "all_reduce", counting_all_reduce)
    logits_on_ranks(tiny_model("qwen3_moe"), 4, ep_size=4)
    decode_bytes = len(SHORT_PROMPTS) * ROW_BYTES
    assert sizes[8:] == [decode_bytes] * 4  # The first two steps are prefill chunks.


@pytest.mark.gpu
def test_a_profile_shows_communication_and_compute_on_separate_streams(tiny_model, tmp_path):
    command = [sys.executable, "-m", "support.gpu.overlap_profile", tiny_model("qwen3_moe"), tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [rank.wait(90) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    # Each half has an all-to-all of counts, tokens, routing and outputs, or a gather and a scatter.
    for step, num_collectives in (("prefill", 8), ("decode", 4)):
        events = json.loads((tmp_path / f"{step}-0.json").read_text())["traceEvents"]
        kernels = [(each["name"], each["args"]["stream"]) for each in events if each.get("cat") == "kernel"]
        communication = [stream for name, stream in kernels if name.startswith("nccl")]
        compute = {stream for name, stream in kernels if name.startswith("_")}  # the Triton kernels
        assert len(communication) >= num_collectives and compute and compute.isdisjoint(communication)


@pytest.mark.parametrize("group", quantized_models.GROUPS)
def test_quantised_experts_give_the_logits_of_one_rank(tmp_path_factory, tmp_path, group):
    source = tmp_path_factory.getbasetemp() / "experts-that-all-formats-can-store"
    if not source.exists():
        write_model(source, "qwen3_moe", moe_intermediate_size=96, num_experts=4)
    model, _ = quantized_models.write_quantized(str(source), tmp_path, quantized_models.compressed(group))
    results = run_parts(ranks_over_gloo(model, 2, 2), [SHORT_PROMPTS[:7], SHORT_PROMPTS[7:]], ALWAYS_OVERLAP)
    logits = torch.cat([logits for logits, _ in results])
    torch.testing.assert_close(logits, logits_on_ranks(model, 1), atol=5e-4, rtol=1e-4)


def test_a_layer_slice_is_reported_only_when_both_halves_have_written_its_kv(tiny_model):
    def run(rank):
        rank.runner.overlap_rule, snapshots = ALWAYS_OVERLAP, []
        layers = rank.runner._layers_kv

        def on_layer_slices(count):
            snapshots.append([kv.clone() for kv in layers[: rank.runner._slice_ends[count - 1] + 1]])

        rank.step([PROMPTS[1], [[7]]], slice(0, None), on_layer_slices)
        assert len(snapshots) == len(rank.runner._slice_ends) > 0
        for snapshot in snapshots:
            torch.testing.assert_close(snapshot, layers[: len(snapshot)], atol=0, rtol=0, equal_nan=True)

    on_ranks(ranks_over_gloo(tiny_model("qwen3_moe"), 2, 2), run)


@pytest.mark.parametrize(
    ("sizes", "has_state", "expected"),
    [
        ([StepSize(127), StepSize(127)], False, False),
        ([StepSize(0), StepSize(128)], False, True),
        ([StepSize(511), StepSize(2, True)], False, False),
        ([StepSize(1), StepSize(512, True)], True, True),
        ([StepSize(9, True, has_images=True), StepSize(512, True)], False, False),
        ([StepSize(128), StepSize(2, False, [1])], False, True),
        ([StepSize(128), StepSize(2, False, [1])], True, False),
    ],
)
def test_overlap_stays_off_for_small_batches(sizes, has_state, expected):
    defaults = EngineSettings.tbo_decode_token_threshold, EngineSettings.tbo_prefill_token_threshold
    assert OverlapRule(*defaults, has_state).overlaps_step(sizes) == expected


def test_a_cut_span_continues_in_the_second_half():
    columns = np.array([[0, 3, 6], [5, 6, 7], [20, 30, 0], [3, 3, 4]], np.int32)
    first, second = (Sequences(*columns, 2, 3).within(half) for half in (slice(0, 5), slice(5, 10)))
    assert (first.stacked().tolist(), first.num_speculative) == ([[0, 5, 20, 3], [3, 6, 30, 2]], 2)
    assert (second.stacked().tolist(), second.num_speculative) == ([[0, 6, 32, 1], [1, 7, 0, 4]], 1)


@pytest.mark.parametrize("lengths", [[1], [1] * 5, [1] * 8, [3, 3, 3], [3] * 8, [3, 1, 1, 2, 3, 3]])
def test_the_tables_of_both_halves_fit_their_decode_graph(lengths):
    kernels = TritonKernels(DEVICE, torch.float32)
    kernels.attention.for_mha(MhaHeadShape(4, 2, 32))
    kernels.mla(MlaHeadShape(4, 32, 16, 16, 16, 1.0, None))
    spans = [TokenSpan(row, 900 * row, [0] * length, None) for row, length in enumerate(lengths)]
    host = HostBatch.of(SchedulerOutput(spans, speculation=Speculation(2, [0] * len(spans))), kernels)
    kind = False, host.sequences.max_decode_len
    shapes = [
        each for each in graph_shapes(kernels, 8, 16, 2) if (each.has_prefill, each.max_decode_len) == kind
    ]
    shapes = [each for each in shapes if each.num_tokens >= max(2, sum(lengths))]
    assert shapes
    for shape in shapes:
        shape, halved = with_overlap(kernels, shape, 8, ALWAYS_OVERLAP), host.with_halves(shape.num_tokens)
        assert len(halved.arrays) == len(shape.sizes) > len(host.arrays) and halved.fits(shape)


def test_the_flag_of_deepep_selects_all_to_all_and_says_so(capsys):
    line = "serve --model m --tp 4 --dp-size 2 --enable-dp-attention --moe-a2a-backend deepep"
    engine = parse([*line.split(), "--deepep-mode", "normal"])[1].engine
    assert (engine.moe_a2a_backend, engine.ep_size, engine.disable_cuda_graph) == ("torch", 4, True)
    assert "not DeepEP" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"moe_a2a_backend": "torch"}, "--moe-a2a-backend needs DP attention"),
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap needs DP attention"),
        ({"enable_expert_distribution_metrics": True}, "metrics needs DP attention"),
        ({"attn_dp_size": 2, "deepep_mode": "normal"}, "--deepep-mode normal needs --moe-a2a-backend"),
        ({"attn_dp_size": 2, "moe_a2a_backend": "torch", "ep_size": 2}, "cannot go with --ep-size 2"),
    ],
)
def test_flags_that_could_have_no_effect_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        WorkerSettings(engine=EngineSettings(model_path="m", tp_size=4, **settings))
