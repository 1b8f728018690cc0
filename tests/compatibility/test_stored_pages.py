"""A real server must find the KV pages that release 0.1.0 stored, and generate the same tokens from them.

A page's file name covers the fingerprint, the page hash, the cache salt, the adapter and the layer group,
and its contents follow the KV layout. A change to any of those makes a cache miss or different tokens here.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support.models.fixed_models import write_fixed_adapter, write_fixed_model
from support.servers.processes import get_json, start

RECORDED = Path(__file__).parent / "recorded" / "stored_pages"
# The extra fields and the prompt length of each model's requests. Gemma's prompt outgrows its window of 24.
REQUESTS = {
    "llama": [({}, 35), ({"cache_salt": "tenant"}, 19), ({"lora_path": "adapter"}, 19)],
    "gemma3": [({}, 51)],
    "deepseek-v3": [({}, 35)],
}
PAGE_SIZE = 16


def serve_requests(model, folder):
    """Runs a model's requests on a server that stores its pages in `folder/pages`, and then drains it."""
    flags = ["--model", write_fixed_model(folder / "model", model), "--device", "cpu", "--cpu-threads", 1]
    flags += ["--max-total-tokens", 512, "--enable-hierarchical-cache", "--hicache-storage-backend", "file"]
    flags += [
        "--hicache-storage-path",
        folder / "pages",
        "--hicache-storage-prefetch-policy",
        "wait_complete",
    ]
    if model == "llama":
        flags += ["--lora-paths", f"adapter={write_fixed_adapter(folder / 'adapter')}"]
    sampling, answers = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}, []
    with start("serve", *flags) as server:
        info = get_json(f"{server.wait_ready().url}/server_info")
        for fields, length in REQUESTS[model]:
            body = {"input_ids": [7 * index % 251 for index in range(length)], "sampling_params": sampling}
            status, answer = server.post("/generate", body | fields)
            assert status == 200, answer
            answers.append(answer)
        server.process.terminate()
        assert server.wait_exit(60) == 0
    results = {name: info[name] for name in ("fingerprint", "adapters", "kv_page_bytes", "kv_groups")}
    results["output_ids"] = [answer["output_ids"] for answer in answers]
    return results, [answer["meta_info"]["cached_tokens"] for answer in answers]


@pytest.mark.parametrize("model", REQUESTS)
def test_a_server_generates_the_same_tokens_from_the_pages_that_the_release_stored(model, tmp_path):
    shutil.copytree(RECORDED / model, tmp_path / "pages")
    results, cached_tokens = serve_requests(model, tmp_path)
    assert results == json.loads((RECORDED / f"{model}.json").read_text())
    assert cached_tokens == [length // PAGE_SIZE * PAGE_SIZE for _, length in REQUESTS[model]]


def record(model, folder):
    results, cached_tokens = serve_requests(model, folder)
    assert not any(cached_tokens)
    shutil.rmtree(RECORDED / model, ignore_errors=True)
    for page in (folder / "pages").glob("*/*.page"):
        (RECORDED / model / page.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(page, RECORDED / model / page.parent.name / page.name)
    (RECORDED / f"{model}.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    for name in REQUESTS:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch))
