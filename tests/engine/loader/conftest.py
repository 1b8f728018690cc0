"""The mock hub that the loader's tests download from."""

from functools import partial

import pytest
from huggingface_hub import snapshot_download

from support.servers.mock_hub import mock_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with an empty cache. This process downloads from it, and so does a command with `hub.env`."""
    with mock_hub(tmp_path / "hub-cache") as server:
        download = partial(snapshot_download, endpoint=server.url, cache_dir=server.cache, token=False)
        monkeypatch.setattr("twostroke.engine.loader.hub.snapshot_download", download)
        yield server
