"""Checks that the engine finds the same EOS token in a tokenizer's files as transformers does."""

import json

import pytest
from transformers import AutoTokenizer

from support.models.tiny_models import EOS, VOCAB_SIZE, write_tokenizer
from twostroke.engine.loader.tokenizer_ids import tokenizer_eos

START = {"content": "<|start|>", "special": True}


@pytest.mark.parametrize(
    ("config", "legacy", "expected"),
    [
        ({}, None, EOS),
        ({"eos_token": START | {"__type": "AddedToken"}}, None, 256),
        ({"eos_token": "qa"}, None, 258),
        ({}, START, 256),
        ({"added_tokens_decoder": {"256": START}}, "qa", EOS),
        ({"eos_token": None}, None, None),
        ({"eos_token": "<|beyond the model|>"}, None, None),
    ],
)
def test_each_way_to_name_the_eos_token_gives_transformers_id(tmp_path, config, legacy, expected):
    flegacy, path = write_tokenizer(tmp_path), tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if legacy:
        (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": legacy}))
    theirs = AutoTokenizer.from_pretrained(flegacy).eos_token_id
    assert tokenizer_eos(flegacy, VOCAB_SIZE) == {expected} - {None} == {theirs} - {None, VOCAB_SIZE}


def test_missing_and_damaged_files_are_left_for_the_api_to_report(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{")
    assert tokenizer_eos(str(tmp_path), VOCAB_SIZE) == tokenizer_eos(f"{tmp_path}/none", VOCAB_SIZE) == set()
