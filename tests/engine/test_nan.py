"""A request for which the model gives NaN fails alone. The engine stops only if good prompts fail too."""

import itertools
import shutil

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

from support.harness.hicache import PROMPT, HiCacheHarness
from support.harness.real_engine import LocalEngine, served, tokens_of
from support.harness.scripted_drafts import ALWAYS_NGRAM, script_drafts
from support.harness.thread_ranks import on_all, runners_on_ranks
from support.models.nan_models import POISON, write_poisoned
from support.models.tiny_models import (
    EOS,
    VOCAB_SIZE,
    is_greedy_answer,
    random_prompts,
    reference_tokens,
    write_model,
)
from support.servers.processes import wait_until
from twostroke.common.config.hicache import HiCacheSettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Flush, Sampling, Scoring, Submit
from twostroke.engine.nan_guard import NAN_FAILURE
from twostroke.engine.request import Request
from twostroke.engine.scheduler.output import PageUpdate, RunnerOutput, SchedulerOutput, TokenSpan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SAMPLES_POISON = ((POISON, 100.0),)  # as a logit_bias, so that the first decode step turns NaN


@pytest.fixture(params=DEVICES)
def local(request, model):
    return LocalEngine(model, device=request.param, max_running_requests=8, chunked_prefill_size=50)


@pytest.fixture(scope="module")
def poisoned(model, tmp_path_factory):
    return write_poisoned(model, tmp_path_factory.mktemp("poisoned"))


def spoil_logits(local, value, calls):
    """Sets one logit of each row to `value`, in the listed calls of the LM head."""
    model, counted = local.loaded.runner._model, itertools.count()

    def head(hidden, real=model.compute_logits):
        logits = real(hidden)
        if next(counted) in calls:
            logits[:, 7] = value
        return logits

    model.compute_logits = head


def run_alone(local, request):
    """Returns the request's events."""
    local.scheduler.add(request)
    while not local.scheduler.idle:
        local.engine.advance()
    local.scheduler.pool.audit([])
    events = [event for _, event in local.scheduler.outbox]
    local.scheduler.outbox.clear()
    return events


def has_failed_for_nan(events):
    failure = events[-1].failure
    return failure and failure.is_nan and (failure.status, failure.message) == (400, NAN_FAILURE.message)


