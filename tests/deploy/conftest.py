import pytest

from support.models import tiny_models


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Flags for a tiny model whose longest answer outlasts any test."""
    folder = tiny_models.write_model(tmp_path_factory.mktemp("long"), "qwen3", max_position_embeddings=65536)
    return ("--model", folder, "--device", "cpu", "--max-total-tokens", 65536)


@pytest.fixture
def endless_request():
    return {"prompt": [1, 2, 3], "max_tokens": 60000, "ignore_eos": True, "stream": True}
