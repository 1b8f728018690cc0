"""Tests the worker pools over a fake Ray, and `scale` against a router that is not on Ray."""

import asyncio
import functools

import pytest

from support.servers import processes
from twostroke.common.errors import SetupError
from twostroke.common.protocol.scaling import Sighting, Sizes
from twostroke.deploy.ray.pools import RayPools
from twostroke.deploy.ray.settings import RaySettings
from twostroke.deploy.up import supervisor


class FakeRay:
    """Replaces `PlacementGroups`. A group is a plain object, and holds one worker run at a time."""

    def __init__(self, room):
        self.room, self.held, self.runs, self.tasks = room, {}, {}, []
        self.broken = None
        self.pools = RayPools(
            RaySettings(ray="auto", max_decode=3),
            self,
            functools.partial(FakeWorkerRun, self),
            lambda work: self.tasks.append(asyncio.create_task(work)),
            lambda line: None,
        )

    async def reserve(self, count):
        await asyncio.sleep(0)
        if len(self.held) + count > self.room:
            raise SetupError("no room")
        groups = [object() for _ in range(count)]
        self.held |= dict.fromkeys(groups)
        return groups

    async def release(self, groups):
        assert not any(map(self.held.pop, groups))

    def states(self, **seen):
        """Reports every serving worker as healthy, unless `seen` says otherwise, and returns their states."""
        self.pools.on_sightings(
            {
                each.url: seen.get(each.url) or Sighting(each.role, 0, None)
                for each in self.pools.slots
                if each.url
            }
        )
        pools = self.pools.describe()
        return {member.name: member.state for member in (*pools.prefill.workers, *pools.decode.workers)}

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                assert not [task.exception() for task in self.tasks if task.done() and task.exception()]
                await asyncio.sleep(0.001)

    async def settled(self, *names):
        await self.until(lambda: self.states() == dict.fromkeys(names, "ready"))


class FakeWorkerRun:
    def __init__(self, ray, name, group):
        assert ray.held[group] is None
        self.ray, self.name, self.group, self.is_draining = ray, name, group, False
        self.end = asyncio.get_running_loop().create_future()
        self.freeze = asyncio.Event()
        ray.held[group] = self
        ray.runs.setdefault(name, []).append(self)

    async def start(self, role, on_shortage):
        self.role = role
        if self.ray.broken:
            raise SetupError(self.ray.broken)
        return self.name

    async def ended(self):
        return await asyncio.shield(self.end)

    async def frozen(self, url):
        await self.freeze.wait()
        return f"{url} is frozen", False

    async def drain(self):
        self.is_draining = True
        await self.ended()

    async def stop(self):
        self.ray.held[self.group] = None


def on_fake_ray(test):
    """Runs the test with one prefill worker and two decode workers, on a cluster that fits four."""

    async def run():
        ray = FakeRay(4)
        await ray.pools.resize(Sizes(1, 2))
        await ray.settled("prefill-0", "decode-0", "decode-1")
        await test(ray)

    return lambda: asyncio.run(run())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_BACKOFF_S", 0.001)


@on_fake_ray
async def test_a_refused_resize_changes_nothing(ray):
    for sizes, cause in ((Sizes(4, 1), "no room"), (Sizes(2, 4), "above"), (Sizes(0), "below")):
        with pytest.raises(SetupError, match=cause):
            await ray.pools.resize(sizes)
        assert ray.states() == dict.fromkeys(["prefill-0", "decode-0", "decode-1"], "ready")
        assert len(ray.held) == 3


@on_fake_ray
async def test_the_least_loaded_worker_leaves_and_keeps_its_group_until_it_has_drained(ray):
    ray.states(**{"decode-1": Sighting("decode", 5, None)})
    await ray.pools.resize(Sizes(decode=1))
    (worker_run,) = ray.runs["decode-0"]
    await ray.until(lambda: worker_run.is_draining)
    assert (ray.states()["decode-0"], ray.pools.describe().decode.size, len(ray.held)) == (
        "draining",
        1,
        3,
    )
    worker_run.end.set_result(("drained", True))
    await ray.settled("prefill-0", "decode-1")
    assert len(ray.held) == 2


