"""The router places requests on single attention ranks, and knows that a worker's ranks fail together."""

import pytest

from support.harness.dispatcher import DispatchHarness, attention_ranks, pools, worker


@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
def test_requests_spread_over_the_ranks_of_both_workers(policy):
    prefills, decodes = attention_ranks("prefill", 2), attention_ranks("decode", 4)
    harness = DispatchHarness([*prefills, *decodes], policy)
    for _ in range(8):
        harness.submit()
    assert [rank.load for rank in (*prefills, *decodes)] == [4, 4, 2, 2, 2, 2]


def test_no_rank_gets_a_request_while_another_rank_of_its_worker_is_lost():
    ranks, other = attention_ranks("decode", 8), worker("decode")
    harness = DispatchHarness([*pools(1, 0), *ranks, other])
    assert [harness.submit()[1] for _ in range(2)] == ranks[:2]
    harness.lose(ranks[0])
    assert harness.latest("0")[1] is other and harness.submit()[1] is other
    assert ranks[1].unavailable_reason == "its attention rank 0 is unreachable"
    assert harness.latest("1")[1] is ranks[1]  # Only the router's connection may have broken.
    harness.dispatcher.on_health(ranks[0], None)
    assert harness.submit()[1] is ranks[2]


def test_a_request_survives_two_workers_whose_ranks_are_lost_one_after_another():
    ranks = [*attention_ranks("decode", 8), *attention_ranks("decode", 8)]
    harness = DispatchHarness([*pools(2, 0), *ranks, last := worker("decode")])
    harness.submit()
    for rank in ranks:
        harness.lose(rank)
    assert harness.latest()[1] is last and not harness.failures
    assert harness.dispatcher.failover.retries == {"worker_lost": 2}


def test_a_broken_hand_off_is_retried_on_another_worker_before_another_rank():
    harness = DispatchHarness([*attention_ranks("prefill", 4), other := worker("prefill"), *pools(0, 1)])
    harness.fail(harness.submit()[1], 504)
    harness.wait(1)
    assert harness.latest()[0] is other


def test_an_idle_rank_does_not_prefill_while_another_rank_is_at_its_itl_limit():
    ranks = attention_ranks("decode", 2)
    harness = DispatchHarness([prefill := worker("prefill"), *ranks], local_prefill_tokens=64)
    assert harness.submit() == (None, ranks[0])
    harness.report(ranks[0], pressed=True)
    assert harness.submit() == (prefill, ranks[1])
