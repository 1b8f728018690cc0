"""Sliding-window models on real workers, with prompts and answers that are far longer than the window."""

import pytest

from support.models.tiny_models import is_greedy_answer, random_prompts, write_model
from support.servers.clusters import CPU, Cluster, generate_together, info_of, kv_bytes, wait_until_empty

pytestmark = pytest.mark.slow

FLAGS = (*CPU, "--max-total-tokens", 256, "--chunked-prefill-size", 24, "--disaggregation-enable-kv-checksum")
GEMMA = {"num_hidden_layers": 7, "sliding_window_pattern": 3, "sliding_window": 24}
STORAGE = ("--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--hicache-ratio", 8)
STORAGE += ("--hicache-storage-prefetch-policy", "wait_complete", "--hicache-storage-path")
LONG = 18 * 16 + 5  # too long for the pool without a window; its last window spans three pages


@pytest.mark.parametrize(
    ("family", "shape", "prefill", "decode", "pages_sent"),
    [
        ("gemma3_text", GEMMA, ("--pp-size", 2), ("--tp-size", 2), 19 + 2 * 3),
        ("mistral", {"sliding_window": 24}, (), ("--speculative-algorithm", "NGRAM"), 3),
    ],
)
def test_pages_outside_the_window_are_neither_kept_nor_sent(
    tmp_path, family, shape, prefill, decode, pages_sent
):
    model, (long, *others) = write_model(tmp_path / "model", family, **shape), random_prompts(LONG, 1, 32, 90)

    def ask(*prompts):
        """Returns the answers, and the tokens that prefill found cached."""
        before = cluster.prefill.metric("twostroke_prompt_tokens_cached_total")
        answers = generate_together(cluster.router, prompts, 50)
        assert all(is_greedy_answer(model, *each) for each in zip(prompts, answers, strict=True))
        wait_until_empty(cluster.prefill, cluster.decode)
        return answers, cluster.prefill.metric("twostroke_prompt_tokens_cached_total") - before

    with Cluster(model, *FLAGS, prefill=(*prefill, *STORAGE, tmp_path / "pages"), decode=decode) as cluster:
        (answer,), cached = ask(long)
        assert (
            cached == 0 and kv_bytes(cluster.decode) == pages_sent * info_of(cluster.decode)["kv_page_bytes"]
        )
        assert ask(long) == ([answer], 18 * 16)
        assert ask([*long, *answer, 7])[1] == 18 * 16
        assert cluster.router.post("/flush_cache?timeout=60", {})[0] == 200
        assert ask(long[:100])[1] == 6 * 16
        assert cluster.prefill.metric("twostroke_hicache_storage_read_pages_total") > 0
        assert cluster.decode.metric("twostroke_prompt_tokens_computed_total") == 0
        ask(*others)
