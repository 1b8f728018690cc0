"""Workers with data-parallel attention give transformers' tokens, in clusters and with other features.

A request that is sent alone leaves all other attention ranks idle. The tests that are marked `gpu` run the
ranks over NCCL on one GPU, with CUDA graphs.
"""

import base64
import os
import re
import signal

import psutil
import pytest

from support.models import quantized_models, vision_models
from support.models.draft_heads import with_mtp_head
from support.models.nan_models import write_poisoned
from support.models.tiny_adapters import ATTENTION, is_pefts_answer, write_adapter
from support.models.tiny_models import (
    is_greedy_answer,
    random_prompts,
    reference_logits,
    reference_tokens,
    write_model,
)
from support.servers.clusters import (
    CPU,
    SPLIT,
    Cluster,
    free_port,
    generate,
    generate_together,
    greedy,
    info_of,
    kv_bytes,
    stream,
    wait_until_empty,
    wait_until_healthy,
)
from support.servers.processes import get_json, read_samples, start
from twostroke.benchmarks.servers import STRICT

pytestmark = pytest.mark.slow

POOL = ("--max-total-tokens", 2048, "--chunked-prefill-size", 96)
ANY_BOOTSTRAP_PORT = ("--disaggregation-bootstrap-port", 0)
ROUND_ROBIN = (*STRICT, "--policy", "round_robin")
ONE_GPU = ("--device", "cuda", "--gpu-id-step", 0, "--max-running-requests", 16)
PROMPTS = random_prompts(1, 16, 48, 33, 100)
TP2 = ("--tp-size", 2)
DP2 = ("--tp-size", 2, "--dp-size", 2, "--enable-dp-attention")
DP4 = ("--tp-size", 4, "--attn-dp-size", 4, "--ep-size", 4)
DP2_TP2 = ("--tp-size", 4, "--attn-dp-size", 2, "--ep-size", 2)
ALL_TO_ALL = ("--moe-a2a-backend", "deepep", "--enable-expert-distribution-metrics")
# With these thresholds some steps are cut into halves, and others are not.
OVERLAP = (
    "--enable-two-batch-overlap",
    "--tbo-decode-token-threshold",
    2,
    "--tbo-prefill-token-threshold",
    9,
)
OVERLAP += ("--enable-expert-distribution-metrics",)


def assert_greedy_answers(server, model, count=8, is_right=is_greedy_answer):
    """Sends one prompt alone, and then prompts of unequal lengths together."""
    assert is_right(model, PROMPTS[2], generate(server, PROMPTS[2], count))
    for prompt, answer in zip(PROMPTS, generate_together(server, PROMPTS, count), strict=True):
        assert len(answer) == count and is_right(model, prompt, answer)


def assert_expert_metrics(worker, flags, has_prefill=True):
    """Checks that the worker has used all-to-all and two-batch overlap if and only if its flags say so."""
    sent = read_samples(worker.url, "twostroke_moe_sent_bytes_total")
    assert bool(sent) == ("--enable-expert-distribution-metrics" in flags)
    if sent:
        uses_all_to_all = ALL_TO_ALL[0] in flags and (has_prefill or "normal" in flags)
        assert any(count for labels, count in sent.items() if "all_to_all" in labels) == uses_all_to_all
        # Two samples of one prompt decode in the same steps, which separate requests may not have done.
        assert worker.post("/generate", greedy(PROMPTS[1], 4, n=2, temperature=1))[0] == 200
        assert bool(worker.metric("twostroke_overlapped_steps_total")) == (OVERLAP[0] in flags)


