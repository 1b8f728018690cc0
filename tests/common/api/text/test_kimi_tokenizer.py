"""Kimi's tokenizer, which is published as a tiktoken file with remote code, loads without that code."""

import base64
import json

import pytest

from twostroke.common.api.text.tokenizer import load_tokenizer, restore_tokenizer
from twostroke.common.errors import SetupError
from twostroke.engine.loader.tokenizer_ids import tokenizer_eos
from twostroke.engine.sampling.grammar import Grammars

# Llama 3's regular expression would let "oW" and "a中" merge. Kimi's cuts the text inside both.
MERGED = [b"oW", b"lo", b"12", b"123", b"34", "中".encode()[:2], "中".encode(), "a中".encode()]
ID = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + MERGED)}
EOS, CALL = len(ID) + 1, len(ID) + 11


@pytest.fixture
def folder(tmp_path):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ID.items())
    named = {EOS: ("[EOS]", True), CALL: ("<|tool_call_begin|>", False)}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            n: {"content": text, "special": is_so} for n, (text, is_so) in named.items()
        },
        "eos_token": "[EOS]",
        "additional_special_tokens": ["[EOS]"],
    }
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('the remote code ran')")
    return tmp_path


def test_text_is_split_as_kimi_splits_it_and_added_tokens_keep_their_ids(folder):
    tokenizer, text = load_tokenizer(str(folder)), "loWa中1234<|tool_call_begin|>[EOS]"
    expected = [ID[piece.encode()] for piece in ("lo", "W", "a", "中", "123", "4")] + [CALL, EOS]
    assert tokenizer.encode(text) == expected
    assert tokenizer.decode(expected) == text
    assert tokenizer.special_ids & {EOS, CALL} == {EOS} == tokenizer_eos(str(folder), 1000)
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "Hi[EOS]"
    assert restore_tokenizer(tokenizer.snapshot, tokenizer.digest).encode(text) == expected
    grammars = Grammars(str(folder), len(ID) + 256, [EOS], lambda _: None)
    assert grammars._load_tokenizer().tokenize_str("loWa中1234") == expected[:-2]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tiktoken.model", "one two three", "a token in base64 and its rank"),
        (
            "tokenizer_config.json",
            '{"auto_map": {"AutoTokenizer": ["own.Own", null]}}',
            "has a tokenizer.json",
        ),
    ],
)
def test_a_tiktoken_file_that_cannot_be_converted_is_refused_with_advice(folder, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(SetupError, match=message):
        load_tokenizer(str(folder))
