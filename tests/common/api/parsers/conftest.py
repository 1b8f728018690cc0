"""Tokenizers with the markers of all formats, for the contract tests of this folder."""

import functools

import pytest

from support.models.format_tokenizer import write_format_tokenizer


@pytest.fixture(scope="session")
def format_tokenizer(tmp_path_factory):
    """Takes one of the `MARKER_KINDS`, and returns the folder of that tokenizer."""
    return functools.cache(lambda kind: write_format_tokenizer(tmp_path_factory.mktemp(kind), kind))
