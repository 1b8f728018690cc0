"""The pools' seats over a stand-in for Ray, and `scale` against a router that is not on it."""

import asyncio
import functools

import pytest

from support import processes
from twostroke.common.errors import SetupError
from twostroke.common.protocol.scaling import Sighting, Sizes
from twostroke.deploy.ray.pools import RayPools
from twostroke.deploy.ray.settings import RaySettings
from twostroke.deploy.up import supervisor


class Site:
    """A group is an object, and holds one life at a time."""

    def __init__(self, room):
        self.room, self.held, self.lives, self.tasks = room, {}, {}, []
        self.broken = None
        self.pools = RayPools(
            RaySettings(ray="auto", max_decode=3),
            self,
            functools.partial(Life, self),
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
        """After the router has seen every worker that serves, and those named in that way."""
        self.pools.take_sightings(
            {
                each.url: seen.get(each.url) or Sighting(each.role, 0, None)
                for each in self.pools.seats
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


class Life:
    def __init__(self, site, name, group):
        assert site.held[group] is None
        self.site, self.name, self.group, self.is_draining = site, name, group, False
        self.end = asyncio.get_running_loop().create_future()
        self.freeze = asyncio.Event()
        site.held[group] = self
        site.lives.setdefault(name, []).append(self)

    async def start(self, role, on_shortage):
        self.role = role
        if self.site.broken:
            raise SetupError(self.site.broken)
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
        self.site.held[self.group] = None


def on_a_site(test):
    """With room for four, one prefill worker and two decode workers."""

    async def run():
        site = Site(4)
        await site.pools.resize(Sizes(1, 2))
        await site.settled("prefill-0", "decode-0", "decode-1")
        await test(site)

    return lambda: asyncio.run(run())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_S", 0.001)


@on_a_site
async def test_a_refused_change_changes_nothing(site):
    for sizes, cause in ((Sizes(4, 1), "no room"), (Sizes(2, 4), "above"), (Sizes(0), "below")):
        with pytest.raises(SetupError, match=cause):
            await site.pools.resize(sizes)
        assert site.states() == dict.fromkeys(["prefill-0", "decode-0", "decode-1"], "ready")
        assert len(site.held) == 3


@on_a_site
async def test_the_least_loaded_worker_leaves_and_keeps_its_group_until_it_has_drained(site):
    site.states(**{"decode-1": Sighting("decode", 5, None)})
    await site.pools.resize(Sizes(decode=1))
    (life,) = site.lives["decode-0"]
    await site.until(lambda: life.is_draining)
    assert (site.states()["decode-0"], site.pools.describe().decode.size, len(site.held)) == (
        "draining",
        1,
        3,
    )
    life.end.set_result(("drained", True))
    await site.settled("prefill-0", "decode-1")
    assert len(site.held) == 2


@on_a_site
async def test_a_frozen_worker_is_replaced_in_its_group_without_a_drain(site):
    (life,) = lives = site.lives["decode-0"]
    life.freeze.set()
    await site.until(lambda: len(lives) == 2)
    await site.settled("prefill-0", "decode-0", "decode-1")
    assert site.held[life.group] is lives[1] and not life.is_draining


@on_a_site
async def test_a_cordoned_worker_says_so_and_leaves_before_one_that_takes_requests(site):
    site.states(**{"decode-0": Sighting("decode", 5, None, is_cordoned=True)})
    assert [member.problem for member in site.pools.describe().decode.workers] == ["it is cordoned", None]
    await site.pools.resize(Sizes(decode=1))
    assert [seat.name for seat in site.pools.staying("decode")] == ["decode-1"]


@on_a_site
async def test_a_full_cluster_changes_its_split_and_changes_it_back_while_a_worker_drains(site):
    site.room = 3
    await site.pools.resize(Sizes(2, 1))
    await site.pools.resize(Sizes(1, 2))
    (life,) = site.lives["decode-1"]
    await site.until(lambda: life.is_draining)
    life.end.set_result(("drained", True))
    await site.settled("prefill-0", "decode-0", "decode-2")
    assert site.lives["decode-2"][0].group is life.group and "prefill-1" not in site.lives


@on_a_site
async def test_a_worker_that_keeps_failing_is_never_given_up_on_and_is_the_first_to_go(site):
    site.broken = "no GPU"
    site.lives["decode-0"][0].end.set_result(("killed", False))
    await site.until(lambda: len(site.lives["decode-0"]) > 2 * supervisor.MAX_QUICK_DEATHS)
    member = site.pools.describe().decode.workers[0]
    assert (member.state, member.url, member.problem) == ("failing", None, "no GPU")
    await site.pools.resize(Sizes(decode=1))
    await site.settled("prefill-0", "decode-1")


@on_a_site
async def test_a_switched_worker_counts_and_comes_back_in_its_new_role_and_a_removed_one_is_replaced(site):
    site.states(**{"decode-1": Sighting("prefill", 0, None)})
    assert site.pools.sizes() == {"prefill": 2, "decode": 1}
    site.states(**{"decode-1": Sighting("decode", 0, "it was removed", was_removed=True)})
    (life,) = site.lives["decode-1"]
    await site.until(lambda: life.is_draining)
    life.end.set_result(("drained", True))
    await site.until(lambda: len(site.lives["decode-1"]) == 2)
    await site.settled("prefill-0", "decode-0", "decode-1")
    assert site.lives["decode-1"][1].role == "prefill"


@on_a_site
async def test_a_stop_in_the_middle_of_a_change_leaves_no_group(site):
    await site.pools.resize(Sizes(3, 1))
    await site.until(lambda: site.lives["decode-1"][0].is_draining)
    for task in site.tasks:
        task.cancel()
    await asyncio.wait(site.tasks)
    await site.pools.release()
    assert not site.held


@pytest.mark.parametrize("flags", [(), ("--mini-lb",)])
def test_scale_says_what_to_do_with_a_router_that_is_not_on_ray(flags):
    with processes.start("router", *flags) as router:
        result = processes.run("scale", "--url", router.url, "--decode", 2)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "not on Ray" in result.stderr and "kubectl scale" in result.stderr