@on_fake_ray
async def test_a_frozen_worker_is_replaced_in_its_group_without_a_drain(ray):
    (worker_run,) = runs = ray.runs["decode-0"]
    worker_run.freeze.set()
    await ray.until(lambda: len(runs) == 2)
    await ray.settled("prefill-0", "decode-0", "decode-1")
    assert ray.held[worker_run.group] is runs[1] and not worker_run.is_draining


@on_fake_ray
async def test_a_cordoned_worker_says_so_and_leaves_before_one_that_takes_requests(ray):
    ray.states(**{"decode-0": Sighting("decode", 5, None, is_cordoned=True)})
    assert [member.problem for member in ray.pools.describe().decode.workers] == ["it is cordoned", None]
    await ray.pools.resize(Sizes(decode=1))
    assert [slot.name for slot in ray.pools.staying("decode")] == ["decode-1"]


@on_fake_ray
async def test_a_full_cluster_changes_its_ratio_of_roles_and_changes_it_back_while_a_worker_drains(ray):
    ray.room = 3
    await ray.pools.resize(Sizes(2, 1))
    await ray.pools.resize(Sizes(1, 2))
    (worker_run,) = ray.runs["decode-1"]
    await ray.until(lambda: worker_run.is_draining)
    worker_run.end.set_result(("drained", True))
    await ray.settled("prefill-0", "decode-0", "decode-2")
    assert ray.runs["decode-2"][0].group is worker_run.group and "prefill-1" not in ray.runs


@on_fake_ray
async def test_a_worker_that_keeps_failing_is_never_given_up_on_and_is_the_first_to_go(ray):
    ray.broken = "no GPU"
    ray.runs["decode-0"][0].end.set_result(("killed", False))
    await ray.until(lambda: len(ray.runs["decode-0"]) > 2 * supervisor.MAX_CONSECUTIVE_CRASHES)
    member = ray.pools.describe().decode.workers[0]
    assert (member.state, member.url, member.problem) == ("failing", None, "no GPU")
    await ray.pools.resize(Sizes(decode=1))
    await ray.settled("prefill-0", "decode-1")


@on_fake_ray
async def test_a_switched_worker_counts_and_comes_back_in_its_new_role_and_a_removed_one_is_replaced(ray):
    ray.states(**{"decode-1": Sighting("prefill", 0, None)})
    assert ray.pools.sizes() == {"prefill": 2, "decode": 1}
    ray.states(**{"decode-1": Sighting("decode", 0, "it was removed", was_removed=True)})
    (worker_run,) = ray.runs["decode-1"]
    await ray.until(lambda: worker_run.is_draining)
    worker_run.end.set_result(("drained", True))
    await ray.until(lambda: len(ray.runs["decode-1"]) == 2)
    await ray.settled("prefill-0", "decode-0", "decode-1")
    assert ray.runs["decode-1"][1].role == "prefill"


@on_fake_ray
async def test_a_stop_during_a_resize_leaves_no_placement_group(ray):
    await ray.pools.resize(Sizes(3, 1))
    await ray.until(lambda: ray.runs["decode-1"][0].is_draining)
    for task in ray.tasks:
        task.cancel()
    await asyncio.wait(ray.tasks)
    await ray.pools.release()
    assert not ray.held


@pytest.mark.parametrize("flags", [(), ("--mini-lb",)])
def test_scale_says_what_to_do_with_a_router_that_is_not_on_ray(flags):
    with processes.start("router", *flags) as router:
        result = processes.run("scale", "--url", router.url, "--decode", 2)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "not on Ray" in result.stderr and "kubectl scale" in result.stderr
