"""A cluster with FP8 weights and an FP8 KV cache matches one engine, and transfers half the bytes of bf16."""

import pytest

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, Cluster, generate, info_of, wait_until_empty

pytestmark = pytest.mark.slow

FP8 = ("--quantization", "fp8", "--kv-cache-dtype", "fp8_e4m3", "--dtype", "bfloat16")
CUDA = ("--device", "cuda", "--disaggregation-transfer-backend", "cuda-ipc")


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_the_tokens_match_one_engine_and_half_the_bytes_are_transferred(tiny_model, device):
    """Requests are sent one at a time, so that the batches, and therefore the rounding, are the same."""
    model, prompts = tiny_model("llama"), random_prompts(16, 17, 100)
    same = {"dtype": "bfloat16", "chunked_prefill_size": 40, "device": device[1]}
    fp8_engine = LocalEngine(model, quantization="fp8", kv_cache_dtype="fp8_e4m3", **same)
    bf16_engine = LocalEngine(model, **same)
    flags = ("--chunked-prefill-size", 40, "--max-total-tokens", 4096, "--disaggregation-enable-kv-checksum")
    with Cluster(model, *device, *FP8, *flags) as cluster:

        def answers():
            expected = [fp8_engine.generate([prompt], 20)[0] for prompt in prompts]
            assert [generate(cluster.router, prompt, 20) for prompt in prompts] == expected
            return expected

        assert answers() != bf16_engine.generate(prompts, 20)
        sent = cluster.prefill.metric("twostroke_kv_transfer_bytes_total")
        assert 2 * sent == (1 + 2 + 7) * bf16_engine.loaded.fingerprint.layout.page_bytes
        answers()
        assert cluster.prefill.metric("twostroke_prompt_tokens_cached_total") == 16 + 96
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        info = info_of(cluster.decode)
        assert (info["quantization"], info["kv_cache_dtype"]) == ("fp8", "fp8_e4m3")
        wait_until_empty(cluster.prefill, cluster.decode)
