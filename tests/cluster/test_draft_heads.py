"""MTP and EAGLE-3 heads through the hand-off, the prefix cache and the storage tier.

A head with wrong KV still gives the right answer, because every draft is verified. So a trained head's
acceptance is compared too. It is exactly equal, since requests run one at a time and drafts have one length.
"""

import itertools
import math

import pytest
from msgspec.structs import replace

from support.harness.real_engine import LocalEngine, TokenClient, tokens_of
from support.harness.real_pair import RealPair
from support.models.draft_heads import MTP_FAMILIES, Eagle3Reference, with_mtp_head, write_trained_pair
from support.models.tiny_models import is_greedy_answer, random_prompts, reference_tokens
from support.servers.clusters import CPU, SPLIT, Cluster, generate, greedy, info_of, wait_until_empty
from support.servers.processes import open_request, start, status_of, stream_events, wait_until
from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Export, Import, Sampling, Submit

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(20, 32, 33, 47)  # One ends with a full page, and one a token later.
NUM_TOKENS = 24
ROOMS = itertools.count(1)
CUDA = ("--device", "cuda", "--dtype", "float32", "--gpu-id-step", 0, "--max-running-requests", 4)
CUDA += ("--disaggregation-transfer-backend", "cuda-ipc", "--chunked-prefill-size", 64)
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu)]


def flags_of(head, device=CPU):
    settings = (("--" + name.replace("_", "-"), value) for name, value in head.settings.items())
    return *itertools.chain(*settings), *device, "--disable-adaptive-speculation", "--max-total-tokens", 4096


def local_engine(head, **settings):
    settings |= head.settings
    return LocalEngine(settings.pop("model_path"), disable_adaptive_speculation=True, **settings)


def acceptance_of(read_stats, answer, prompts=PROMPTS):
    """Answers each prompt. Returns the answers, each with its numbers of drafts and of accepted tokens."""

    def counts():
        return (stats := read_stats()).spec_drafts_total, stats.spec_accepted_tokens_total

    results = []
    for prompt in prompts:
        before, tokens = counts(), answer(prompt)
        results.append((tokens, *(now - then for now, then in zip(counts(), before, strict=True))))
    return results


