"""The autoscaler reaches the same pool sizes as `plan`, even where the estimate alone is wrong."""

import asyncio
import json

import psutil
import pytest

from twostroke.common.errors import SetupError
from twostroke.common.protocol.scaling import Traffic
from twostroke.deploy.cli.main import parse
from twostroke.deploy.plan.command import run_command
from twostroke.deploy.plan.profile import Profile, profile_text
from twostroke.deploy.plan.sizing import Load, Slo, pool_sizes
from twostroke.deploy.process.parent import Simulated
from twostroke.deploy.ray import sizing as module
from twostroke.deploy.ray.autoscaler import Autoscaler
from twostroke.deploy.ray.settings import RaySettings
from twostroke.deploy.ray.sizing import PoolSizer

PROFILE = Profile(
    prompt_steps=[(100, 10.0), (1000, 100.0)],
    decode_steps=[(1, 10.0), (100, 10.0)],
    prompt_attention_ns=0,
    decode_attention_ns=0,
    kv_bytes_per_token=1024,
    max_total_tokens=16_000,
)
LOAD = Load(460, 20, 1)  # keeps one prefill worker busier than the estimate allows


def test_the_autoscaler_ends_at_the_smallest_disaggregated_layout_that_meets_the_slo(tmp_path, capsys):
    (path := tmp_path / "profile.json").write_text(profile_text(PROFILE))
    run_command(
        parse(f"plan --profile {path} --rate 460 --input-len 10-30 --output-len 1 --json -".split())[1]
    )
    tried = json.loads(capsys.readouterr().out)["tried"]
    split = next(each for each in tried if each["prefill"] and each["good_share"] >= 0.9)

    autoscaler = Autoscaler(PROFILE, RaySettings(ray="auto", profile="p", scale_window_secs=1), 1)
    autoscaler.observe(0, Traffic(460, 460 * 20, 460, 0, 460, 1), {"prefill": [], "decode": []})
    asyncio.run(autoscaler.sizer.correct(load := autoscaler.load(0)))
    assert autoscaler.sizer.sizes(load) == (split["prefill"], split["decode"]) == (1, 1)
    assert autoscaler.decide(0, {"prefill": 1, "decode": 1}) is None
    assert pool_sizes(PROFILE, load, Slo()) == (2, 1)


def test_a_simulation_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(module, "SIMULATION_TIMEOUT_S", 0.01)
    before = set(psutil.Process().children())
    with pytest.raises(SetupError, match=r"takes over 0\.01 s"):
        asyncio.run(PoolSizer(PROFILE, Slo()).correct(LOAD))
    assert set(psutil.Process().children()) <= before


class Scripted(PoolSizer):
    """A sizer whose simulations return, or raise, the given outcomes in order."""

    def __init__(self, *outcomes):
        super().__init__(PROFILE, Slo())
        self.outcomes = list(outcomes)

    async def _simulate(self, load):
        if isinstance(outcome := self.outcomes.pop(0), SetupError):
            raise outcome
        return Simulated(*outcome)

    def after(self, load):
        asyncio.run(self.correct(load))
        return self.sizes(load)


def test_a_correction_lasts_until_the_load_has_moved_and_does_not_grow_with_a_surge():
    sizer, surge = Scripted((1, 3), (9, 2)), Load(4600, 20, 1)
    assert sizer.after(LOAD) == sizer.after(Load(480, 21, 1, cached_tokens=1)) == (1, 3)
    assert pool_sizes(PROFILE, surge, Slo()) == (11, 1) and sizer.sizes(surge) == (10, 3)
    assert sizer.after(surge) == (9, 2)
    assert sizer.after(Load(0, 0, 0)) == (1, 1)


def test_with_cache_hits_the_simulation_only_adds_workers():
    assert Scripted((1, 3)).after(Load(460, 40, 1, cached_tokens=20)) == (2, 3)


def test_a_failed_simulation_leaves_the_estimate_and_is_logged_once():
    sizer, lines = Scripted((1, 3), SetupError("no"), SetupError("no"), SetupError("never")), []
    loads = iter(Load(rate, 20, 1) for rate in (460, 600, 750, 900))

    async def watch():
        keeping = asyncio.create_task(sizer.keep_corrected(lambda: next(loads), 0, lines.append))
        while sizer.outcomes:
            await asyncio.sleep(0)
        keeping.cancel()

    asyncio.run(watch())
    assert lines == ["scaling by the estimate alone: no", "scaling by the estimate alone: never"]
    assert sizer.sizes(LOAD) == (2, 1)
