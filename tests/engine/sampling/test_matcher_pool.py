"""The matcher pool keeps to its budget, and one sequence's grammar does not fail or block another's."""

import json
import queue
import random
import threading
import time

import pytest
from llguidance import LLMatcher, LLParserLimits

from support.grammar_checks import BYTES
from twostroke.common.protocol.grammar_cost import mark_as_slow
from twostroke.engine.sampling.matcher_pool import MatcherPool, fuel_spent, raise_if_failed

GROWING = "start: /.* .{1000}/"  # nearly every byte makes new lexer states


def compiler(**limits):
    return lambda grammar: LLMatcher(BYTES, grammar, log_level=0, limits=LLParserLimits(**limits))


def open_sequence(pool, grammar):
    return pool.open(grammar, lambda: False)


def step(sequences, tokens):
    """Advances each sequence by its tokens. Returns the mask of each, or its failure."""
    masks, finished = {}, queue.SimpleQueue()
    for index, (sequence, new_tokens) in enumerate(zip(sequences, tokens, strict=True)):

        def job(matcher, index=index):
            masks[index] = matcher.compute_bitmask()
            raise_if_failed(matcher)

        sequence.run(list(new_tokens), job, lambda failure, index=index: finished.put((index, failure)))
    failures = dict(finished.get(timeout=120) for _ in sequences)
    return [failures[index] or masks[index] for index in range(len(sequences))]


def random_steps(num_sequences, num_steps, num_bytes=1):
    rng = random.Random(0)
    return [[rng.choices(b"a ", k=num_bytes) for _ in range(num_sequences)] for _ in range(num_steps)]


def test_llguidance_reports_the_fuel_that_the_pool_charges_by():
    matcher = compiler()(GROWING)
    matcher.compute_bitmask()
    before = fuel_spent(matcher)
    matcher.consume_tokens(list(b"a a  a"))
    matcher.compute_bitmask()
    assert 0 < before < fuel_spent(matcher) and not matcher.is_error()


@pytest.mark.parametrize("num_grammars", [1, 12])
def test_sequences_keep_their_masks_within_a_small_budget(num_grammars):
    grammars = [f"start: /.* .{{{60 + index % num_grammars}}}/" for index in range(12)]
    small, large = (MatcherPool(compiler(), megabytes * 2**20, num_cores=1) for megabytes in (4, 1000))
    evicted, kept = ([open_sequence(pool, grammar) for grammar in grammars] for pool in (small, large))
    for tokens in random_steps(12, 60, num_bytes=2):
        masks = step(evicted, tokens)
        assert masks == step(kept, tokens) and all(isinstance(mask, bytes) for mask in masks)
        assert small.used_bytes() < 1.5 * small.budget_bytes
    assert small.num_evictions and not large.num_evictions


def test_sequences_that_share_a_lexer_do_not_share_its_limit_on_states():
    pool = MatcherPool(compiler(max_lexer_states=2000), 2**30, num_cores=1)
    sequences = [open_sequence(pool, GROWING) for _ in range(16)]
    for tokens in random_steps(16, 60):
        assert all(isinstance(mask, bytes) for mask in step(sequences, tokens))


def test_a_sequence_that_is_too_complex_fails_with_advice_and_its_neighbour_goes_on():
    pool = MatcherPool(compiler(), 2**30, num_cores=1)
    sequences = [open_sequence(pool, r"start: /b+|(\w{1,20} ?){1,200}!/") for _ in range(2)]
    failure = None
    for _ in range(200):
        failure, neighbour = step(sequences, [b"a", b""])
        assert isinstance(neighbour, bytes)
        if not isinstance(failure, bytes):
            break
    assert failure.status == 400 and "lower its repeat counts" in failure.message


def test_a_sequence_that_alone_outgrows_the_budget_fails_and_names_the_flag():
    pool = MatcherPool(compiler(), 2**20, num_cores=1)
    [failure] = step([open_sequence(pool, GROWING)], random_steps(1, 1, num_bytes=20_000)[0])
    assert failure.status == 400 and "--grammar-cache-size-mb" in failure.message


def test_a_cheap_grammar_goes_ahead_of_those_that_have_had_more_time():
    pool, served = MatcherPool(compiler(), 2**30, num_cores=1), queue.SimpleQueue()
    cheap, *costly = (open_sequence(pool, f'start: "{index}"') for index in range(9))
    running, released = threading.Semaphore(0), threading.Semaphore(0)

    def spend_cpu_time(_):
        end_s = time.thread_time() + 0.02
        while time.thread_time() < end_s:
            pass

    def block(_):
        running.release()
        assert released.acquire(timeout=120)

    for sequence in costly[2:]:
        sequence.run([], spend_cpu_time, served.put)
    assert [served.get(timeout=120) for _ in costly[2:]] == [None] * 6
    for sequence in costly[:2]:
        sequence.run([], block, lambda _: None)
        assert running.acquire(timeout=120)
    for sequence in (*costly[2:], cheap):
        sequence.run([], lambda _: None, lambda _, sequence=sequence: served.put(sequence))
    released.release()
    assert served.get(timeout=120) is cheap
    released.release()


def test_grammars_that_are_slow_to_compile_leave_the_threads_to_others():
    released = threading.Event()

    def compile_grammar(grammar):
        assert "slow_" not in grammar or released.wait(120)
        return compiler()(grammar)

    pool, finished = MatcherPool(compile_grammar, 2**30, num_cores=1), queue.SimpleQueue()
    texts = (json.dumps({"grammars": [{"name": "main", "lark_grammar": f'start: "{n}"'}]}) for n in range(4))
    slow = [open_sequence(pool, mark_as_slow(text, 2**20)) for text in texts]
    for sequence in slow:
        sequence.run([], lambda _: None, finished.put)
    assert isinstance(step([open_sequence(pool, 'start: "a"')], [b""])[0], bytes)
    released.set()
    assert [finished.get(timeout=120) for _ in slow] == [None] * 4
    assert pool.used_bytes() >= 4 * 2**20
