"""MLA's FP8 cache gives the same answer whether a prefix was computed, received, cached or stored."""

import pytest

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, Cluster, generate, info_of, wait_until_empty
from support.servers.processes import open_request, wait_until

pytestmark = pytest.mark.slow

FLAGS = ("--kv-cache-dtype", "fp8_e4m3", "--max-total-tokens", 8192, "--disaggregation-enable-kv-checksum")
TIERS = ("--enable-hierarchical-cache", "--hicache-storage-prefetch-policy", "wait_complete")
TP2 = ("--tp-size", 2)


@pytest.mark.parametrize(
    ("family", "prefill", "decode"), [("deepseek_v32", TP2, ()), ("kimi_linear", (), TP2)]
)
def test_a_cluster_with_unequal_tp_matches_one_engine(tiny_model, tmp_path, family, prefill, decode):
    model, (prompt,) = tiny_model(family), random_prompts(290)
    engine = LocalEngine(model, kv_cache_dtype="fp8_e4m3")
    (expected,) = engine.generate([prompt], 12)
    storage = ("--hicache-storage-backend", "file", "--hicache-storage-path", tmp_path)
    with Cluster(model, *CPU, *FLAGS, prefill=(*prefill, *TIERS, *storage), decode=decode) as cluster:
        assert generate(cluster.router, prompt, 12) == expected
        assert generate(cluster.router, prompt, 12) == expected
        assert cluster.prefill.metric("twostroke_prompt_tokens_cached_total") >= 256
        wait_until(lambda: not cluster.prefill.metric("twostroke_hicache_pending_pages"))
        with open_request(f"{cluster.router.url}/flush_cache?timeout=60", {}) as response:
            assert response.status == 200
        assert generate(cluster.router, prompt, 12) == expected
        assert cluster.prefill.metric("twostroke_hicache_storage_read_pages_total") >= 16
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        assert info_of(cluster.decode)["kv_cache_dtype"] == "fp8_e4m3"
        wait_until_empty(cluster.prefill, cluster.decode)
