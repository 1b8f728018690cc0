"""Every feature gives the same events through real workers of several ranks as on one engine."""

import contextlib
import itertools

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from support.harness.real_engine import TokenClient, served
from support.models.tiny_models import EOS, random_prompts
from support.servers.clusters import CPU, info_of, wait_until_empty
from support.servers.processes import start
from twostroke.common.net.address import Address
from twostroke.common.protocol.engine import Export, Import, Sampling, Scoring, Submit, unpack_logprobs

FEATURES = {
    "samples": {"samples": 7, "stop_token_ids": frozenset(range(0, 320, 5))},
    "logprobs": {"scoring": Scoring(128, (3, 319), 1)},
    "late logprobs": {"scoring": Scoring(1, (), 70)},
    "penalties": {"repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.3},
    "bias": {"logit_bias": ((EOS, 30.0),), "stop_token_ids": frozenset([EOS]), "min_new_tokens": 3},
    "grammar": {"grammar": LLMatcher.grammar_from_regex(r"\{[a-z]{2,6}\}")},
}
ROOMS = itertools.count(1)


@pytest.fixture(scope="module")
def workers(model):
    flags = ("--model", model, *CPU, "--max-total-tokens", 2048, "--chunked-prefill-size", 70, "--tp-size", 2)
    with (
        start("prefill", *flags, "--pp-size", 2) as prefill,
        start("decode", *flags, "--max-running-requests", 5) as decode,
    ):
        yield prefill.wait_ready(), decode.wait_ready()


@pytest.fixture
def clients(model, workers):
    """Of one engine, of prefill and of decode."""
    with contextlib.ExitStack() as stack:
        own = [stack.enter_context(TokenClient(info_of(worker)["token_port"])) for worker in workers]
        yield stack.enter_context(served(model)), *own
    wait_until_empty(*workers)


def hand_off(workers, clients, submits):
    """The events of each request on prefill, and on decode."""
    _, prefill, decode = clients
    bootstrap = Address("127.0.0.1", info_of(workers[0])["disaggregation_bootstrap_port"])
    halves = [
        (
            prefill.submit(replace(submit, handoff=Export(room))),
            decode.submit(replace(submit, handoff=Import(room, bootstrap))),
        )
        for submit, room in zip(submits, ROOMS, strict=False)
    ]
    return [(prefill.wait_for(export), decode.wait_for(imported)) for export, imported in halves]


def assert_same(events, expected):
    assert (events[0].prompt_logprobs is None) == (expected[0].prompt_logprobs is None)
    ordered = (sorted(each, key=lambda event: event.sample) for each in (events, expected))
    for ours, theirs in zip(*ordered, strict=True):
        assert not ours.failure
        assert (ours.position, ours.token, ours.finish) == (theirs.position, theirs.token, theirs.finish)
        assert (
            max((abs(a - b) for a, b in zip(numbers(ours), numbers(theirs), strict=True)), default=0) < 1e-3
        )


def numbers(event):
    scores = [*map(unpack_logprobs, event.prompt_logprobs or []), *filter(None, [event.logprobs])]
    return [*(event.embedding or []), *(n for s in scores for n in (s.logprob, *s.top, *s.of_token_ids))]


def test_every_pair_of_features(workers, clients):
    pairs = list(itertools.combinations_with_replacement(FEATURES.values(), 2))
    prompts = itertools.cycle(random_prompts(75, 80, 1, 150))
    submits = [
        Submit("", next(prompts), Sampling(9, 1.0, seed=seed, **one | other))
        for seed, (one, other) in enumerate(pairs)
    ]
    expected, answers = clients[0].run(*submits), hand_off(workers, clients, submits)
    for submit, alone, (exported, imported) in zip(submits, expected, answers, strict=True):
        assert_same(imported, alone)
        firsts = [(event.sample, event.token) for event in alone[: submit.sampling.samples]]
        assert [(event.sample, event.token) for event in exported if event.finish] == firsts
    assert any(event.finish and not event.position for _, imported in answers for event in imported)
    assert clients[2].status().stats.prompt_tokens_computed_total == 0


def test_a_bad_grammar_fails_on_both_sides_with_its_reason(workers, clients):
    (halves,) = hand_off(workers, clients, [Submit("", [1], Sampling(5, grammar="start: missing"))])
    assert [(event.failure.status, "missing" in event.failure.message) for (event,) in halves] == [
        (400, True)
    ] * 2


def test_a_worker_of_any_role_embeds(clients):
    submit = Submit("", random_prompts(100, seed=3)[0], Sampling(1), embed=True)
    alone, *others = (client.run(submit)[0] for client in clients)
    assert len(alone[0].embedding) == 64
    for events in others:
        assert_same(events, alone)