def test_no_token_comes_of_logits_that_are_not_finite_and_the_engine_goes_on(local, model):
    (prompt,), head = random_prompts(20), local.loaded.runner._model.compute_logits
    options = [{}, {"temperature": 1.0, "top_p": 0.5}, {"logit_bias": ((7, -100.0),)}, {"samples": 2}]
    for value, step, more in itertools.product([torch.nan, torch.inf, -torch.inf], [0, 3], options):
        spoil_logits(local, value, [step])
        *tokens, _ = events = run_alone(local, Request("r", prompt.copy(), Sampling(9, **more)))
        assert has_failed_for_nan(events)
        assert [event.position for event in tokens] == sorted([*range(step)] * more.get("samples", 1))
        assert not local.scheduler.pool.cached_hashes()
        local.loaded.runner._model.compute_logits = head
    assert local.generate([prompt], 9) == [reference_tokens(model, prompt, 9)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_logprobs_of_a_prompt_are_not_sent(local, value):
    spoil_logits(local, value, [0])
    events = run_alone(local, Request("r", *random_prompts(20), Sampling(1, scoring=Scoring(prompt_from=1))))
    assert len(events) == 1 and has_failed_for_nan(events)


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("has_served", [False, True])
def test_an_engine_whose_known_good_prompts_fail_too_stops_and_blames_no_request(local, embed, has_served):
    if has_served:
        local.generate(random_prompts(20), 2)
    local.loaded.runner._model.final_norm.kernel_args.weight[5] = torch.nan
    with pytest.raises(SetupError, match="even for a known good prompt"):
        run_alone(local, Request("r", [1, 2, 3], Sampling(1), embed=embed))
    assert not local.scheduler.outbox


def test_a_model_that_overflows_on_the_health_checks_prompt_keeps_its_engine(model, tmp_path):
    local = LocalEngine(write_poisoned(model, tmp_path, token=0))
    local.generate([[5, 6, 7]], 1)
    assert has_failed_for_nan(run_alone(local, Request("r", [5, 0, 7], Sampling(1))))


def test_a_damaged_cached_page_fails_one_request_and_is_then_computed_again(local, model):
    (prompt,) = random_prompts(40)
    local.generate([prompt], 1)
    local.loaded.runner._kv[0] = torch.nan
    assert has_failed_for_nan(run_alone(local, Request("r", prompt.copy(), Sampling(5))))
    assert local.generate([prompt], 5) == [reference_tokens(model, prompt, 5)]


def check_that_only_the_poisoned_fail(client, model):
    """The poisoned requests share a batch and a prefix with healthy ones, which then run again."""
    prefix, rest, other = random_prompts(40, 70, 30)
    early, late = [*prefix, POISON, *rest], [*prefix, *rest, POISON]  # in the first chunk, and in the last
    doomed = [
        Submit("", early, Sampling(5)),
        Submit("", late, Sampling(5, temperature=1.0, top_k=5, samples=3)),
        Submit("", early, Sampling(1), embed=True),
        Submit("", [POISON], Sampling(1), embed=True),
        Submit("", early, Sampling(1, scoring=Scoring(2, prompt_from=1))),
        Submit("", other, Sampling(9, logit_bias=SAMPLES_POISON, samples=2)),
    ]
    prompts = [prefix, other, [*prefix, *other]]
    innocent = [Submit("", prompt, Sampling(12)) for prompt in prompts]
    order = [doomed[0], innocent[0], *doomed[1:3], innocent[1], *doomed[3:], innocent[2]]
    for submits in order, innocent:
        for submit, events in zip(submits, client.run(*submits), strict=True):
            if submit in doomed:
                assert has_failed_for_nan(events) and not any(event.embedding for event in events)
                assert {event.token for event in events} <= {POISON, None}
            else:
                assert is_greedy_answer(model, submit.prompt, tokens_of(events))
    wait_until(lambda: client.status().stats.kv_pages_held == 0)
    assert client.status().stats.nan_requests_total == len(doomed)
    pool, config = client.engine.scheduler.pool, client.loaded.source.config
    cached = [*map(pool.find, pool.cached_hashes())]
    # Where the groups do not divide the layers, some pages have a last layer that nobody writes or reads.
    for layer in client.runner._layers_kv[: config.layers - config.layers % len(config.pattern)]:
        assert layer[cached].isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"enable_pdmux": True}),
        ("llama", {"speculative_algorithm": "NGRAM"}),
        ("llama", {"max_total_tokens": 256, "num_reserved_decode_tokens": 0}),  # pages are reused at once
        ("deepseek_v3", {}),  # MLA and experts
        ("gemma3_text", {}),  # sliding windows
    ],
    ids=str,
)
def test_nan_prompts_fail_alone(tiny_model, tmp_path, device, family, settings):
    model = tiny_model(family)
    settings = {"max_running_requests": 8, "chunked_prefill_size": 64} | settings
    with served(write_poisoned(model, tmp_path), device=device, **settings) as client:
        check_that_only_the_poisoned_fail(client, model)


