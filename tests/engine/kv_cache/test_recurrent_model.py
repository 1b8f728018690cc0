"""A real engine with recurrent layers gives transformers' tokens, whatever happens to a request's state."""

import copy
from queue import SimpleQueue

import pytest
import torch

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.harness.real_pair import RealPair
from support.harness.thread_ranks import ThreadGroup, build_model, on_all, rank_of
from support.models import fp8_models  # noqa: F401 (it registers the attention function "fp8_kv")
from support.models.nan_models import POISON, write_poisoned
from support.models.tiny_models import is_greedy_answer, random_prompts, reference_logits, reference_model
from support.servers.processes import wait_until
from twostroke.common.config.hicache import HiCacheSettings
from twostroke.common.distributed.ranks import RankPosition
from twostroke.common.page_hashes import checkpoint_of
from twostroke.common.protocol.engine import Flush, Sampling, Scoring, Submit, unpack_logprobs
from twostroke.engine.distributed.pipeline import Pipeline
from twostroke.engine.kv_cache.tensors import allocate
from twostroke.engine.request import Request, sampling_of
from twostroke.engine.runner.model_runner import ModelRunner

FAMILY = "qwen3_5_text"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def hybrid(tiny_model):
    return tiny_model(FAMILY)


@pytest.fixture(scope="module", params=DEVICES)
def engine(hybrid, request):
    return LocalEngine(hybrid, device=request.param, dtype="float32", chunked_prefill_size=200)


