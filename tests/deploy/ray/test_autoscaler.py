"""Tests the autoscaler's decisions on a virtual clock."""

import pytest

from twostroke.common.protocol.scaling import Sighting, Traffic
from twostroke.deploy.plan.profile import Profile
from twostroke.deploy.plan.sizing import Load, Slo, pool_sizes
from twostroke.deploy.ray.autoscaler import SHRINK_AFTER_WINDOWS, Autoscaler
from twostroke.deploy.ray.settings import RaySettings

WINDOW_S = 10
HOLD_S = SHRINK_AFTER_WINDOWS * WINDOW_S
PROFILE = Profile(
    prompt_steps=[(1, 5.0), (1000, 50.0)],
    decode_steps=[(1, 5.0), (100, 25.0)],
    prompt_attention_ns=0,
    decode_attention_ns=0,
    kv_bytes_per_token=1024,
    max_total_tokens=10**6,
)


def planned(rate, cached=0):
    return pool_sizes(PROFILE, Load(rate, 1000, 200, cached), Slo())._asdict()


class Fleet:
    """Applies each of the autoscaler's decisions at once, if the workers fit in `room`."""

    def __init__(self, replicas=1, room=128, **flags):
        settings = RaySettings(ray="auto", profile="p", scale_window_secs=WINDOW_S, **flags)
        self.autoscaler, self.room = Autoscaler(PROFILE, settings, replicas), room
        self.now, self.sizes, self.refusals = 0, {"prefill": 1, "decode": 1}, 0

    def run(self, seconds, rate=0, cached=0, others=(), **figures):
        """Reports steady traffic once a second. `others` replace the first workers of each pool."""
        for _ in range(seconds):
            self.now += 1
            seen = {
                role: [*others, *[Sighting(role, 0, None, **figures)] * (size - len(others))]
                for role, size in self.sizes.items()
            }
            self.autoscaler.observe(
                self.now, Traffic(rate, rate * 1000, rate, rate * cached, rate * 200, 200), seen
            )
            if decision := self.autoscaler.decide(self.now, self.sizes):
                if sum((self.sizes | decision.sizes).values()) <= self.room:
                    self.sizes = self.sizes | decision.sizes
                else:
                    self.refusals += 1
                    self.autoscaler.on_placement_failed(self.now)
        return self.sizes


def test_steady_traffic_gets_the_sizes_that_plan_starts_from():
    assert min(planned(100).values()) > 3
    assert Fleet().run(WINDOW_S, 100) == planned(100)
    assert Fleet().run(WINDOW_S, 100, cached=900) == planned(100, cached=900) != planned(100)
    assert Fleet(replicas=2).run(WINDOW_S, 100) == {role: -(-n // 2) for role, n in planned(100).items()}


def test_one_busy_second_is_averaged_over_the_window():
    assert Fleet().run(1, 100) == planned(100 / WINDOW_S)


def test_a_pool_shrinks_only_to_the_most_that_it_has_lately_needed():
    fleet = Fleet()
    fleet.run(WINDOW_S, 100)
    assert fleet.run(HOLD_S - 1, 50) == planned(100)
    assert fleet.run(2 * WINDOW_S, 50) == planned(50)
    for _ in range(5):
        assert fleet.run(HOLD_S // 2) == fleet.run(WINDOW_S, 50) == planned(50)
    assert fleet.run(HOLD_S + WINDOW_S) == {"prefill": 1, "decode": 1}


def test_the_bounds_hold_at_both_ends():
    fleet = Fleet(min_prefill=2, max_prefill=3, max_decode=2)
    assert fleet.run(5 * WINDOW_S, 100, kv_usage=1.0) == {"prefill": 3, "decode": 2}
    assert fleet.run(2 * HOLD_S) == {"prefill": 2, "decode": 1}


def test_a_size_that_was_set_by_hand_stands_for_as_long_as_one_that_was_needed():
    fleet = Fleet()
    fleet.run(2 * HOLD_S)
    fleet.sizes = {"prefill": 1, "decode": 5}
    assert fleet.run(HOLD_S)["decode"] == 5
    assert fleet.run(1)["decode"] == 1
    fleet.run(WINDOW_S, 100)
    fleet.sizes = {"prefill": 1, "decode": 1}
    assert fleet.run(1, 100) == planned(100)


@pytest.mark.parametrize(
    ("figures", "grown"),
    [
        ({"kv_usage": 0.95}, {"prefill": 1, "decode": 2}),
        ({"queued_prompt_tokens": 30_000}, {"prefill": 2, "decode": 1}),
        ({"kv_usage": 0.85, "queued_prompt_tokens": 15_000}, {"prefill": 1, "decode": 1}),
    ],
)
def test_a_pool_that_is_overloaded_for_a_whole_window_gets_one_more_worker_than_estimated(figures, grown):
    fleet = Fleet()
    fleet.run(WINDOW_S, **figures)
    fleet.run(1)
    assert fleet.run(WINDOW_S, **figures) == {"prefill": 1, "decode": 1}
    assert fleet.run(1, **figures) == grown
    assert fleet.run(3 * WINDOW_S, others=[None], **figures) == grown


def test_a_cluster_that_is_too_small_is_filled_and_further_growth_backs_off():
    fleet = Fleet(room=5)
    assert sorted(fleet.run(WINDOW_S, 1000).values()) == [2, 3]
    fleet.refusals = 0
    fleet.run(10 * WINDOW_S, 1000)
    assert 10 <= fleet.refusals <= 20
    fleet.room = 128
    assert fleet.run(2 * WINDOW_S, 1000) == {role: min(64, size) for role, size in planned(1000).items()}


def test_a_cordoned_worker_does_not_count_as_capacity():
    fleet, cordoned = Fleet(), [Sighting("decode", 0, None, is_cordoned=True)]
    assert fleet.run(1, others=cordoned) == {"prefill": 2, "decode": 2}
    assert fleet.run(2 * HOLD_S, 100, others=cordoned) == {role: n + 1 for role, n in planned(100).items()}
    assert fleet.run(HOLD_S, 100) == planned(100)


@pytest.mark.parametrize(
    "idle", [Sighting("decode", 0, None, is_cordoned=True), Sighting("decode", 0, "frozen")]
)
def test_a_worker_that_takes_no_requests_does_not_hide_that_the_others_are_full(idle):
    fleet = Fleet()
    fleet.sizes = {"prefill": 2, "decode": 2}
    assert fleet.run(WINDOW_S + 1, others=[idle], kv_usage=0.95) == {"prefill": 2, "decode": 3}


def test_the_decode_pool_does_not_shrink_to_a_size_whose_kv_caches_would_be_full():
    fleet = Fleet()
    assert fleet.run(WINDOW_S + 1, kv_usage=1.0)["decode"] == 2
    assert fleet.run(2 * HOLD_S, kv_usage=0.5)["decode"] == 2
    assert fleet.run(HOLD_S, kv_usage=0.4)["decode"] == 1


def test_the_output_of_earlier_requests_does_not_inflate_the_mean_output_length():
    autoscaler = Fleet().autoscaler
    autoscaler.observe(1, Traffic(1, 1000, 1, 0, 600_000, longest_output=2000), {"prefill": [], "decode": []})
    assert autoscaler.decide(1, {"prefill": 1, "decode": 1}) is None
