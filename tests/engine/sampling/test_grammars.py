"""Grammars on a whole engine, with the real llguidance."""

import json
import re
import threading

import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from support.harness.real_engine import served, tokens_of
from support.models.tiny_models import EOS, random_prompts, write_model
from support.servers.processes import wait_until
from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.engine.sampling import matcher_pool

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "qa", "zzz"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def text_of(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return lambda events, sample=0: tokenizer.decode(tokens_of(events, sample), skip_special_tokens=True)


def matching(regex, count=60, prompt=(1, 2, 3), **more):
    return Submit("", list(prompt), Sampling(count, grammar=LLMatcher.grammar_from_regex(regex), **more))


def test_every_sample_fits_the_schema_and_ends_with_eos_although_that_is_no_stop_token(tight, text_of):
    sampling = Sampling(60, 2.0, samples=20, grammar=LLMatcher.grammar_from_json_schema(SCHEMA))
    (events,) = tight.run(Submit("", [1, 2, 3], sampling))
    answers = [json.loads(text_of(events, sample)) for sample in range(20)]
    assert all(each["a"] in ("x", "qa", "zzz") and isinstance(each["b"], bool) for each in answers)
    assert len(set(map(str, answers))) > 1
    assert [(event.token, event.finish) for event in events if event.finish] == [(EOS, "stop")] * 20


def test_an_answer_is_the_same_alone_and_through_retractions(tight, text_of):
    regex, options = "([a-f][0-9]){20}", {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.5}
    submits = [matching(regex, prompt=prompt, **options) for prompt in random_prompts(*[31] * 8)]
    alone = [text_of(tight.run(submit)[0]) for submit in submits]
    before = tight.status().stats.num_retractions_total
    assert [text_of(events) for events in tight.run(*submits)] == alone
    assert tight.status().stats.num_retractions_total > before
    assert all(re.fullmatch(regex, text) for text in alone)


def test_min_new_tokens_bans_eos_only_while_the_grammar_can_continue(tight, text_of):
    eager = {"logit_bias": ((EOS, 100.0),), "min_new_tokens": 7}
    endless, short = tight.run(matching("[0-9]+", **eager), matching("[0-9]{1,3}", **eager))
    assert [(len(text_of(events)), events[-1].finish) for events in (endless, short)] == [
        (7, "stop"),
        (3, "stop"),
    ]


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (LLMatcher.grammar_from_regex("(a"), "unclosed group"),
        (LLMatcher.grammar_from_json_schema({"type": "nothing"}), "nothing"),
        ("start: missing", "missing"),
        ("", "Empty grammar"),
        ("start: A\nA: /a/ & /b/", "allows none of the model's tokens"),
        ('start: "ab" <[400]>', "400"),
    ],
)
def test_a_bad_grammar_fails_with_the_reason_and_gives_no_token(tight, grammar, reason):
    ((event,),) = tight.run(Submit("", [1], Sampling(9, samples=2, grammar=grammar)))
    assert event.failure.status == 400 and reason in event.failure.message


def test_a_dead_end_is_a_failure_and_not_an_eos(tight):
    (events,) = tight.run(Submit("", [1], Sampling(9, grammar='start: "ab" loop\nloop: loop "c"')))
    assert events[-1].failure.status == 400 and not any(event.token == EOS for event in events)


@pytest.mark.parametrize("slow_call", [1, 3], ids=["first mask", "later mask"])
def test_a_slow_grammar_blocks_no_other_request(tight, text_of, monkeypatch, slow_call):
    stuck, released, calls = threading.Event(), threading.Event(), []

    def allowed_by(matcher, real=tight.grammars.allowed_by):
        calls.append(matcher)
        if len(calls) == slow_call:
            stuck.set()
            assert released.wait(120)
        return real(matcher)

    (expected,) = tight.run(matching("[a-c]{9}"))
    monkeypatch.setattr(tight.grammars, "allowed_by", allowed_by)
    slow = tight.submit(matching("[a-c]{9}"))
    assert stuck.wait(120)
    plain, constrained = tight.run(Submit("", [4], Sampling(20)), matching("[0-9]{5}"))
    assert (len(tokens_of(plain)), len(text_of(constrained))) == (20, 5)
    assert len(tight.events[slow.request_id]) == slow_call - 1
    released.set()
    assert tokens_of(tight.wait_for(slow)) == tokens_of(expected)


def test_slow_samples_take_no_thread_from_other_grammars_and_leave_no_memory_behind(
    tight, text_of, monkeypatch
):
    released = threading.Event()

    def allowed_by(matcher, real=tight.grammars.allowed_by):
        if matcher.is_accepting() and not matcher.is_stopped():  # only the slow one, after its first token
            assert released.wait(120)
        return real(matcher)

    monkeypatch.setattr(tight.grammars, "allowed_by", allowed_by)
    slow = tight.submit(matching("a+", count=2, samples=10))
    tight.receive()
    assert len(text_of(tight.run(matching("[0-9]{5}"))[0])) == 5
    released.set()
    assert len(tight.wait_for(slow)) == 20
    wait_until(lambda: tight.grammars.pool.used_bytes() == 0, 10)


def test_answers_are_the_same_when_their_grammars_are_evicted(tight, monkeypatch):
    submits = [matching(f".* .{{{length}}}", 40, temperature=1.0, samples=3) for length in (300, 400)]

    def answers():
        return [[tokens_of(events, sample) for sample in range(3)] for events in tight.run(*submits)]

    expected, pool = answers(), tight.grammars.pool
    monkeypatch.setattr(pool, "budget_bytes", 8 * 2**20)
    monkeypatch.setattr(matcher_pool, "_BYTES_PER_CPU_S", 2**50)  # so that the two grammars never fit at once
    evictions_before = pool.num_evictions
    assert answers() == expected and pool.num_evictions > evictions_before


@pytest.mark.parametrize("vocab_size", [300, 333])
def test_any_eos_ends_a_match_whatever_the_model_s_vocabulary(tmp_path, vocab_size):
    write_model(tmp_path, "mistral", vocab_size=vocab_size, eos_token_id=[256, EOS])
    with served(tmp_path) as client:
        for eos in (256, EOS):
            (events,) = client.run(matching("(?s:.){4}", logit_bias=((eos, 50.0), (vocab_size - 1, 100.0))))
            assert tokens_of(events)[-1] == eos and max(tokens_of(events)) < 320


def test_masks_come_from_the_tokenizer_that_the_folder_held_at_start_up(tmp_path, text_of):
    with served(write_model(tmp_path, "llama")) as engine:
        tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
        assert text_of(engine.run(matching("a"))[0]) == "a"
