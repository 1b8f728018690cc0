"""A prefill worker with PP 2, TP 2 and EP 2 on two hosts hands off to a decode worker with PP 3."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from support.models.tiny_adapters import ATTENTION, adapted_model, is_pefts_answer, write_adapter
from support.models.tiny_models import random_prompts, reference_model, write_model
from support.servers.clusters import (
    CPU,
    STRICT,
    free_port,
    greedy,
    info_of,
    kv_bytes,
    stream,
    wait_until_empty,
)
from support.servers.processes import start, wait_until

pytestmark = pytest.mark.slow

LAYERS, TOKEN_BYTES = 5, 2 * 2 * 16 * 4  # KV bytes per token and layer
FLAGS = (*CPU, "--max-total-tokens", 1024, "--chunked-prefill-size", 40)
FLAGS += ("--disaggregation-enable-kv-checksum",)
PREFILL = ("--tp-size", 2, "--ep-size", 2, "--pp-size", 2, "--nnodes", 2)
# The two stages have pages of different sizes, so each alone would fit a different number in host memory.
HICACHE = ("--enable-hierarchical-cache", "--hicache-size", 0.0001, "--hicache-storage-backend", "file")
HICACHE += ("--hicache-storage-prefetch-policy", "wait_complete")
DECODE = ("--pp-size", 3, "--speculative-algorithm", "NGRAM", "--disable-adaptive-speculation")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    model = write_model(folder / "model", "qwen3_moe", num_hidden_layers=LAYERS, tie_word_embeddings=True)
    adapter = write_adapter(model, folder / "adapter", target_modules=ATTENTION)
    for each in (None, adapter):  # transformers cannot load on several threads at once
        adapted_model(model, each)
    flags = ("--model", model, *FLAGS, "--lora-paths", f"own={adapter}")
    hosts = (*flags, *PREFILL, *HICACHE, "--hicache-storage-path", folder / "pages")
    hosts += ("--dist-init-addr", f"127.0.0.1:{free_port()}")
    with contextlib.ExitStack() as stack:
        prefill, second_host = (
            stack.enter_context(start("prefill", *hosts, "--node-rank", n)) for n in (0, 1)
        )
        dump = ("--debug-tensor-dump-output-folder", folder / "dump")
        decode = stack.enter_context(start("decode", *flags, *DECODE, *dump))
        urls = ("--prefill", prefill.wait_ready().url, "--decode", decode.wait_ready().url)
        router = stack.enter_context(start("router", *urls, *STRICT)).wait_ready()
        yield SimpleNamespace(
            folder=folder,
            model=model,
            adapters={None: None, "own": adapter},
            prefill=prefill,
            second_host=second_host,
            decode=decode,
            router=router,
        )


def ask(cluster, prompt, adapter=None):
    """Sends one request, checks its answer, and returns how many prompt tokens were cached."""
    status, answer = cluster.router.post("/generate", greedy(prompt, 12) | {"lora_path": adapter})
    assert status == 200 and len(answer["output_ids"]) == 12, answer
    assert is_pefts_answer(cluster.model, cluster.adapters[adapter], prompt, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def test_each_stage_dumps_its_own_layers(cluster):
    (prompt,) = random_prompts(9, seed="dump")
    answer = cluster.router.post("/generate", greedy(prompt, 4))[1]["output_ids"]
    with torch.no_grad():
        tokens = torch.tensor([prompt + answer])
        expected = reference_model(cluster.model)(tokens, output_hidden_states=True).hidden_states
    layers = []
    for folder in (cluster.folder / "dump").iterdir():
        second = load_file(folder / "pass-0002.safetensors")
        position, own = second["positions"][0], [n for n in range(LAYERS) if f"layers.{n}" in second]
        assert second["tokens"][0] == tokens[0, position]
        for n in set(own) - {LAYERS - 1}:  # transformers applies the final norm to its last layer
            torch.testing.assert_close(
                second[f"layers.{n}"][0], expected[n + 1][0, position], atol=1e-3, rtol=0
            )
        layers.append(own)
    assert sorted(layers) == [[0, 1], [2, 3], [4]]


def test_every_stage_stores_its_layers_and_loads_them_again(cluster):
    (prompt,), pages = random_prompts(4 * 16 + 1, seed="tiers"), cluster.folder / "pages"
    ask(cluster, prompt)
    wait_until(lambda: len([*pages.glob("*/*.page")]) == 4 * 2 * 2)  # pages, heads and stages
    wait_until_empty(cluster.prefill, cluster.decode)
    assert cluster.router.post("/flush_cache", {})[0] == 200
    assert ask(cluster, prompt) == 4 * 16
    assert {path.stat().st_size for path in pages.glob("*/*.page")} == {
        104 + n * 8 * TOKEN_BYTES for n in (2, 3)
    }


def test_unequal_pp_and_tp_sizes_give_transformers_tokens_cold_and_cached(cluster):
    prefill, decode, lengths = cluster.prefill, cluster.decode, (1, 16, 17, 41, 64, 150)
    sizes = [(info["tp_size"], info["pp_size"]) for info in map(info_of, (prefill, decode))]
    assert sizes == [(2, 2), (1, 3)]
    prompts, sent = random_prompts(*lengths), kv_bytes(prefill)
    prompts.append(prompts[3][:6] * 8)  # repeats, so n-gram speculation finds drafts

    def ask_all():
        with ThreadPoolExecutor(len(prompts)) as threads:
            return [*threads.map(ask, [cluster] * len(prompts), prompts, [None, "own"] * len(prompts))]

    assert not any(ask_all())
    assert kv_bytes(prefill) - sent == sum(-(-len(p) // 16) for p in prompts) * 16 * LAYERS * TOKEN_BYTES
    assert ask_all() == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]
    assert decode.metric("twostroke_prompt_tokens_computed_total") == 0
    assert decode.metric("twostroke_spec_drafted_tokens_total") > 0
    wait_until_empty(prefill, decode)


def test_a_killed_stage_ends_its_worker_and_fails_its_requests(cluster):
    with stream(cluster.router, [1, 2, 3], 1000) as events:
        next(events)
        psutil.Process(cluster.decode.engine_pid).children()[0].kill()
        assert "decode" in list(events)[-1]["error"]["message"]
    assert cluster.decode.wait_exit() == 1
    wait_until_empty(cluster.prefill)
    cluster.second_host.kill()
    assert cluster.prefill.wait_exit() == 1 and "has ended" in cluster.prefill.log
