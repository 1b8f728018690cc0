"""A long text is tokenised in windows, and gets the tokens that one call gives."""

import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from twostroke.common.api.errors import ApiError
from twostroke.common.api.text import long_text

PROSE = Path(long_text.__file__).read_text()
RUNS = ["a", " ", "\n", "1", "🦩", "=", "ab", " \n", "日本", "e\u0301", "</s>", "12 "]
ALPHABETS = ["0123456789", " \n\t", "acgt", "日本語Aa🦩"]
LLAMA3_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def random_text(rng, longest_part):
    def part():
        length, start = rng.randrange(1, longest_part), rng.randrange(len(PROSE))
        kinds = [
            PROSE[start : start + length],
            rng.choice(RUNS) * (length // 2),
            "".join(rng.choices(rng.choice(ALPHABETS), k=length)),
        ]
        return rng.choice(kinds) + rng.choice(["", " ", "\n"])

    return "".join(part() for _ in range(10))


@pytest.fixture(scope="module", params=["gpt2", "llama3", "llama2", "mistral"])
def tokenizer(request):
    """A small BPE vocabulary, with the normalizer and the pre-tokenizer of that family."""
    trained = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=request.param == "gpt2")
    if request.param == "gpt2":
        trained.pre_tokenizer = byte_level
    elif request.param == "llama3":
        words = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
        trained.normalizer = normalizers.NFC()
        trained.pre_tokenizer = pre_tokenizers.Sequence([words, byte_level])
    elif request.param == "llama2":
        trained.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    rng, specials = random.Random(0), ["<s>", "</s>"]
    alphabet = sorted(set(PROSE))  # a real vocabulary drops no character, which would shift the offsets
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=specials,
        initial_alphabet=alphabet,
        max_token_length=16,
        show_progress=False,
    )
    trained.train_from_iterator([random_text(rng, 60) for _ in range(200)], trainer)
    trained.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return trained


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 512)
    monkeypatch.setattr(long_text, "_MARGIN_CHARS", 64)


def test_windows_give_the_tokens_of_the_whole_text(tokenizer):
    rng = random.Random(1)
    for index in range(30):
        text, specials = random_text(rng, 900), index % 2 == 0
        expected = tokenizer.encode(text, add_special_tokens=specials).ids
        assert long_text.encode_in_windows(tokenizer, text, add_special_tokens=specials) == expected, text


def test_white_space_that_no_window_can_span_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(long_text, "MAX_WINDOW_CHARS", 1024)
    with pytest.raises(ApiError, match="white space"):
        long_text.encode_in_windows(tokenizer, " " * 2000, add_special_tokens=False)


def test_a_long_text_is_never_given_to_the_library_whole(front, monkeypatch):
    lengths, window = [], long_text._Window

    def recorded(tokenizer, text, start, length):
        lengths.append(length)
        return window(tokenizer, text, start, length)

    monkeypatch.setattr(long_text, "WINDOW_CHARS", 2**15)
    monkeypatch.setattr(long_text, "_Window", recorded)
    line, count = "quiz 🦩 zebra<|end|>\n", long_text.MAX_WHOLE_BYTES // 20
    status, reply = front.router.post("/tokenize", {"prompt": [line * count, line]})
    assert (status, reply["tokens"]) == (200, [front.encode(line) * count, front.encode(line)])
    assert max(lengths) == 2**15
    back = front.router.post("/detokenize", {"tokens": reply["tokens"], "skip_special_tokens": False})
    assert back == (200, {"text": [line * count, line]})


def test_tokenising_stops_once_there_are_enough_tokens(tokenizer):
    whole = tokenizer.encode(PROSE * 3).ids
    start = long_text.encode_in_windows(tokenizer, PROSE * 3, add_special_tokens=True, enough=300)
    assert 300 <= len(start) < 1000 and start == whole[: len(start)]
