import functools
import os
from pathlib import Path

import pytest

from support.models import tiny_models
from twostroke.deploy.process.imports import importing

TESTS = Path(__file__).parent
HAS_GPU = Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


def pytest_collection_modifyitems(items):
    """Runs the folders of short test files last, so that all test processes finish at about the same time."""
    places = {name: place for place, name in enumerate(("engine", "router", "common"), 1)}
    items.sort(key=lambda item: places.get(item.path.relative_to(TESTS).parts[0], 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def import_shortcuts_in_children(tmp_path_factory):
    """Makes child processes import `support/startup/import_shortcuts.py` first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS / "support" / "startup"), prepend=os.pathsep)
        patch.setenv("TEST_SCAN_CACHE", str(tmp_path_factory.mktemp("scans")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns a function that takes a model family and returns the folder of its tiny checkpoint."""
    return functools.cache(lambda family: tiny_models.write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """Returns the folders of three LoRA adapters for the tiny Llama, by name."""
    from support.models.tiny_adapters import write_kinds  # which imports torch

    return write_kinds(tiny_model("llama"), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    return tiny_models.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
