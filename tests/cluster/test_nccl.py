"""Workers of several ranks over NCCL, with CUDA graphs on. All ranks share one GPU (`--gpu-id-step 0`).

Such ranks talk over loopback sockets, so these tests show results and graph capture, and not speed.
"""

import contextlib
import dataclasses
import re

import psutil
import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts, reference_tokens, write_model
from support.servers.clusters import (
    SPLIT,
    Cluster,
    generate,
    generate_together,
    greedy,
    stream,
    wait_until_empty,
)
from support.servers.processes import run, start, wait_until
from twostroke.benchmarks.shapes import SHAPES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

ONE_GPU = ("--device", "cuda", "--gpu-id-step", 0)
SIZES = ("--max-total-tokens", 2048, "--chunked-prefill-size", 50, "--max-running-requests", 8)
PROMPTS = random_prompts(1, 16, 17, 100, 333)
TP2, PP2 = ("--tp-size", 2), ("--pp-size", 2)


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    """It has enough layers for three pipeline stages of unequal depth."""
    return write_model(tmp_path_factory.mktemp("five-layers"), "qwen3", num_hidden_layers=5)


def expected_tokens(model, count=30):
    return [reference_tokens(model, prompt, count) for prompt in PROMPTS]


def assert_every_rank_captured_graphs(worker, ranks):
    assert len(re.findall("captured CUDA graphs for [1-9]", worker.log)) == ranks


@pytest.mark.parametrize(
    ("family", "flags", "ranks"),
    [("dense", TP2, 2), ("dense", PP2, 2), ("dense", TP2 + PP2, 4), ("qwen3_moe", (*TP2, "--ep-size", 2), 2)],
    ids=["tp2", "pp2", "tp2-pp2", "ep2"],
)
def test_several_ranks_agree_with_one(dense_model, tiny_model, family, flags, ranks):
    model = dense_model if family == "dense" else tiny_model(family)
    sampled = {"temperature": 1.0, "top_k": 50, "sampling_seed": 3, "repetition_penalty": 1.3}
    scored = greedy(PROMPTS[3], 4) | {"return_logprob": True, "logprob_start_len": 1}
    common = ("serve", "--model", model, *ONE_GPU, *SIZES)
    with start(*common, *flags) as several, start(*common) as one:
        assert generate_together(several, PROMPTS, 30) == expected_tokens(model)
        assert generate(several, PROMPTS[2], 20, **sampled) == generate(one, PROMPTS[2], 20, **sampled)
        ours, theirs = (
            [entry[0] for entry in worker.post("/generate", scored)[1]["meta_info"]["input_token_logprobs"]]
            for worker in (several, one)
        )
        assert len(ours) == 99 and ours == pytest.approx(theirs, abs=1e-3)
        assert_every_rank_captured_graphs(several, ranks)


@pytest.mark.parametrize(
    ("backend", "prefill", "decode"),
    [("cuda-ipc", TP2, ()), ("tcp", (), TP2), ("cuda-ipc", ("--pp-size", 3), PP2)],
    ids=["tp2-to-tp1", "tp1-to-tp2", "pp3-to-pp2"],
)
def test_a_hand_off_between_unequal_sizes_gives_transformers_tokens(dense_model, backend, prefill, decode):
    transfer = ("--disaggregation-transfer-backend", backend, "--disaggregation-enable-kv-checksum")
    with Cluster(dense_model, *ONE_GPU, *SIZES, *transfer, prefill=prefill, decode=decode) as cluster:
        for _cold_then_cached in range(2):
            assert generate_together(cluster.router, PROMPTS, 30) == expected_tokens(dense_model)
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)


@pytest.mark.parametrize("flags", [TP2, PP2], ids=["tp2", "pp2"])
def test_a_killed_rank_ends_its_worker_and_the_request_continues_on_another(dense_model, flags):
    common = ("--model", dense_model, *ONE_GPU, *SIZES, "--disaggregation-transfer-backend", "tcp")
    with contextlib.ExitStack() as stack:
        prefill, *decodes = (
            stack.enter_context(start(role, *common, *own))
            for role, own in (("prefill", ()), ("decode", flags), ("decode", flags))
        )
        workers = ("--prefill", prefill.url, "--decode", decodes[0].url, "--decode", decodes[1].url)
        router = stack.enter_context(start("router", *workers, *SPLIT)).wait_ready()
        wait_until(lambda: router.log.count(": ready") == 3)
        with stream(router, PROMPTS[2], 1000) as events:
            next(events)
            victim = wait_until(lambda: [w for w in decodes if w.metric("twostroke_num_running_reqs")])[0]
            (second_rank,) = psutil.Process(victim.engine_pid).children()
            second_rank.kill()
            *_, last = events
        assert len(last["output_ids"]) == 1000
        assert is_greedy_answer(dense_model, PROMPTS[2], last["output_ids"])
        assert victim.wait_exit() == 1 and "rank 1 has ended" in victim.log
        assert router.metric("twostroke_retries_total") > 0


def test_pipeline_stages_start_when_the_warm_up_sends_large_steps(tmp_path):
    """The warm-up of a model this wide sends more bytes than the sockets between two ranks can buffer."""
    model = dataclasses.replace(SHAPES["8B"], layers=2).write(tmp_path)
    flags = ("--model", model, "--load-format", "dummy", "--max-total-tokens", 32_768)
    with start("serve", *flags, *ONE_GPU, *PP2) as worker:
        assert len(generate(worker, random_prompts(10_000)[0], 8)) == 8
        assert_every_rank_captured_graphs(worker, 2)


def test_a_failure_to_start_nccl_shows_its_cause(dense_model):
    flags = ("--model", dense_model, *ONE_GPU, *TP2, "--port", 0)
    result = run("serve", *flags, env={"NCCL_SOCKET_IFNAME": "no-such-interface"})
    assert result.returncode == 1
    assert "cannot start NCCL" in result.stderr and "TCP port" not in result.stderr
    assert "no socket interface found" in result.stderr