def with_one_expert_in_use(folder, family):
    """Writes a model whose routers give all tokens the same scores, and so the same single expert."""
    source = write_model(folder / "source", family, num_experts_per_tok=1)
    tensors = quantized_models.tensors_of(source)
    routers = {n: t * 0 for n, t in tensors.items() if n.endswith(("mlp.gate.weight", "router.weight"))}
    assert routers
    return quantized_models.write_checkpoint(source, folder / "model", tensors | routers)


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "has_one_expert"),
    [
        ("deepseek_v3", TP2, DP4, False),
        ("deepseek_v3", DP2, TP2, True),
        ("qwen3_moe", DP4, TP2, False),
        ("qwen3_moe", TP2, DP2, True),
        ("gpt_oss", DP2 + ALL_TO_ALL + OVERLAP, DP2_TP2 + OVERLAP, False),
        ("gpt_oss", DP4 + ALL_TO_ALL, (), True),
        ("deepseek_v3", DP2 + ALL_TO_ALL + OVERLAP, DP4 + ALL_TO_ALL + OVERLAP, False),
        (
            "qwen3_moe",
            DP4 + ALL_TO_ALL + OVERLAP,
            (*DP2, *ALL_TO_ALL, *OVERLAP, "--deepep-mode", "normal"),
            True,
        ),
    ],
    ids=[
        "deepseek-tp2-dp4",
        "deepseek-dp2-tp2",
        "qwen-dp4-tp2",
        "qwen-tp2-dp2",
        "oss-dp2-dp2-overlap",
        "oss-dp4-tp1-all-to-all",
        "deepseek-dp2-dp4-overlap",
        "qwen-dp4-dp2-overlap",
    ],
)
def test_a_cluster_gives_transformers_tokens(tiny_model, tmp_path, family, prefill, decode, has_one_expert):
    model = with_one_expert_in_use(tmp_path, family) if has_one_expert else tiny_model(family)
    flags = {"prefill": (*prefill, *ANY_BOOTSTRAP_PORT), "decode": decode}
    with Cluster(model, *CPU, *POOL, **flags, router=ROUND_ROBIN) as cluster:
        wait_until_healthy(cluster.router)
        assert_greedy_answers(cluster.router, model)
        for worker in (cluster.prefill, cluster.decode):
            assert all(read_samples(worker.url, "twostroke_generation_tokens_total").values())
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)
        if has_one_expert and ALL_TO_ALL[0] in prefill:
            tokens = read_samples(cluster.prefill.url, "twostroke_expert_tokens_total")
            num_layers = {"qwen3_moe": 1, "gpt_oss": 4}[family]  # Each MoE layer has one expert in use.
            in_use = {labels.partition("expert=")[2] for labels, count in tokens.items() if count}
            assert len(in_use) <= num_layers
            computed = cluster.prefill.metric("twostroke_prompt_tokens_computed_total")
            assert sum(tokens.values()) == num_layers * computed
        for worker, own_flags in ((cluster.prefill, prefill), (cluster.decode, decode)):
            assert_expert_metrics(worker, own_flags, has_prefill=worker is cluster.prefill)


def test_with_mla_two_attention_ranks_hold_twice_the_tokens_of_tp_2_and_pages_are_sent_once(tiny_model):
    model, (prompt,) = tiny_model("deepseek_v3"), random_prompts(64)
    with Cluster(model, *CPU, *POOL, prefill=TP2, decode=DP2) as cluster:
        tp = info_of(cluster.prefill)
        dp = [get_json(f"{cluster.decode.url}/server_info?dp_rank={rank}") for rank in range(2)]
        # TP does not divide an MLA page, so each rank of both workers has a pool of the same bytes.
        assert {each["kv_page_bytes"] for each in dp} == {tp["kv_page_bytes"]}
        assert sum(each["max_total_num_tokens"] for each in dp) == 2 * tp["max_total_num_tokens"]
        assert {(each["chunked_prefill_size"], each["max_running_requests"]) for each in dp} == {(48, 128)}
        generate(cluster.router, prompt, 2)
        received = read_samples(cluster.decode.url, "twostroke_kv_transfer_bytes_total")
        assert sorted(received.values()) == [0, 4 * tp["kv_page_bytes"]]
        assert kv_bytes(cluster.prefill) == 4 * tp["kv_page_bytes"]


