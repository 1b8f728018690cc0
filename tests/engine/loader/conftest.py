"""The mock hub that the loader's tests download from, and ranks that are sized for any device."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download

from support.servers.mock_hub import mock_hub
from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.loader import memory_plan, rank_config


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with an empty cache. This process downloads from it, and so does a command with `hub.env`."""
    with mock_hub(tmp_path / "hub-cache") as server:
        download = partial(snapshot_download, endpoint=server.url, cache_dir=server.cache, token=False)
        monkeypatch.setattr("twostroke.engine.loader.hub.snapshot_download", download)
        yield server


@pytest.fixture
def publish(hub, tmp_path):
    def publish(config):
        (folder := tmp_path / "model").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").write_bytes(b"never to be read")
        return hub.publish(folder)

    return publish


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Configures rank 0 for a device with this much memory, all free. A GPU gets the reference kernels."""
    monkeypatch.setattr(rank_config, "_choose_kernels", lambda *_: TorchKernels())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")

    def configure(name, device, gib, **flags):
        monkeypatch.setattr(memory_plan, "memory_of", lambda _: (gib * 2**30, gib * 2**30))
        settings = EngineSettings(model_path=name, **flags)
        model = rank_config.build_rank_config(
            replace(settings, ep_size=1), Ranks(), torch.device(device), tmp_path
        )
        return model.resized(settings, 0)

    return configure