class LateMasks:
    """A grammar that allows only even tokens, and whose masks come only when the test calls `finish`."""

    def __init__(self, vocab_size):
        self._even = b"\x55" * (-(-vocab_size // 32) * 4)
        self.finish()

    def advance(self, token):
        self.mask = None

    def finish(self):
        self.mask = self._even


def cached_tokens(engine, model, prompt, count):
    """Runs one request, checks its tokens, and returns them with the number of cached prompt tokens."""
    before = engine.stats.prompt_tokens_cached_total
    (answer,) = engine.generate([prompt], count)
    assert is_greedy_answer(model, prompt, answer)
    return answer, engine.stats.prompt_tokens_cached_total - before


def run_together(engine, *requests):
    """Runs the requests until the engine is idle, and returns the events of each."""
    for request in requests:
        engine.scheduler.add(request)
    while not engine.scheduler.idle:
        assert engine.advance()
    engine.scheduler.pool.audit([])
    events, engine.scheduler.outbox = engine.scheduler.outbox, []
    return [
        [event for owner, event in events if owner.request_id == request.request_id] for request in requests
    ]


def reference_logprobs(model, tokens):
    """Returns transformers' logprob of each token after the first."""
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def scored(engine, prompt, prompt_from):
    """Returns the logprobs from `prompt_from` to the end of an answer, that answer, and the cached tokens."""
    (events,) = run_together(
        engine, Request("r", list(prompt), Sampling(3, scoring=Scoring(0, (), prompt_from)))
    )
    scores = [*map(unpack_logprobs, events[0].prompt_logprobs), *(event.logprobs for event in events)]
    return torch.tensor([each.logprob for each in scores]), tokens_of(events), events[0].cached_tokens


def test_later_turns_resume_from_the_checkpoints_of_a_chunked_prompt_and_of_its_answer(engine, hybrid):
    prompt, question = random_prompts(505, 20)
    answer, cached = cached_tokens(engine, hybrid, prompt, 3)
    assert (cached, cached_tokens(engine, hybrid, prompt[:-3] + question, 3)[1]) == (0, 384)
    longer = prompt + answer + random_prompts(128, seed=1)[0]  # Its answer passes the 640th token.
    answer, cached = cached_tokens(engine, hybrid, longer, 8)
    assert (cached, cached_tokens(engine, hybrid, longer + answer + question, 3)[1]) == (384, 640)


def test_each_sample_has_a_state_of_its_own(engine):
    (prompt,), sampling = random_prompts(21, seed=2), Sampling(6, temperature=1.0, samples=3, seed=7)
    (events,) = run_together(engine, request := Request("r", list(prompt), sampling))
    samples = [tokens_of(events, sample) for sample in range(3)]
    assert samples == engine.generate([prompt] * 3, [sampling_of(sampling, each) for each in range(3)])
    assert request.finished and len(set(map(tuple, samples))) == 3


def test_a_position_whose_grammar_mask_is_late_is_not_applied_to_the_state_twice(engine, hybrid, monkeypatch):
    (prompt, other), executor = random_prompts(19, 30, seed=3), engine.engine.executor
    masks, forward, resampled = LateMasks(engine.loaded.source.config.vocab_size), executor.forward, []

    def record_forward(batch, track_completion):
        resampled.extend(batch.resampled_spans)
        forward(batch, track_completion)

    monkeypatch.setattr(executor, "forward", record_forward)
    engine.scheduler.add(plain := Request("plain", list(other), Sampling(20)))
    engine.scheduler.add(request := Request("r", list(prompt), Sampling(6, grammar="even"), constraint=masks))
    while not engine.scheduler.idle:
        engine.advance()
        if not request.steps_in_flight:
            masks.finish()
    engine.scheduler.outbox.clear()
    answer = request.tokens[len(prompt) :]
    assert answer == (2 * torch.argmax(reference_logits(hybrid, prompt, answer)[:, ::2], -1)).tolist()
    assert len(resampled) == 5 and is_greedy_answer(hybrid, other, plain.tokens[len(other) :])


def test_a_retracted_request_starts_again_from_a_zero_state(engine, hybrid):
    pool, prompts = engine.scheduler.pool, random_prompts(30, 31, seed=4)
    before = engine.stats.num_retractions_total
    requests = [Request("r", list(prompt), Sampling(12)) for prompt in prompts]
    for request in requests:
        engine.scheduler.add(request)
    engine.advance()
    rest = pool.allocate(pool.available)  # Neither request can get its third page.
    while engine.stats.num_retractions_total == before:
        assert engine.advance()
    pool.release(rest)
    engine.generate([], 1)
    for prompt, request in zip(prompts, requests, strict=True):
        assert is_greedy_answer(hybrid, prompt, request.tokens[len(prompt) :])


def test_the_state_crosses_a_hand_off_with_and_without_cached_prefixes(engine, hybrid):
    decode = LocalEngine(hybrid, dtype="float32")
    pair, (prompt, question) = RealPair(engine, decode), random_prompts(300, 9, seed=5)
    for turn, resumed in (prompt, 0), (prompt + question, 256):
        answer, cached = pair.generate(turn, 4)
        assert is_greedy_answer(hybrid, turn, answer) and cached == resumed
    assert decode.stats.prompt_tokens_computed_total == 0


def test_a_checkpoint_is_loaded_from_host_memory_and_from_storage(hybrid, tmp_path):
    tiers = HiCacheSettings(
        enable_hierarchical_cache=True,
        hicache_storage_backend="file",
        hicache_storage_path=str(tmp_path),
        hicache_storage_prefetch_policy="wait_complete",
    )
    (prompt,) = random_prompts(300)

    def run():
        (events,) = client.run(Submit("r", prompt, Sampling(3)))
        assert is_greedy_answer(hybrid, prompt, tokens_of(events))
        wait_until(lambda: not client.status().stats.hicache_pending_pages)
        stats = client.status().stats
        loaded, read = stats.hicache_loaded_pages_total, stats.hicache_storage_read_pages_total
        return events[0].cached_tokens, loaded, read

    with served(hybrid, tiers=tiers, dtype="float32") as client:
        state_pages = client.loaded.limits.kv_specs.num_state_pages
        assert run() == (0, 0, 0)
        assert client.engine.scheduler.pool.flush()  # The engine is idle. Host memory keeps its pages.
        assert run() == (256, 16 + state_pages, 0)
        assert client.status(Flush).flushed
        assert run() == (256, 2 * (16 + state_pages), 18 + state_pages)


def test_prompt_logprobs_resume_only_from_a_checkpoint_before_the_first_scored_token(engine, hybrid):
    (prompt,) = random_prompts(300, seed=6)
    for prompt_from, resumed in (1, 0), (257, 256), (256, 0):
        logprobs, answer, cached = scored(engine, prompt, prompt_from)
        expected = reference_logprobs(reference_model(hybrid), prompt + answer)[prompt_from - 1 :]
        torch.testing.assert_close(logprobs, expected, atol=2e-3, rtol=0)
        assert cached == resumed


def test_an_embedding_is_the_same_from_a_zero_state_and_from_a_checkpoint(engine, hybrid):
    (prompt,) = random_prompts(300, seed=7)
    with torch.no_grad():
        expected = reference_model(hybrid).model(torch.tensor([prompt])).last_hidden_state[0].tolist()
    for resumed in 0, 0, 256:  # The second request saves a checkpoint at its branch point.
        requests = [Request(str(length), prompt[:length], Sampling(1), embed=True) for length in (300, 1)]
        (whole,), (first,) = run_together(engine, *requests)
        assert whole.embedding == pytest.approx(expected[-1], abs=1e-3) and whole.cached_tokens == resumed
        assert first.embedding == pytest.approx(expected[0], abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_with_nan_reaches_neither_a_checkpoint_nor_a_later_request(hybrid, tmp_path, device):
    engine = LocalEngine(write_poisoned(hybrid, tmp_path), device=device, dtype="float32")
    pool, (prompt,) = engine.scheduler.pool, random_prompts(300, seed=8)

    def assert_fails(tokens, sampling):
        (events,) = run_together(engine, Request("r", tokens, sampling))
        assert events[-1].failure.is_nan and not pool.cached_hashes()

    # NaN enters in the last token before the prompt's checkpoint, after it, and before a rolling checkpoint.
    assert_fails([*prompt[:255], POISON, *prompt[256:]], Sampling(3))
    assert_fails([*prompt, POISON], Sampling(3))
    assert_fails(prompt[:255], Sampling(3, logit_bias=((POISON, 100.0),)))
    engine.loaded.kv.fill_(torch.nan)  # A request may get any page that such a state has left.
    assert cached_tokens(engine, hybrid, prompt, 3)[1] == 0
    engine.loaded.kv[[pool.find(name) for name in pool.cached_hashes() if checkpoint_of(name)]] = torch.nan
    assert_fails(list(prompt), Sampling(3))  # A damaged checkpoint fails one request, and is then replaced.
    assert [cached_tokens(engine, hybrid, prompt, 3)[1] for _ in range(2)] == [0, 256]


def assert_resumes_and_forks(engine, model):
    """A long prompt forks into two samples while a short one decodes, first cold and then resumed."""
    short, long = random_prompts(9, 300, seed=9)
    for resumed in 0, 256:
        requests = (
            Request("short", list(short), Sampling(8)),
            Request("long", list(long), Sampling(4, samples=2)),
        )
        decoded, forked = run_together(engine, *requests)
        assert is_greedy_answer(model, short, tokens_of(decoded)) and forked[0].cached_tokens == resumed
        assert is_greedy_answer(model, long, tokens_of(forked, 0))
        assert tokens_of(forked, 1) == tokens_of(forked, 0)


def test_pdmux_passes_states_between_its_two_executors(hybrid):
    engine = LocalEngine(hybrid, dtype="float32", enable_pdmux=True, chunked_prefill_size=100)
    assert_resumes_and_forks(engine, hybrid)


def test_each_of_two_pipeline_stages_saves_and_copies_its_own_part_of_a_state(hybrid, monkeypatch):
    engine, links = LocalEngine(hybrid, dtype="float32"), {pair: SimpleQueue() for pair in ((0, 1), (1, 0))}
    runner, pages = engine.loaded.runner, len(engine.loaded.kv) + 1

    def load(place):
        source, sharding, layout = rank_of(hybrid, 0, 1, stage=place.stage, stages=2)
        model = build_model(hybrid, source, sharding, cos_sin=source.cos_sin(320))
        model.load_weights(model.ctx.checkpoint)
        kv, pipeline = (
            allocate(layout, pages, runner.device),
            Pipeline(place, ThreadGroup(place.worker_rank, links)),
        )
        return ModelRunner(model, model.ctx.kernels, kv, layout, runner.max_running, 20, pipeline)

    stages = [load(RankPosition.of(rank, 2, 2)) for rank in range(2)]  # They replace the engine's one runner.
    monkeypatch.setattr(runner, "forward", lambda step, *_, **__: on_all(stages, lambda r: r.forward(step)))
    monkeypatch.setattr(runner, "sample", lambda *step: on_all(stages, lambda r: r.sample(*step)))
    assert_resumes_and_forks(engine, hybrid)


def test_an_fp8_kv_cache_rounds_keys_and_values_but_not_the_state(hybrid):
    engine = LocalEngine(hybrid, dtype="float32", kv_cache_dtype="fp8_e4m3")
    reference, (prompt,) = copy.deepcopy(reference_model(hybrid)), random_prompts(300, seed=10)
    reference.set_attn_implementation("fp8_kv")
    for module in reference.modules():
        module.kv_scales = 1.0, 1.0
    for resumed in 0, 256:
        logprobs, answer, cached = scored(engine, prompt, 257)
        errors = (logprobs - reference_logprobs(reference, prompt + answer)[256:]).abs()
        # Float32 error can round a few keys to the next FP8 value. Without any rounding the median is 0.035.
        assert errors.median() < 1e-3 and errors.max() < 0.05 and cached == resumed