@pytest.mark.parametrize(("family", "role"), [("longcat_flash", "prefill"), ("gemma4_text", "decode")])
def test_a_worker_spans_two_hosts(tiny_model, family, role):
    """In these two families the router, the experts and the shared experts do not all read one input."""
    model = tiny_model(family)
    sizes = (*DP2, "--ep-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}")
    sizes += ANY_BOOTSTRAP_PORT
    with (
        start(role, "--model", model, *CPU, *POOL, *sizes, "--node-rank", 1, "--host", "127.0.0.2"),
        Cluster(model, *CPU, *POOL, **{role: sizes}, router=ROUND_ROBIN) as cluster,
    ):
        wait_until_healthy(cluster.router)
        assert_greedy_answers(cluster.router, model)
        worker = getattr(cluster, role)
        assert get_json(f"{worker.url}/server_info?dp_rank=1")["advertise_host"] == "127.0.0.2"
        assert all(read_samples(worker.url, "twostroke_kv_transfer_bytes_total").values())


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("deepseek_v3", DP2_TP2 + OVERLAP), ("qwen3_5_moe_text", DP2 + ALL_TO_ALL + OVERLAP)],
)
def test_an_mtp_head_shares_its_experts_and_drafts_as_on_one_rank(tiny_model, tmp_path, family, sizes):
    """A random head's drafts are often accepted at a high temperature, since both sample with one seed."""
    head = with_mtp_head(tiny_model(family), family, tmp_path)
    flags = ("--speculative-algorithm", "NEXTN", "--disable-adaptive-speculation")
    flags += ("--model", head.path, *CPU, *POOL)

    def sample_and_count_accepted(server):
        answers = [generate(server, PROMPTS[1], 20, temperature=3, sampling_seed=seed) for seed in range(2)]
        return answers, server.metric("twostroke_spec_accepted_tokens_total")

    with start("serve", *flags, *sizes) as worker, start("serve", *flags) as one_rank:
        answers, accepted = sample_and_count_accepted(worker)
        assert accepted > 5 and (answers, accepted) == sample_and_count_accepted(one_rank)
        assert_greedy_answers(worker, head.target)
        assert all(read_samples(worker.url, "twostroke_spec_drafts_total").values())
        assert_expert_metrics(worker, sizes)
        wait_until_empty(worker)


def test_quantised_experts_lora_ngram_drafts_and_the_host_cache_work(tmp_path):
    source = write_model(tmp_path / "source", "qwen3_moe", moe_intermediate_size=96)
    scheme = quantized_models.compressed(*quantized_models.GROUPS)
    quantized, dequantized = quantized_models.write_quantized(source, tmp_path, scheme)
    adapter = write_adapter(dequantized, tmp_path / "adapter", r=4, target_modules=ATTENTION)
    flags = ("--lora-paths", f"tuned={adapter}", "--speculative-algorithm", "NGRAM")
    flags += ("--enable-hierarchical-cache", "--max-total-tokens", 128, *ALL_TO_ALL, *OVERLAP)
    with start("serve", "--model", quantized, *CPU, *DP2, *flags) as worker:
        for prompt in [PROMPTS[1] * 6, PROMPTS[4], PROMPTS[1] * 6]:  # Each evicts the one before it.
            body = greedy([prompt] * 2, 8) | {"lora_path": [None, "tuned"]}
            status, answers = worker.post("/generate", body)
            assert status == 200, answers
            for path, answer in zip((None, adapter), answers, strict=True):
                assert is_pefts_answer(dequantized, path, prompt, answer["output_ids"])
        assert all(answer["meta_info"]["cached_tokens"] == 80 for answer in answers)


