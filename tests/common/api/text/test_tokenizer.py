"""Tokenizers load or fail with a clear message, and detokenisation and stop strings give the right text."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support.models.sentencepiece_tokenizers import sentencepiece_like
from support.servers.fake_servers import cached_tokenizer
from twostroke.common.api.errors import ApiError
from twostroke.common.api.text.detokenizer import Detokenizer
from twostroke.common.api.text.stop_checker import StopChecker, Stops
from twostroke.common.api.text.tokenizer import load_tokenizer
from twostroke.common.errors import SetupError

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Héllo 日本語"}]
TEXT = "Plain words, naïve café, 日本語のテキスト and 👩‍👩‍👧 emoji."


def detokenize(tokenizer, last_prompt_token, tokens):
    detokenizer = Detokenizer.after_prompt(tokenizer, tokenizer.special_ids, [last_prompt_token])
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_invalid_bytes_do_not_stall_a_stream(tiny_tokenizer):
    tokenizer = cached_tokenizer(tiny_tokenizer)
    *streamed, flushed = detokenize(tokenizer, 0, tokenizer.encode("é")[:1] * 100)
    assert len(flushed) < 8
    assert "".join(streamed) + flushed == "\ufffd" * 100


def test_sentencepiece_spaces_and_byte_tokens_are_detokenised():
    tokenizer = sentencepiece_like()
    prompt, tokens = tokenizer.encode("hello"), tokenizer.encode(TEXT)
    assert "".join(detokenize(tokenizer, prompt[-1], tokens)) == " " + TEXT


def test_a_real_tokenizer_agrees_with_transformers():
    tokenizer, reference = load_tokenizer(SMOLLM), AutoTokenizer.from_pretrained(SMOLLM)
    chat = tokenizer.encode(tokenizer.render_chat(HELLO), add_special_tokens=False)
    assert chat == reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(TEXT) == reference.encode(TEXT)
    assert "".join(detokenize(tokenizer, chat[-1], tokenizer.encode(TEXT))) == TEXT


def test_the_labels_of_tokens_spell_the_text():
    for tokenizer, added in ((load_tokenizer(SMOLLM), ""), (sentencepiece_like(), " ")):
        labels = list(map(tokenizer.token_label, tokenizer.encode(TEXT)))
        assert b"".join(label.data for label in labels).decode() == added + TEXT
        assert not any("\ufffd" in label.text for label in labels)


@given(pieces=st.lists(st.text("abc", max_size=3)), stops=st.lists(st.text("abc", min_size=1, max_size=4)))
def test_no_part_of_a_stop_string_is_shown(pieces, stops):
    checker, seen, shown = StopChecker(Stops(stops)), "", ""
    for piece in pieces:
        text, stop = checker.add(piece)
        seen, shown = seen + piece, shown + text
        starts = [seen.index(each) for each in stops if each in seen]
        if starts:
            assert shown == seen[: min(starts)]
            assert seen.startswith(shown + stop)
            return
        assert stop is None
        assert shown + checker.held == seen
        assert not checker.held or any(each.startswith(checker.held) for each in stops)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("a\n{% for", "broken at its line 2"),
    ],
)
def test_a_template_that_cannot_be_used_gets_a_400(template, cause):
    with pytest.raises(ApiError, match=cause) as error:
        sentencepiece_like(chat_template=template).render_chat(HELLO)
    assert error.value.status == 400


@pytest.mark.parametrize(
    "files",
    [
        None,
        {},
        {"tokenizer.json": "{"},
        *(
            {"config.json": json.dumps({"model_type": kind})}
            for kind in ("llama", "mistral", "qwen2", "qwen3")
        ),
    ],
    ids=str,
)
def test_a_folder_without_a_tokenizer_gives_a_one_line_error(tmp_path, files):
    folder = tmp_path / "missing" if files is None else tmp_path
    for name, text in (files or {}).items():
        (folder / name).write_text(text)
    with pytest.raises(SetupError, match=f"cannot load a tokenizer from '{folder}'") as error:
        load_tokenizer(str(folder))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer_config.json", b"\xef\xbb\xbf{}", "byte order mark"),
        ("tokenizer_config.json", b'{"a": 1,}', "line 1"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("chat_template.jinja", "a".encode("utf-16"), "utf-8"),
    ],
)
def test_a_damaged_tokenizer_file_is_named(tiny_tokenizer, tmp_path, name, content, cause):
    shutil.copytree(tiny_tokenizer, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"{name}.*{cause}"):
        load_tokenizer(str(tmp_path))


def test_a_templates_byte_order_mark_stays_out_of_the_prompt(tiny_tokenizer, tmp_path):
    shutil.copytree(tiny_tokenizer, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].role }}", encoding="utf-8-sig")
    assert load_tokenizer(str(tmp_path)).render_chat(HELLO) == "user"


def test_torch_stays_out_of_the_api(tiny_tokenizer):
    program = f"""
import sys
import twostroke.common.api.worker.app, twostroke.router.app
from twostroke.common.api.text.tokenizer import keep_torch_out, load_tokenizer

assert "torch" not in sys.modules and "transformers" not in sys.modules
keep_torch_out()
tokenizer = load_tokenizer({tiny_tokenizer!r})
assert tokenizer.encode(tokenizer.render_chat({HELLO!r}))
print([name for name, module in sys.modules.items() if module and name.partition(".")[0] == "torch"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
