"""A real engine gives the same answers with speculation as without, in float32."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from llguidance import LLMatcher

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.harness.scripted_drafts import ALWAYS_NGRAM, mostly_right, script_drafts
from support.models.tiny_models import (
    EOS,
    random_prompts,
    reference_model,
    reference_tokens,
    write_draft_of,
    write_model,
)
from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Resume, Sampling, Scoring, Submit
from twostroke.engine.kernels.attention.interface import MhaHeadShape
from twostroke.engine.kernels.triton_backend import TritonKernels
from twostroke.engine.loader.memory_plan import plan_memory
from twostroke.engine.loader.rank_config import build_rank_config
from twostroke.engine.runner.cuda_graphs import graph_shapes
from twostroke.engine.runner.input_batch import HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, Speculation, TokenSpan, draft_placeholders
from twostroke.engine.speculation.draft_config import build_draft_config
from twostroke.engine.speculation.draft_lengths import MAX_DRAFTING_REQUESTS, DraftLengths

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Among so few tokens, an n-gram draft is often right, and penalties matter.
FEW = {"logit_bias": ((64, 30.0), (65, 30.0), (66, 30.0))}
PENALTIES = {"repetition_penalty": 1.02, "presence_penalty": 0.3, "frequency_penalty": 0.3}
GRAMMAR = {"grammar": LLMatcher.grammar_from_regex(r"(abc[ab]é){5,}")}
STOP = {"stop_token_ids": frozenset([66]), "min_new_tokens": 21}
# This pool is so small that the engine retracts once a few requests run together.
SMALL_POOL = {"max_total_tokens": 192, "num_reserved_decode_tokens": 0, "max_running_requests": 5}
OPTIONS = {
    "greedy": {"temperature": 0.0},
    "seeded": {"top_k": 50, "top_p": 0.9},
    "penalties": FEW | PENALTIES,
    "stop": FEW | STOP,
    "grammar": GRAMMAR,
    "logprobs": {"scoring": Scoring(3, (5, EOS), prompt_from=1)},
    "samples": {"samples": 3},
    "all": FEW | PENALTIES | GRAMMAR | {"samples": 2, "scoring": Scoring(2), "min_new_tokens": 35},
}


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    return write_draft_of(model, tmp_path_factory.mktemp("draft"))


def standalone(draft, adapts=False):
    """Unless the length `adapts`, a busy machine cannot make the engine stop drafting."""
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    return settings | {"disable_adaptive_speculation": not adapts}


def wait_for_masks(engine):
    engine.executor.forward_done = lambda: False


@pytest.fixture(scope="module")
def plain(model):
    with served(model) as client:
        yield client


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def drafting(model, draft, device):
    with served(model, device=device, **SMALL_POOL, **standalone(draft)) as client:
        wait_for_masks(client.engine)
        yield client


@pytest.fixture(scope="module")
def looking_up(model, device):
    with served(model, device=device, **SMALL_POOL, **ALWAYS_NGRAM) as client:
        wait_for_masks(client.engine)
        yield client


def summary(events):
    return sorted((event.sample, event.position, event.token, event.finish) for event in events)


def numbers(events):
    scores = [e.logprobs for e in sorted(events, key=lambda e: (e.sample, e.position)) if e.logprobs]
    return [n for s in scores for n in (s.logprob, *s.top_tokens, *s.top, *s.of_token_ids)]


def assert_same_answers(client, submits, expected):
    """Returns how many drafted tokens were accepted, and how many were not."""
    before = client.status().stats
    for events, wanted in zip(client.run(*submits), expected, strict=True):
        assert summary(events) == summary(wanted)
        assert numbers(events) == pytest.approx(numbers(wanted), abs=1e-3)
    after = client.status().stats
    accepted = after.spec_accepted_tokens_total - before.spec_accepted_tokens_total
    return accepted, after.spec_drafted_tokens_total - before.spec_drafted_tokens_total - accepted


@pytest.mark.parametrize("option", OPTIONS)
def test_the_same_answer_with_drafts_that_are_right_and_wrong(
    plain, drafting, looking_up, monkeypatch, option
):
    sampling = Sampling(40, **{"temperature": 1.0, "seed": 3} | OPTIONS[option])
    submits = [Submit("", prompt, sampling) for prompt in random_prompts(7, 30, seed=option)]
    expected = plain.run(*submits)
    accepted, _ = assert_same_answers(drafting, submits, expected)
    is_unknown_to_draft_model = "logit_bias" in OPTIONS[option] or option == "grammar"
    assert accepted or is_unknown_to_draft_model

    answers = [
        submit.prompt + tokens_of(events, sample)
        for submit, events in zip(submits, expected, strict=True)
        for sample in range(sampling.samples)
    ]
    script_drafts(monkeypatch, looking_up.loaded.runner, mostly_right(answers))
    accepted, rejected = assert_same_answers(looking_up, submits, expected)
    assert accepted > 8 and rejected


def test_the_same_answer_through_retractions_and_after_a_resume(plain, drafting):
    submits = [Submit("", prompt, Sampling(50, 0.7, seed=5)) for prompt in random_prompts(*[15] * 5)]
    expected, before = plain.run(*submits), drafting.status().stats.num_retractions_total
    assert all(assert_same_answers(drafting, submits, expected))
    assert drafting.status().stats.num_retractions_total > before
    rest = Submit(
        "", submits[0].prompt + tokens_of(expected[0])[:13], submits[0].sampling, resume=Resume(0, 13)
    )
    assert assert_same_answers(drafting, [rest], [expected[0][13:]])[0]


def test_ngram_drafts_leave_the_answer_as_it_is(plain, looking_up):
    submits = [Submit("", [1, 2, 3], Sampling(60, heat, **FEW)) for heat in (0.0, 1.0)]
    submits += [Submit("", prompt * 3, Sampling(30)) for prompt in random_prompts(9)]
    assert all(assert_same_answers(looking_up, submits, plain.run(*submits)))


def test_ngram_drafts_come_from_a_prefix_that_the_cache_supplied(looking_up):
    """The bias makes the answer 64, 64, and so on, which only the cached first page has seen."""
    submit = Submit("", [7, 64, 64, 64, 64, 64, *range(100, 120), 7], Sampling(6, logit_bias=((64, 100.0),)))
    looking_up.run(Submit("", submit.prompt, Sampling(1)))
    before = looking_up.status().stats
    (events,) = looking_up.run(submit)
    accepted = looking_up.status().stats.spec_accepted_tokens_total - before.spec_accepted_tokens_total
    assert (events[0].cached_tokens, tokens_of(events), accepted) == (16, [64] * 6, 4)


@pytest.mark.parametrize("more", [{"enable_pdmux": True}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_the_same_answer_with_pdmux_and_with_an_fp8_cache(model, draft, device, more):
    engine = LocalEngine(model, device=device, **more, **standalone(draft))
    prompts, alone = random_prompts(5, 12), LocalEngine(model, device=device, **more)
    assert engine.generate(prompts, 16) == alone.generate(prompts, 16)
    assert engine.stats.spec_accepted_tokens_total


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_recurrent_state_drops_rejected_tokens_and_saves_its_checkpoints(
    tiny_model, monkeypatch, device, family
):
    model, (long, short) = tiny_model(family), random_prompts(240, 9)
    submits = [
        Submit("", long, Sampling(30)),
        Submit("", short, Sampling(20, 1.0, seed=1, samples=2, **GRAMMAR)),
    ]
    with (
        served(model) as plain,
        served(model, device=device, max_running_requests=4, **ALWAYS_NGRAM) as client,
    ):
        expected = plain.run(*submits)
        answers = [long + tokens_of(expected[0]), *(short + tokens_of(expected[1], n) for n in range(2))]
        script_drafts(monkeypatch, client.loaded.runner, mostly_right(answers))
        assert all(assert_same_answers(client, submits, expected))
        next_turn = Submit("", answers[0], Sampling(4))
        (events,) = client.run(next_turn)
        assert events[0].cached_tokens == 256 and tokens_of(events) == tokens_of(*plain.run(next_turn))


@pytest.mark.parametrize(
    ("family", "drafts", "pdmux"),
    [
        ("deepseek_v3", "deepseek_v3", True),
        ("mixtral", "deepseek_v3", False),
        ("deepseek_v3", "qwen3", False),
    ],
)
def test_moe_and_mla_models_work_as_draft_and_as_target(tiny_model, device, family, drafts, pdmux):
    model, prompts = tiny_model(family), random_prompts(5, 70)
    alone = LocalEngine(model, device=device)
    engine = LocalEngine(model, device=device, enable_pdmux=pdmux, **standalone(tiny_model(drafts)))
    assert engine.generate(prompts, 12) == alone.generate(prompts, 12)
    assert engine.loaded.fingerprint == alone.loaded.fingerprint
    drafted, accepted = engine.stats.spec_drafted_tokens_total, engine.stats.spec_accepted_tokens_total
    assert drafted and (accepted == drafted) == (family == drafts)


def test_a_draft_model_that_is_never_right_is_soon_paused(model, tmp_path):
    engine = LocalEngine(model, **standalone(write_model(tmp_path, "llama", seed=1), adapts=True))
    (prompt,) = random_prompts(20)
    assert engine.generate([prompt], 300) == [reference_tokens(model, prompt, 300)]
    assert 0 < engine.stats.spec_drafted_tokens_total < 60  # of 1,200 at four a step


def test_sampled_tokens_follow_the_models_distribution_and_not_the_drafts(model, tmp_path):
    """All 16 answers of four tokens under a top-k of 2, with a draft model that is often wrong."""
    engine = LocalEngine(model, **standalone(write_draft_of(model, tmp_path, 0.03)), max_running_requests=30)
    prompt, draws = [5, 6, 7], 600
    chances = {(): 1.0}
    for _ in range(4):
        with torch.no_grad():
            best = (
                reference_model(model)(torch.tensor([[*prompt, *each] for each in chances]))
                .logits[:, -1]
                .topk(2)
            )
        rows = zip(chances.items(), best.indices.tolist(), best.values.softmax(-1).tolist(), strict=True)
        chances = {(*s, t): p * q for (s, p), tokens, qs in rows for t, q in zip(tokens, qs, strict=True)}

    answers = engine.generate([prompt] * draws, [Sampling(4, 1.0, 2, seed=n) for n in range(draws)])
    counts, stats = Counter(map(tuple, answers)), engine.stats
    assert counts.keys() <= chances.keys()
    assert draws / 5 < stats.spec_accepted_tokens_total < stats.spec_drafted_tokens_total - draws / 5
    freedom = len(chances) - 1
    chi_square = sum((counts[each] - draws * p) ** 2 / (draws * p) for each, p in chances.items())
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("sizes", [(320, 384), (384, 320)], ids=str)
def test_vocabularies_may_be_padded_differently(tmp_path, sizes):
    model, draft = (write_model(tmp_path / str(size), "llama", vocab_size=size) for size in sizes)
    engine, prompt = LocalEngine(model, **standalone(draft)), [sizes[0] - 1, 5]
    assert engine.generate([prompt], 30) == [reference_tokens(model, prompt, 30)]
    assert engine.stats.spec_drafted_tokens_total


def test_a_draft_model_that_does_not_fit_is_refused(model, tmp_path):
    def refusal(draft):
        with pytest.raises(SetupError, match="cannot use the draft model") as caught:
            LocalEngine(model, **standalone(str(draft)))
        return str(caught.value)

    assert "does not exist" in refusal(tmp_path / "missing")
    assert "it embeds 300 of the 318 tokens" in refusal(write_model(tmp_path, "llama", vocab_size=300))
    tokenizer = json.loads((path := Path(tmp_path, "tokenizer.json")).read_text())
    tokenizer["model"]["vocab"] |= {"a": 65, "b": 64}
    path.write_text(json.dumps(tokenizer))
    assert "its id for 'a' is 65 and the model's is 64" in refusal(tmp_path)
    path.unlink()
    assert "it has 300 tokens and the model has 320" in refusal(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_draft_model_gets_a_tenth_of_the_kv_memory(model, draft, tmp_path, monkeypatch, ranks):
    """This holds even if the target model's weights take nearly all of the rank's memory."""
    settings = EngineSettings(model_path=model, tp_size=ranks, mem_fraction_static=0.5, **standalone(draft))
    large = replace(build_rank_config(settings, Ranks(), torch.device("cpu"), tmp_path), weight_bytes=2**32)
    small = build_draft_config(large, tmp_path)
    weight_bytes = large.weight_bytes + small.weight_bytes
    assert small.layout.page_bytes == ranks * large.layout.page_bytes  # The draft model is not sharded.

    def pages(room):
        total = 2 * ranks * (weight_bytes + room * small.layout.page_bytes)
        monkeypatch.setattr("twostroke.engine.loader.memory_plan.memory_of", lambda _: (total, total))
        return [each.pages for each in plan_memory(large, small, Ranks())]

    assert (pages(1000), pages(2)) == ([900 * ranks, 100], [ranks, 1])
    with pytest.raises(SetupError, match=r"take 4\.00 GiB, the draft model's 0\.00 GiB, and its steps"):
        pages(1)


@pytest.mark.parametrize("context", [1, 1024, 32_000])
def test_every_step_with_drafts_fits_a_graph(context):
    """With an H100's tuning, at the 8B shape."""
    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    kernels.num_sms = 66  # the general back end then cuts as many splits as Hopper's does on 132
    kernels.attention.for_mha(MhaHeadShape(32, 8, 128))
    shapes = graph_shapes(kernels, 256, 8192, max_drafts=4)
    graphs = [shape for shape in shapes if not shape.has_prefill and shape.max_decode_len == 5]
    for size in range(1, MAX_DRAFTING_REQUESTS + 1):
        tokens = [0, *draft_placeholders(DraftLengths(4, is_adaptive=False).choose(size, size))]
        spans = [TokenSpan(row, context, tokens, Sampling(1)) for row in range(size)]
        host = HostBatch.of(SchedulerOutput(spans, speculation=Speculation(4, [0] * size)), kernels)
        assert host.fits(next(shape for shape in graphs if shape.num_tokens >= len(host.tokens)))


@pytest.mark.gpu
def test_both_models_stay_on_their_graphs(model, draft, monkeypatch):
    engine, missed = LocalEngine(model, device="cuda", max_running_requests=2, **standalone(draft)), []
    for runner in (
        engine.loaded.runner,
        engine.loaded.draft.runner,
        engine.loaded.runner.speculation.drafter,
    ):

        def replay(*args, real=runner._graphs.replay):
            missed.append((output := real(*args)) is None)
            return output

        monkeypatch.setattr(runner._graphs, "replay", replay)
    prompts = random_prompts(9, 200)
    assert engine.generate(prompts, 60) == [reference_tokens(model, prompt, 60) for prompt in prompts]
    assert engine.stats.spec_accepted_tokens_total and not any(missed)