def acceptance_on(engine, prompts=PROMPTS):
    return acceptance_of(lambda: engine.stats, lambda each: engine.generate([each], NUM_TOKENS)[0], prompts)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return write_trained_pair(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def expected(trained):
    """The answers and their acceptance on one worker with an empty cache."""
    return acceptance_on(local_engine(trained))


def test_a_trained_head_is_accepted_far_above_chance(trained, expected):
    answers, drafts, accepted = zip(*expected, strict=True)
    assert list(answers) == [reference_tokens(trained.target, prompt, NUM_TOKENS) for prompt in PROMPTS]
    assert sum(accepted) / sum(drafts) > 0.5  # A guess would gain 1 / 320 tokens in each draft.


def test_acceptance_is_the_same_from_a_cached_prefix_and_in_chunks(trained, expected):
    engine = local_engine(trained, chunked_prefill_size=8)
    # These share whole pages with the prompts, but not the tokens that follow those pages.
    engine.generate([[*prompt[:16], 300, 301] for prompt in PROMPTS], 1)
    assert acceptance_on(engine) == expected and engine.stats.prompt_tokens_cached_total == 0
    assert acceptance_on(engine) == expected and engine.stats.prompt_tokens_cached_total == 16 + 16 + 32 + 32
    # A next turn reuses pages that decode steps have filled, between rejected drafts.
    turns = [[*prompt, *answer, 5] for prompt, (answer, *_) in zip(PROMPTS, expected, strict=True)]
    assert acceptance_on(engine, turns) == acceptance_on(local_engine(trained), turns)
    assert engine.stats.prompt_tokens_cached_total == 96 + 32 + 48 + 48 + 64


def test_acceptance_is_the_same_through_a_hand_off(trained, expected):
    pair = RealPair(local_engine(trained, chunked_prefill_size=8), decode := local_engine(trained))
    for _ in ("cold", "cached on both workers"):
        assert (
            acceptance_of(lambda: decode.stats, lambda each: pair.generate(each, NUM_TOKENS)[0]) == expected
        )
    assert decode.stats.prompt_tokens_computed_total == 0


@pytest.mark.parametrize("device", DEVICES)
def test_acceptance_is_the_same_with_unequal_tp_and_from_storage(trained, expected, tmp_path, device):
    tiers = (
        "--enable-hierarchical-cache",
        "--hicache-storage-backend",
        "file",
        "--hicache-storage-path",
        tmp_path,
    )
    flags = *flags_of(trained, device), *tiers, "--hicache-storage-prefetch-policy", "wait_complete"
    flags += ("--disaggregation-enable-kv-checksum",)
    with start("prefill", *flags, "--tp-size", 2) as sender, start("decode", *flags) as receiver:
        infos = [info_of(worker.wait_ready()) for worker in (sender, receiver)]
        bootstrap = Address("127.0.0.1", infos[0]["disaggregation_bootstrap_port"])
        with TokenClient(infos[0]["token_port"]) as prefill, TokenClient(infos[1]["token_port"]) as decode:

            def alone(prompt):
                return tokens_of(decode.run(Submit("", prompt, Sampling(NUM_TOKENS)))[0])

            def handed_off(prompt):
                submit, room = Submit("", prompt, Sampling(NUM_TOKENS)), next(ROOMS)
                prefill.submit(replace(submit, handoff=Export(room)))
                return tokens_of(decode.run(replace(submit, handoff=Import(room, bootstrap)))[0])

            def stats():
                return decode.status().stats

            computed = stats().prompt_tokens_computed_total
            assert acceptance_of(stats, handed_off) == expected
            assert stats().prompt_tokens_computed_total == computed

            wait_until(
                lambda: prefill.status().stats.hicache_storage_written_pages_total >= 6, what="the pages"
            )
            wait_until_empty(receiver)
            assert status_of(f"{receiver.url}/flush_cache?timeout=60") == 200
            assert acceptance_of(stats, alone) == expected
            assert stats().prompt_tokens_computed_total == computed + sum(map(len, PROMPTS)) - 6 * 16


def test_a_head_that_computes_nan_changes_no_token(trained, expected, tmp_path):
    broken = Eagle3Reference(trained.target)
    broken.tensors["fc.weight"][0, 0] = math.nan
    engine = local_engine(broken.write_specforge(tmp_path))
    for _ in ("cold", "cached"):
        assert engine.generate(PROMPTS, 6) == [answer[:6] for answer, *_ in expected]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_each_mtp_head_keeps_the_tokens_through_a_hand_off(tiny_model, tmp_path, family):
    head = with_mtp_head(tiny_model(family), family, tmp_path)
    pair = RealPair(
        local_engine(head, max_total_tokens=1024), decode := local_engine(head, max_total_tokens=1024)
    )
    assert is_greedy_answer(head.target, PROMPTS[1], pair.generate(PROMPTS[1], 8)[0])
    assert decode.stats.spec_drafts_total and not decode.stats.prompt_tokens_computed_total


@pytest.mark.parametrize("family", ["deepseek_v32", "glm4_moe", "qwen3_5_moe_text"])
def test_seeded_answers_are_the_same_through_a_cluster_and_a_failover(tiny_model, tmp_path, family):
    """At this temperature the seed decides most tokens, so even a random head's drafts are often accepted."""
    head, prompt = with_mtp_head(tiny_model(family), family, tmp_path), PROMPTS[1]
    sampling = {"temperature": 6.0, "sampling_seed": 7}
    (answer,) = LocalEngine(head.target).generate([prompt], Sampling(100, 6.0, seed=7))
    with Cluster(head.path, *flags_of(head)[2:], prefill=("--tp-size", 2), router=SPLIT) as cluster:
        assert generate(cluster.router, prompt, 30, **sampling) == answer[:30]
        assert cluster.decode.metric("twostroke_spec_accepted_tokens_total") > 5
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        body = greedy(prompt, len(answer), **sampling) | {"stream": True}
        with open_request(f"{cluster.router.url}/generate", body) as response:
            next(events := stream_events(response)), next(events)
            cluster.decode.kill()
            *_, last = events
        assert last["output_ids"] == answer and cluster.router.metric("twostroke_retries_total") > 0


def test_a_worker_with_a_head_does_not_pair_with_one_without(trained):
    flags = "--model", trained.target, *CPU, "--max-total-tokens", 256
    with start("prefill", *flags) as prefill, start("decode", *flags_of(trained)) as decode:
        port = info_of(prefill.wait_ready())["disaggregation_bootstrap_port"]
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1}
        status, answer = decode.wait_ready().post("/generate", greedy([1, 2], 2) | room)
        assert status == 503
        assert "the draft head (--speculative-algorithm) is none on prefill and EAGLE-3" in str(answer)
