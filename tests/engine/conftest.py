import gc
import os

import pytest

from support.harness.real_engine import served


@pytest.fixture(autouse=True)
def exact_sizes_for_memcheck(monkeypatch):
    """memcheck cannot see an out-of-bounds access that lands in a tensor's spare rows."""
    if os.environ.get("SANITIZER") == "memcheck":
        monkeypatch.setattr("twostroke.engine.kernels.launch.MAX_SPARE_ROWS", 0)


@pytest.fixture(autouse=True)
def gpu_memory_is_given_back(request):
    """Some layers are in reference cycles, so their weights stay allocated until a garbage collection."""
    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tight(request, model):
    """A client of an engine that reads prompts in chunks, and retracts once a few requests run together."""
    pool = {"max_total_tokens": 320, "num_reserved_decode_tokens": 0, "chunked_prefill_size": 70}
    with served(model, device=request.param, max_running_requests=12, **pool) as client:
        yield client
