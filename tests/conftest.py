import functools
import os
from pathlib import Path

import pytest

from support import tiny_models

HAS_GPU = Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    return functools.cache(lambda family: tiny_models.write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    return tiny_models.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
