"""Streamed text equals what the tokenizer decodes from the whole sequence, wherever the prompt ends."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.models.sentencepiece_tokenizers import (
    DECODERS,
    PIECES,
    pretrained_sentencepiece,
    sentencepiece_like,
)
from support.models.tiny_models import VOCAB_SIZE
from support.servers.fake_servers import FakeServers, cached_tokenizer, next_submit
from support.servers.processes import get_json, wait_until
from support.servers.replies import COMPLETIONS, ask
from twostroke.common.api.text.detokenizer import Detokenizer

SEEDS = int(os.environ.get("TWOSTROKE_TEST_SEEDS", 600))
UNUSED_EOS = VOCAB_SIZE - 1
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


def ids(*pieces):
    """Returns the ids of SentencePiece pieces. A `bytes` argument is spelt with byte tokens."""
    return [token for each in pieces for token in (each if isinstance(each, bytes) else [PIECES.index(each)])]


def random_tokens(rng, tokenizer):
    """Mixes any ids (unknown ones too), special tokens, and whole and broken characters."""
    tokens = []
    while len(tokens) < 2 or rng.random() < 0.8:
        spelt = tokenizer.encode("".join(rng.choices("a \né日🦩\ufffd", k=rng.randint(1, 3))))
        any_id, special = rng.randrange(VOCAB_SIZE + 10), rng.choice(sorted(tokenizer.special_ids))
        cut = rng.randint(0, len(spelt))
        tokens += rng.choice(
            [[any_id], [special], [rng.randrange(256, 292)], spelt, spelt[:cut], spelt[cut:]]
        )
    return tokens


@pytest.mark.parametrize("style", ["byte-level", *DECODERS])
def test_streamed_text_equals_the_text_of_the_whole_sequence(tiny_tokenizer, style):
    tokenizer = cached_tokenizer(tiny_tokenizer) if style == "byte-level" else sentencepiece_like(style)
    for seed in range(SEEDS):
        rng = random.Random(seed)
        tokens = random_tokens(rng, tokenizer)
        hidden = rng.choice([tokenizer.special_ids, frozenset()])
        whole = tokenizer.decode([token for token in tokens if token not in hidden])
        for cut in range(len(tokens) + 1):
            prompt, answer = tokens[:cut], tokens[cut:]
            echoed = "".join(map(Detokenizer.create(tokenizer, hidden).add, prompt))
            at_prompt_end = Detokenizer.after_prompt(tokenizer, hidden, prompt)
            for sample in (at_prompt_end.copy(), at_prompt_end.copy()):
                streamed = "".join(map(sample.add, answer)) + sample.flush()
                assert echoed + sample.prompt_tail + streamed == whole, (seed, cut)
            prompt_text = tokenizer.decode([token for token in prompt if token not in hidden])
            if "\ufffd" not in prompt_text + sample.prompt_tail:  # the prompt ends in valid text
                assert prompt_text + streamed == whole, (seed, cut)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("sentencepiece"))
    pretrained_sentencepiece().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with FakeServers(folder) as servers:
        worker = servers.worker("null", eos_token_ids=[UNUSED_EOS]).wait_ready()

        def complete(prompt, answer, stream, **fields):
            worker.engine.script = answer
            body = {"prompt": prompt, "max_tokens": len(answer)} | fields
            reply = ask(worker, COMPLETIONS, body, stream)
            return reply["choices"][0] | {"tokens": reply["usage"]["completion_tokens"]}

        yield SimpleNamespace(complete=complete, tokenizer=cached_tokenizer(folder))


@streamed_and_not
@pytest.mark.parametrize("prompt", ["a 🦩", "a</s>", "a\n", "a 🦩</s></s>"])
def test_the_first_token_keeps_its_space(served, prompt, stream):
    assert served.complete(prompt, ids("▁a"), stream)["text"] == " a"
    assert served.complete(prompt, ids("▁a"), stream, echo=True)["text"] == prompt + " a"


def test_an_echoed_prompt_and_its_answer_read_as_one_sequence(served):
    for seed in range(max(40, SEEDS // 50)):
        rng = random.Random(seed)
        tokens = [token for token in random_tokens(rng, served.tokenizer) if token < UNUSED_EOS] + ids(
            "a", b"\n"
        )
        cut, skips = rng.randrange(1, len(tokens)), rng.random() < 0.5
        fields = {"echo": True, "skip_special_tokens": skips, "logprobs": rng.choice([None, 0])}
        choice = served.complete(tokens[:cut], tokens[cut:], stream=seed % 2, **fields)
        shown = [token for token in tokens if not (skips and token in served.tokenizer.special_ids)]
        assert choice["text"] == served.tokenizer.decode(shown), seed


def test_offsets_count_the_characters_that_byte_tokens_spell(served):
    choice = served.complete(ids("a", b"\n"), ids("é\n".encode(), "b"), False, echo=True, logprobs=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a\né\nb", [0, 1, 2, 2, 3, 4])


@streamed_and_not
@pytest.mark.parametrize(
    ("answer", "stop", "text", "tokens"),
    [
        (ids("a", "é\n\n".encode(), "b"), "\n", "aé", 4),
        (ids("a", b"\n", "<|im_start|>", "b", "c"), "\n<|im_start|>b", "a", 4),
        (
            ids("a", b"\n\xff", "b", "c"),
            ["\nb", "\ufffdb"],
            "a\ufffd",
            4,
        ),  # the invalid byte spoils the newline
    ],
)
def test_a_stop_string_in_byte_tokens_ends_the_answer_at_once(served, stream, answer, stop, text, tokens):
    choice = served.complete("a\n", answer, stream, stop=stop)
    assert (choice["text"], choice["finish_reason"], choice["tokens"]) == (text, "stop", tokens)


def test_a_character_that_a_failover_cuts_in_two_arrives_whole(folder):
    answer = ids("▁a", "🦩".encode(), "▁a")
    with FakeServers(folder) as servers, ThreadPoolExecutor(1) as thread:
        prefill, first, second = map(servers.worker, ("prefill", "decode", "decode"))
        first.engine.script, second.engine.script = None, answer
        router = servers.router([prefill], [first, second], policy="round_robin")
        wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"]))

        def lose_the_worker_after_three_tokens(events):
            for count, event in enumerate(events, 1):
                if count == 3:
                    first.close()
                yield event

        body = {"prompt": "a 🦩", "max_tokens": len(answer)}
        reply = thread.submit(ask, router, COMPLETIONS, body, True, lose_the_worker_after_three_tokens)
        first.engine.emit(next_submit(first.engine), *answer[:3])
        assert reply.result()["choices"][0]["text"] == " a🦩 a"
