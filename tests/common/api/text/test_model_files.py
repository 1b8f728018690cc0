"""The files beside a model's weights are honoured or refused: tokenizer, generation defaults and pooling."""

import json
import shutil

import pytest
from msgspec import UNSET
from tokenizers import Tokenizer as FastTokenizer

from support.servers.replies import assert_error
from twostroke.common.api.text.tokenizer import load_tokenizer
from twostroke.common.config.api import ApiSettings, SamplingDefaults, read_api_options
from twostroke.common.errors import SetupError


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "deepseek_v2", "deepseek_v3"])
def test_a_byte_level_tokenizer_labelled_as_llama_keeps_its_spaces(
    tiny_tokenizer, tmp_path, label, model_type
):
    """DeepSeek's checkpoints are labelled so, and transformers before 5.22 rebuilt them as SentencePiece."""
    shutil.copytree(tiny_tokenizer, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": label}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer, text = load_tokenizer(str(tmp_path)), "Two  words, naïve\n"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert tokens == FastTokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert tokenizer.decode(tokens) == text


def test_a_transformers_that_would_drop_those_spaces_is_refused(tiny_tokenizer, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.19.0")
    with pytest.raises(SetupError, match=r"install 5\.22 or later"):
        load_tokenizer(tiny_tokenizer)


def options_with(folder, files, **settings):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return read_api_options(ApiSettings(**settings), folder, None)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("suppress_tokens", [5], []),
        ("typical_p", 0.9, 1.0),
        ("no_repeat_ngram_size", 3, 0),
        ("top_h", 0.4, None),
    ],
)
def test_a_generation_option_that_the_sampler_lacks_is_refused_by_name(tmp_path, name, on, off):
    with pytest.raises(SetupError, match=f"{name} is not supported.*--sampling-defaults openai"):
        options_with(tmp_path, {"generation_config.json": {name: on}})
    assert options_with(tmp_path, {}, sampling_defaults="openai").sampling_defaults == SamplingDefaults()
    options = options_with(tmp_path, {"generation_config.json": {name: off, "top_k": 20}})
    assert options.sampling_defaults == SamplingDefaults(top_k=20)


def pooling_files(pooling, *more_modules):
    kinds = ["Transformer", "Pooling", *more_modules]
    modules = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    return {"modules.json": modules} | ({} if pooling is None else {"1_Pooling/config.json": pooling})


LAST_TOKEN = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, None),
        (pooling_files(LAST_TOKEN, "Normalize"), None),
        (pooling_files({"pooling_mode": "lasttoken"}), None),
        (pooling_files({"pooling_mode": "cls"}), "its 1_Pooling/config.json asks for cls pooling"),
        (pooling_files({}), "its 1_Pooling/config.json asks for mean_tokens pooling"),
        (pooling_files(LAST_TOKEN, "Dense"), "its modules.json has a Dense module"),
        (pooling_files(None), "its 1_Pooling/config.json cannot be read"),
    ],
)
def test_pooling_other_than_the_last_token_is_detected(tmp_path, files, reason):
    assert options_with(tmp_path, files).unsupported_pooling == reason


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({}, UNSET),
        ({"is_matryoshka": True}, UNSET),
        ({"is_matryoshka": None, "matryoshka_dimensions": []}, UNSET),
        ({"is_matryoshka": False}, (64,)),
        ({"matryoshka_dimensions": [32, 8]}, (8, 32, 64)),
        ({"is_matryoshka": True, "matryoshka_dimensions": [8], "text_config": {"hidden_size": 16}}, (8, 16)),
    ],
)
def test_dimensions_are_restricted_only_if_the_config_says_so(tmp_path, config, sizes):
    assert options_with(tmp_path, {"config.json": config | {"hidden_size": 64}}).embedding_sizes == sizes


@pytest.mark.parametrize("config", [{"matryoshka_dimensions": [0]}, {"is_matryoshka": "yes"}])
def test_a_malformed_matryoshka_field_is_named(tmp_path, config):
    with pytest.raises(SetupError, match=next(iter(config))):
        options_with(tmp_path, {"config.json": config})


def test_a_router_applies_its_workers_matryoshka_sizes(start_front):
    with start_front(embedding_sizes=(1, 3)) as front:
        assert front.router.post("/v1/embeddings", {"input": "a", "dimensions": 1})[0] == 200
        refusal = front.router.post("/v1/embeddings", {"input": "a", "dimensions": 2})
        assert_error(refusal, 400, "allows 1, 3", "dimensions")


def test_a_model_with_mean_pooling_generates_but_gives_no_embeddings(start_front, tmp_path):
    reason = options_with(tmp_path, pooling_files({"pooling_mode_mean_tokens": True})).unsupported_pooling
    with start_front(unsupported_pooling=reason) as front:
        assert_error(front.router.post("/v1/embeddings", {"input": "a"}), 400, "mean_tokens pooling")
        assert front.router.post("/v1/completions", {"prompt": "a"})[0] == 200
