"""The cluster that one seed stands for: its workers, their flags and how fast things are."""

from dataclasses import dataclass
from random import Random
from typing import Literal, Self, get_args

from ...common.config.engine import EngineSettings
from ...common.config.router import Policy, RouterSettings
from ...common.config.server import WorkerSettings
from ...common.protocol.registration import WorkerRole
from ...engine.scheduler.config import SchedulerConfig
from .model import PAGE_SIZE, stand_in_specs

# `mild` loses two workers at most, and `poisoned` only those that one request kills. Neither excuses an error
# in any other request, so both have the router's defaults and four workers or more. `poisoned` has one
# router, because two cannot keep their suspects apart.
Climate = Literal["mild", "poisoned", "harsh"]

MOST_TOKENS = 48  # of a request's prompt and answer together
_SHARE_THAT_SWAPS = 0.15
_GROUPS = [stand_in_specs()] * 8 + [stand_in_specs(1, 1, 3), stand_in_specs(2, 2, 9)]


@dataclass(frozen=True)
class WorkerPlan:
    host: str
    role: WorkerRole
    pages: int
    ranks: int
    limits: SchedulerConfig
    settings: WorkerSettings


@dataclass(frozen=True)
class Scenario:
    climate: Climate
    workers: list[WorkerPlan]
    routers: int
    router_settings: RouterSettings
    is_revocable: bool  # as `tcp` is, and Mooncake and NIXL are not
    has_checksums: bool
    timeout_s: float  # of hand-offs
    watchdog_s: float
    # Each of these takes from half to one and a half times as long.
    step_s: float
    message_s: float
    write_s: float
    job_s: float  # a mask, a checksum, or a rank's answer
    swaps_roles: bool = False  # in every burst, over pools that two prompts can fill

    @classmethod
    def draw(cls, random: Random) -> Self:
        pick = random.choice
        climates: list[Climate] = ["mild", "poisoned", "harsh"]
        (climate,) = random.choices(climates, [4, 1, 5])
        is_harsh, has_checksums = climate == "harsh", random.random() < 0.25
        # Short time-outs keep a run short, and the defaults must work too.
        timeout_s, silence_s = (10.0, 5.0) if random.random() < 0.03 else (2.0, pick([1.0, 1.0, 2.5]))
        watchdog_s = silence_s + 1
        queue = pick([2, 5, 4096, 4096]) if is_harsh else 4096
        is_revocable = random.random() < 0.5
        swaps_roles = random.random() < _SHARE_THAT_SWAPS
        pool_sizes = [MOST_TOKENS // PAGE_SIZE] + ([] if swaps_roles else [16, 32, 64])
        roles: list[WorkerRole] = ["prefill", "decode"]
        workers, groups = [], pick(_GROUPS)
        for role in roles:
            settings = WorkerSettings(
                engine=EngineSettings(model_path="stand-in", max_queued_requests=queue),
                watchdog_timeout=watchdog_s,
                disaggregation_mode=role,
                disaggregation_enable_kv_checksum=has_checksums,
                disaggregation_timeout=timeout_s,
            )
            for index in range(pick([1, 2, 2, 2, 2, 3] if is_harsh else [2] * 7 + [3])):
                pages, ranks = pick(pool_sizes), pick([1] * 14 + [2, 4])
                limits = SchedulerConfig(
                    kv_specs=groups,
                    context_length=pages * PAGE_SIZE,
                    max_running=pick([2, 4, 8, 8]),
                    chunk_tokens=pick([6, 16, 64]),
                    growth_tokens=pick([0, 0, 8]),
                    prefix_cache=random.random() < 0.9,
                    split_prompts=random.random() < 0.9,
                    draft_tokens=pick([0, 0, 1, 4]),
                )
                pages = limits.pages_to_read(limits.context_length)
                workers.append(WorkerPlan(f"{role}-{index}", role, pages, ranks, limits, settings))
        tries = RouterSettings.retry_max_retries
        router_settings = RouterSettings(
            policy=pick(["cache_aware", *get_args(Policy)]),
            local_prefill_tokens=pick([0, 0, 6, None]),
            health_check_timeout_secs=silence_s,
            retry_max_retries=pick([1, 2, 3, tries, tries, 16]) if is_harsh else tries,
            disable_retries=is_harsh and random.random() < 0.1,
            disable_single_role_fallback=is_harsh and random.random() < 0.3,
        )
        return cls(
            climate,
            workers,
            routers=1 if climate == "poisoned" else pick([1, 1, 1, 2]),
            router_settings=router_settings,
            is_revocable=is_revocable,
            has_checksums=has_checksums,
            timeout_s=timeout_s,
            watchdog_s=watchdog_s,
            step_s=pick([0.003, 0.01, 0.02]),
            message_s=pick([0.0005, 0.002, 0.008]),
            write_s=pick([0.0003, 0.0003, 0.0003, 0.001, 0.02]),
            job_s=pick([0.0005, 0.004, 0.02]),
            swaps_roles=swaps_roles,
        )
