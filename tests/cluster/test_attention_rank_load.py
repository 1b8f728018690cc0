"""A router in front of workers with DP attention picks ranks by their caches, and shows each rank's load."""

import contextlib

import pytest

from support.models.tiny_models import random_prompts
from support.servers.clusters import CPU, SPLIT, Cluster, generate, wait_until_healthy
from support.servers.processes import get_json, read_samples, wait_until
from support.system import namespaces
from support.system.monitoring import RANK_PANELS, legends_of, prometheus

pytestmark = pytest.mark.system  # a network namespace and Prometheus

SIZES = ("--tp-size", 2, "--attn-dp-size", 2, "--max-total-tokens", 2048)


def test_a_prompt_returns_to_the_ranks_that_cache_it_and_their_loads_are_shown(tiny_model, tmp_path):
    flags = (*CPU, *SIZES, "--enable-expert-distribution-metrics")
    roles = {"prefill": ("--disaggregation-bootstrap-port", 0), "router": SPLIT}
    with namespaces.private() as host, host.entered(), contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(tiny_model("qwen3_moe"), *flags, **roles))
        query = stack.enter_context(prometheus(tmp_path, [cluster.prefill.url, cluster.decode.url]))
        wait_until(lambda: len(query("twostroke_kv_usage")) == 4)
        wait_until_healthy(router := cluster.router)
        first, second = random_prompts(65, 33)
        generate(router, first, 2), generate(router, second, 2)
        wait_until(lambda: router.metric("twostroke_cache_index_pages") > 0)
        for prompt in (second, second, first):  # Taking turns would send one of these to the other rank.
            generate(router, prompt, 2)
        computed = read_samples(cluster.prefill.url, "twostroke_prompt_tokens_computed_total")
        assert sorted(computed.values()) == [33 + 2, 65 + 1]
        received = read_samples(cluster.decode.url, "twostroke_kv_transfer_bytes_total").values()
        assert len(received) == 2 and all(received)

        for pool in get_json(f"{router.url}/status.json")["pools"]:
            url = getattr(cluster, pool["role"]).url
            assert [row["name"] for row in pool["workers"]] == [url, f"{url}@1"]
            assert all(row["kv_usage"] is not None for row in pool["workers"])

        def series_under_load(panel):
            """A rate needs two scrapes with a request between them."""
            generate(router, first, 2)
            return len(legends_of(panel, query))

        for panel in RANK_PANELS:
            fewest = 4 if "by rank" in panel["title"] else 1
            wait_until(lambda each=panel, n=fewest: series_under_load(each) >= n, what=panel["title"])
            legends = legends_of(panel, query)
            assert len(set(legends)) == len(legends) and (
                len(legends) == 4 or "by rank" not in panel["title"]
            )
