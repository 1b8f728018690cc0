"""MoE and MLA models give transformers' tokens when prefill and decode differ in TP and EP size."""

import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.clusters import CPU, Cluster, generate_together, info_of, wait_until_empty

pytestmark = pytest.mark.slow

POOL = ("--max-total-tokens", 2048, "--chunked-prefill-size", 40)
EP2, TP2 = ("--tp-size", 2, "--ep-size", 2), ("--tp-size", 2)
GQA_BYTES, MLA_BYTES = 2 * 2 * 16 * 4, (32 + 16) * 4  # KV bytes per token and layer


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "token_bytes"),
    [
        ("qwen3_moe", TP2, EP2, GQA_BYTES),
        ("mixtral", (), (), GQA_BYTES),
        ("deepseek_v2", (), (), MLA_BYTES),
        ("deepseek_v3", EP2, (), MLA_BYTES),
    ],
)
def test_a_cluster_gives_transformers_tokens_and_sends_each_page_once(
    tiny_model, family, prefill, decode, token_bytes
):
    model, prompts = tiny_model(family), random_prompts(16, 48, 160)
    with Cluster(model, *CPU, *POOL, prefill=prefill, decode=decode) as cluster:
        answers = generate_together(cluster.router, prompts, 12)
        assert all(is_greedy_answer(model, *each) for each in zip(prompts, answers, strict=True))
        assert info_of(cluster.decode)["kv_page_bytes"] == 2 * 16 * token_bytes
        assert cluster.prefill.metric("twostroke_kv_transfer_bytes_total") == 2 * 224 * token_bytes
        assert generate_together(cluster.router, prompts, 12) == answers
        assert cluster.prefill.metric("twostroke_prompt_tokens_cached_total") > 0
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        wait_until_empty(cluster.prefill, cluster.decode)