@pytest.mark.parametrize("device", DEVICES)
def test_nan_prompts_fail_alone_beside_a_draft_model_that_turns_nan_too(model, poisoned, device):
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": poisoned}
    with served(poisoned, device=device, max_running_requests=8, chunked_prefill_size=64, **draft) as client:
        check_that_only_the_poisoned_fail(client, model)


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_that_a_sliding_window_has_passed_does_not_stay_in_the_cache(tmp_path, device):
    """The last token's logits are finite here, while the first chunk's pages are not."""
    model = write_model(tmp_path / "clean", "mistral", sliding_window=8)
    local = LocalEngine(write_poisoned(model, tmp_path / "poisoned"), device=device, chunked_prefill_size=64)
    prefix, rest = random_prompts(40, 120)
    assert has_failed_for_nan(run_alone(local, Request("r", [*prefix, POISON, *rest], Sampling(2))))
    assert local.generate([prefix], 5) == [reference_tokens(model, prefix, 5)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("more", [{}, {"kv_cache_dtype": "fp8_e4m3"}, {"quantization": "fp8"}], ids=str)
def test_a_real_float16_overflow_fails_alone(tiny_model, tmp_path, device, more):
    """Gemma multiplies its embeddings by 8 here, which takes 60,000 beyond the range of float16."""
    model = write_poisoned(tiny_model("gemma3_text"), tmp_path, value=60_000)
    innocent = Submit("", *random_prompts(20), Sampling(4))
    with served(model, device=device, dtype="float16", max_running_requests=4, **more) as client:
        doomed, beside = client.run(Submit("", [1, 2, POISON, 3], Sampling(4)), innocent)
        assert has_failed_for_nan(doomed) and len(tokens_of(beside)) == 4


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_that_overflows_fails_its_own_requests_only(model, tiny_adapters, tmp_path, device):
    sound = next(iter(tiny_adapters.values()))
    shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name: tensor.float() * 1e30 for name, tensor in tensors.items()}, path)
    paths, (prompt,) = (f"sound={sound}", f"huge={tmp_path}"), random_prompts(40)
    with served(model, device=device, lora_paths=paths, max_running_requests=4) as client:
        base, *adapted = [
            Submit("", prompt, Sampling(6), adapter=digest, hash_seed=(digest or "").encode()[:32])
            for digest in (None, client.loaded.adapters["sound"], client.loaded.adapters["huge"])
        ]
        of_base, of_sound, of_huge = client.run(base, *adapted)
        assert has_failed_for_nan(of_huge) and tokens_of(of_base) == reference_tokens(model, prompt, 6)
        assert tokens_of(of_sound) == tokens_of(*client.run(adapted[0]))


def test_rank_0_sees_a_nan_in_a_chunk_without_logits_across_ranks_and_stages(poisoned):
    spans = [TokenSpan(0, 0, [1, POISON, 2], None), TokenSpan(1, 0, [1, 2, 3], None)]
    plan = SchedulerOutput(spans, [PageUpdate(row, 0, [row]) for row in range(2)])

    def run_step(runner):
        runner.forward(plan)
        return runner.sample(plan)[1].read([])

    assert on_all(runners_on_ranks(poisoned, 2, stages=2), run_step) == RunnerOutput([], nan_rows={0})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("more", [{}, {"scoring": Scoring(1)}], ids=["plain", "with logprobs"])
def test_a_drafted_token_that_turns_nan_fails_its_request_only_if_it_is_accepted(
    model, tmp_path, monkeypatch, device, more
):
    (prompt,) = random_prompts(20)
    answer = reference_tokens(model, prompt, 12)
    poison = next(token for token in answer[3:] if token not in prompt + answer[:3])
    local = LocalEngine(write_poisoned(model, tmp_path, poison), device=device, **ALWAYS_NGRAM)
    runner, until_poison = local.loaded.runner, answer[: answer.index(poison) + 1]

    script_drafts(monkeypatch, runner, lambda tokens: answer[len(tokens) - len(prompt) :])
    *tokens, _ = events = run_alone(local, Request("r", prompt.copy(), Sampling(12, **more)))
    assert has_failed_for_nan(events) and [event.token for event in tokens] == until_poison
    assert local.stats.spec_accepted_tokens_total

    drafts_before = local.stats.spec_drafts_total
    script_drafts(monkeypatch, runner, lambda tokens: [poison] * 2)
    assert local.generate([prompt], Sampling(len(until_poison), **more)) == [until_poison]
    assert local.stats.spec_drafts_total > drafts_before


