"""A launch that blocks the event loop does not hold back the previous step's tokens."""

from unittest.mock import Mock

import pytest

from twostroke.common.protocol.engine import EngineStats, Sampling
from twostroke.deploy.simulator.model import stand_in_specs
from twostroke.engine.data_parallel.agreement import StepAgreement
from twostroke.engine.data_parallel.engine import DpAttentionEngine
from twostroke.engine.kv_cache.page_pool import PagePool
from twostroke.engine.request import Request
from twostroke.engine.scheduler.config import SchedulerConfig
from twostroke.engine.scheduler.output import RunnerOutput
from twostroke.engine.scheduler.scheduler import Scheduler


@pytest.mark.parametrize("has_host_sync", [False, True])
def test_only_a_step_without_a_host_sync_is_launched_ahead(has_host_sync):
    config = SchedulerConfig(stand_in_specs(page_size=16), 64, 2, 16, growth_tokens=0)
    scheduler = Scheduler(config, PagePool(16), EngineStats())
    executor = Mock(**{"result.return_value": None, "layer_slices_done.return_value": 0})
    agreement = StepAgreement(0, 1, Mock())
    engine = DpAttentionEngine(scheduler, executor, lambda: 0.0, agreement, lambda sizes: has_host_sync)
    for token in (1, 2):  # Each prompt fills a step.
        scheduler.add(Request(str(token), [token] * 16, Sampling(1)))
    while engine.advance():
        pass
    launched_early = 1 if has_host_sync else 2
    assert executor.forward.call_count == launched_early

    executor.result.return_value = RunnerOutput([7])
    assert engine.advance() and scheduler.outbox  # The event loop sends the outbox before it advances again.
    assert executor.forward.call_count == launched_early
    executor.result.return_value = None
    engine.advance(may_schedule=False)
    assert executor.forward.call_count == executor.sample.call_count == 2