def test_up_serves_images_with_a_hybrid_model(vision_model):
    """The long image takes steps that only run the vision tower."""
    model = vision_model("qwen3_5_moe")
    prompt = vision_models.prompt_of(model, PROMPTS[3], vision_models.picture(72, 40), PROMPTS[1])
    files = [base64.b64encode(image.data).decode() for image in prompt.images]
    body = greedy(prompt.tokens, 6) | {"image_data": files, "mm_processor_kwargs": prompt.images[0].options}
    flags = ("--max-total-tokens", 2048, "--chunked-prefill-size", 16, *SPLIT)
    flags += (*ALL_TO_ALL, "--enable-two-batch-overlap", "--tbo-prefill-token-threshold", 2)
    with start("up", "--model", model, *CPU, *DP2, *flags) as cluster:
        status, answer = cluster.post("/generate", body)
        assert status == 200 and vision_models.is_greedy_answer(model, prompt, answer["output_ids"])


def test_nan_stays_on_its_rank_and_a_stalled_rank_ends_its_worker_while_the_stream_continues(
    tiny_model, tmp_path
):
    healthy = tiny_model("qwen3_moe")
    expected = reference_tokens(healthy, PROMPTS[1], 200)
    poison = max(set(range(256)) - {*PROMPTS[1], *expected})
    common = ("--model", write_poisoned(healthy, tmp_path, poison), *CPU, *POOL)
    with (
        start("prefill", *common) as prefill,
        start("decode", *common, *DP2, "--watchdog-timeout", 3) as decode,
        start("router", "--prefill", prefill.url, "--decode", decode.url, *SPLIT) as router,
    ):
        with stream(decode, PROMPTS[1], 200) as events:
            next(events)
            status, failure = decode.post("/generate", greedy([*PROMPTS[1], poison], 4))
            assert status == 400 and "NaN" in str(failure)
            *_, last = events
        assert last["output_ids"] == expected

        (second_rank,) = psutil.Process(decode.engine_pid).children()
        with stream(router.wait_ready(), PROMPTS[1], 200) as events:
            next(events), next(events)
            os.kill(second_rank.pid, signal.SIGSTOP)
            *_, last = events
        assert last["output_ids"] == expected
        assert decode.wait_exit() == 1 and "a rank has stalled" in decode.log
        assert router.metric("twostroke_retries_total") > 0


def is_best_within_bf16_error(model, prompt, answer):
    """Whether most tokens are nearly transformers' best. Rounding may send a few to other experts."""
    logits = reference_logits(model, prompt, answer)
    return (logits.amax(-1) - logits[range(len(answer)), answer] < 0.3).float().mean() >= 0.75


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_moe", DP2),
        ("gpt_oss", DP2_TP2),
        ("deepseek_v3", DP2),
        ("qwen3_moe", DP2 + ALL_TO_ALL + OVERLAP),
        ("gpt_oss", DP2_TP2 + OVERLAP),
        ("deepseek_v3", DP2 + ALL_TO_ALL + OVERLAP),
    ],
    ids=[
        "qwen3_moe",
        "gpt_oss",
        "deepseek_v3_mtp",
        "qwen3_moe_overlap",
        "gpt_oss_overlap",
        "deepseek_v3_mtp_overlap",
    ],
)
def test_ranks_over_nccl_with_cuda_graphs_agree_with_transformers(tiny_model, tmp_path, family, sizes, dtype):
    model = path = tiny_model(family)
    flags = (*ONE_GPU, *POOL, *sizes, "--dtype", dtype)
    if family == "deepseek_v3":
        path = with_mtp_head(model, family, tmp_path).path
        flags += ("--speculative-algorithm", "NEXTN", "--disable-adaptive-speculation")
    with start("serve", "--model", path, *flags) as worker:
        is_right = is_greedy_answer if dtype == "float32" else is_best_within_bf16_error
        assert_greedy_answers(worker, model, 24, is_right)
        assert len(re.findall("captured CUDA graphs for [1-9]", worker.log)) == sizes[1]
        assert_expert_metrics(worker, sizes)