@pytest.mark.parametrize("device", DEVICES)
def test_no_page_of_a_nan_prompt_stays_in_any_tier(model, poisoned, tmp_path, device):
    tiers = HiCacheSettings(
        enable_hierarchical_cache=True, hicache_storage_backend="file", hicache_storage_path=str(tmp_path)
    )
    prefix, rest = random_prompts(100, 100)

    def stored_records():
        wait_until(lambda: not client.status().stats.hicache_pending_pages)
        return len(list(tmp_path.glob("*/*.page")))

    with served(
        poisoned, tiers=tiers, device=device, chunked_prefill_size=64, max_running_requests=4
    ) as client:
        client.run(Submit("", prefix, Sampling(1)))
        assert stored_records() == 6 * 2
        assert has_failed_for_nan(*client.run(Submit("", [*prefix, *rest[:20], POISON, *rest], Sampling(1))))
        assert stored_records() == 0
        (events,) = client.run(Submit("", prefix + rest[:15], Sampling(5)))
        assert events[0].cached_tokens == 0 and is_greedy_answer(model, prefix + rest[:15], tokens_of(events))
        assert stored_records() == 7 * 2 and client.status(Flush).flushed


@pytest.mark.parametrize("under_way", ["offload", "write"])
def test_a_copy_that_is_under_way_does_not_bring_a_discarded_page_back(under_way):
    harness = HiCacheHarness({})
    harness.stuck = {under_way}
    request = harness.add(PROMPT)
    harness.run(lambda: request.finished and any(each.kind == under_way for each, _ in harness.commands))
    harness.scheduler.evict_cached_pages(request)
    harness.run(lambda end=harness.now + 1: harness.now > end)
    harness.stuck = set()
    harness.run()
    assert not harness.store and harness.answer() == 0


def test_nan_that_nobody_reads_is_harmless(local, model):
    """A failed prefill worker leaves such pages on a decode worker. The scratch page is spoilt too."""
    local.loaded.runner._kv.fill_(torch.nan)
    prompts = random_prompts(1, 15, 16, 17, 130)
    answers = local.generate(prompts, [Sampling(20, samples=1 + index % 2) for index in range(5)])
    assert answers[::2] == [reference_tokens(model, prompt, 20) for prompt in prompts[::2]]
    assert local.stats.generation_tokens_total == 7 * 20


def test_extreme_sampling_options_cause_no_nan_failure(model, tight):
    everything = range(VOCAB_SIZE)
    penalties = [
        {"repetition_penalty": repetition, "presence_penalty": other, "frequency_penalty": other}
        for repetition, other in ((5e-324, -2.0), (100.0, 2.0))
    ]
    biases = [{"logit_bias": tuple((token, bias) for token in everything)} for bias in (-100.0, 100.0)]
    draws = [{}, {"temperature": 1e-5, "top_p": 5e-324}, {"temperature": 100.0, "top_k": 1, "min_p": 1.0}]
    bans = [
        {"stop_token_ids": frozenset(everything[1:]), "min_new_tokens": 6},
        {"grammar": LLMatcher.grammar_from_regex("a+"), "min_new_tokens": 6, "scoring": Scoring(3)},
    ]
    submits = [
        Submit("", [0, EOS, 64], Sampling(6, **a | b | c | d))
        for a, b, c, d in itertools.product(penalties, biases, draws, bans)
    ]
    (prompt,) = random_prompts(20)
    bystander, *answers = tight.run(Submit("", prompt, Sampling(30)), *submits)
    assert tokens_of(bystander) == reference_tokens(model, prompt, 30)
    assert [tokens_of(events) for events in answers] == [[0] * 6, [64] * 6] * (len(submits) // 2)
