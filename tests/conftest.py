import functools
import gc
import os
from pathlib import Path

import pytest

from support.models import tiny_models
from twostroke.deploy.process.imports import importing

TESTS = Path(__file__).parent
HAS_GPU = Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

# Each of these files takes a minute or more. They start first, so that none ends up running alone.
LONG_FILES = {
    "deploy/kubernetes/test_kubernetes.py",
    "deploy/test_packaging.py",
    "deploy/test_simulator.py",
    "engine/kernels/test_kernels_compile.py",
    "transfer/test_transports.py",
}
FOLDERS_OF_SHORT_FILES = {"common", "engine", "router"}

# With the default of 700, the garbage collector takes 8% of the simulation's time.
gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


def pytest_collection_modifyitems(items):
    """Orders the files so that both cores stay busy, and all test processes finish at about the same time.

    The short files run last. They are sorted by name across their folders, which puts the engine's tests,
    which compute, beside those of the router and the API, which often wait.
    """

    def place(item):
        path = item.path.relative_to(TESTS)
        if str(path) in LONG_FILES:
            return 0, ""
        return (2, path.name) if path.parts[0] in FOLDERS_OF_SHORT_FILES else (1, "")

    items.sort(key=place)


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
def vision_model(tmp_path_factory):
    """Returns a function that takes a vision-language family and returns its tiny checkpoint's folder."""
    from support.models.vision_models import write_vision_model

    return functools.cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """Returns the folders of three LoRA adapters for the tiny Llama, by name."""
    from support.models.tiny_adapters import write_kinds  # which imports torch

    return write_kinds(tiny_model("llama"), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    return tiny_models.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
