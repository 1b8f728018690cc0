"""Draws the cluster that one seed simulates: its workers, their flags, and its step and link times."""

from dataclasses import dataclass
from random import Random
from typing import Literal, Self, get_args

from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.router import Policy, RouterSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.deploy.simulator.model import MODEL_NAME, PAGE_SIZE, stand_in_specs
from twostroke.deploy.simulator.worker import WorkerSpec
from twostroke.engine.scheduler.config import SchedulerConfig

from .model import hybrid_specs

# A `mild` run loses two workers at most. A `poisoned` run loses only the workers that one request crashes.
# In both, no other request may fail, so both have the router's default retries and four workers or more.
# A `poisoned` run has one router, because two routers cannot keep their suspected requests apart.
# A `harsh` run may lose any number of workers.
Severity = Literal["mild", "poisoned", "harsh"]

MAX_REQUEST_TOKENS = 48  # prompt and output together
_ROLE_SWAP_PROBABILITY = 0.15
_KV_SPECS = [stand_in_specs()] * 8 + [stand_in_specs(1, 1, 3), stand_in_specs(2, 2, 9)]
_HYBRID_SPECS = [
    hybrid_specs(),
    hybrid_specs(1, 3),
    hybrid_specs(1, 1, 8),
    hybrid_specs(1, 2, sliding=1, window=5),
]


@dataclass(frozen=True)
class Scenario:
    severity: Severity
    workers: list[WorkerSpec]
    num_routers: int
    router_settings: RouterSettings
    is_revocable: bool  # The receiver can revoke a KV write, as with `tcp` and unlike Mooncake and NIXL.
    has_checksums: bool
    timeout_s: float  # `--disaggregation-timeout`
    watchdog_s: float
    # These are mean times. Each use takes from 0.5 to 1.5 times as long.
    step_s: float
    message_s: float
    write_s: float
    job_s: float  # a grammar mask, a checksum, or a rank's reply
    swaps_roles: bool  # All workers swap roles in every burst, and two prompts can fill a KV pool.

    @classmethod
    def draw(cls, random: Random, has_state: bool = False) -> Self:
        """With `has_state` the model has recurrent layers."""
        pick = random.choice
        (severity,) = random.choices(get_args(Severity), [4, 1, 5])
        is_harsh, has_checksums = severity == "harsh", random.random() < 0.25
        # Short time-outs keep a run short, but the defaults must be tested too.
        timeout_s, silence_s = (10.0, 5.0) if random.random() < 0.03 else (2.0, pick([1.0, 1.0, 2.5]))
        watchdog_s = silence_s + 1
        max_queued = pick([2, 5, 4096, 4096]) if is_harsh else 4096
        is_revocable = random.random() < 0.5
        swaps_roles = random.random() < _ROLE_SWAP_PROBABILITY
        pool_sizes = [MAX_REQUEST_TOKENS // PAGE_SIZE] + ([] if swaps_roles else [16, 32, 64])
        workers, kv_specs = [], pick(_HYBRID_SPECS if has_state else _KV_SPECS)
        for role in ("prefill", "decode"):
            for index in range(pick([1, 2, 2, 2, 2, 3] if is_harsh else [2] * 7 + [3])):
                context_pages, tp_size = pick(pool_sizes), pick([1] * 14 + [2, 4])
                config = SchedulerConfig(
                    kv_specs=kv_specs,
                    context_length=context_pages * PAGE_SIZE,
                    max_running=pick([2, 4, 8, 8]),
                    chunk_tokens=pick([6, 16, 64]),
                    growth_tokens=pick([0, 0, 8]),
                    prefix_cache=random.random() < 0.9,
                    chunked_prefill=random.random() < 0.9,
                    draft_tokens=(index % 2 * 3 + 1) * has_checksums if has_state else pick([0, 0, 1, 4]),
                    adapts_drafts=index == 1,
                )
                settings = WorkerSettings(
                    engine=EngineSettings(
                        model_path=MODEL_NAME, tp_size=tp_size, max_queued_requests=max_queued
                    ),
                    watchdog_timeout=watchdog_s,
                    disaggregation_mode=role,
                    disaggregation_enable_kv_checksum=has_checksums,
                    disaggregation_timeout=timeout_s,
                )
                num_pages = config.max_prefill_pages(config.context_length)
                workers.append(WorkerSpec(f"{role}-{index}", role, num_pages, config, settings))
        retries = RouterSettings.retry_max_retries
        router_settings = RouterSettings(
            policy=pick(["cache_aware", *get_args(Policy)]),
            local_prefill_tokens=pick([0, 0, 6, None]),
            health_check_timeout_secs=silence_s,
            retry_max_retries=pick([1, 2, 3, retries, retries, 16]) if is_harsh else retries,
            disable_retries=is_harsh and random.random() < 0.1,
            disable_single_role_fallback=is_harsh and random.random() < 0.3,
        )
        return cls(
            severity,
            workers,
            num_routers=1 if severity == "poisoned" else pick([1, 1, 1, 2]),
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
