"""A real engine with recurrent layers gives transformers' tokens, whatever happens to a request's state."""

import pytest
import torch

from support.harness.real_engine import LocalEngine, served, tokens_of
from support.harness.real_pair import RealPair
from support.models.tiny_models import is_greedy_answer, random_prompts, reference_logits
from support.servers.processes import wait_until
from twostroke.common.config.hicache import HiCacheSettings
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Flush, Sampling, Submit
from twostroke.engine.request import Request, sampling_of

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


def test_later_turns_resume_from_the_checkpoints_of_a_chunked_prompt_and_of_its_answer(engine, hybrid):
    prompt, question = random_prompts(505, 20)
    answer, cached = cached_tokens(engine, hybrid, prompt, 3)
    assert (cached, cached_tokens(engine, hybrid, prompt[:-3] + question, 3)[1]) == (0, 384)
    longer = prompt + answer + random_prompts(128, seed=1)[0]  # Its answer passes the 640th token.
    answer, cached = cached_tokens(engine, hybrid, longer, 8)
    assert (cached, cached_tokens(engine, hybrid, longer + answer + question, 3)[1]) == (384, 640)


def test_each_sample_has_a_state_of_its_own(engine):
    (prompt,), sampling = random_prompts(21, seed=2), Sampling(6, temperature=1.0, samples=3, seed=7)
    engine.scheduler.add(request := Request("r", list(prompt), sampling))
    while engine.advance():
        pass
    events = [event for _, event in engine.scheduler.outbox]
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


def test_speculation_is_refused_at_start_up(hybrid):
    with pytest.raises(SetupError, match=r"speculative decoding .* recurrent"):
        LocalEngine(hybrid, speculative_algorithm="NGRAM")
