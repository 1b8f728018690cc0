"""Our job on a Ray cluster: its nodes, and our placement groups.

No actor or group is detached, so Ray removes them all when this process ends, however it does.
Calls that wait for Ray's head run on threads, so that a head that hangs keeps no signal from being heard.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from typing import Any, Literal

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup

from ...common.errors import SetupError
from ...common.net.address import Address
from ..process.signals import in_thread
from .resources import Footprint, Node

POLL_S = 0.1
_DIAL_TIMEOUT_S = 5.0
_JOIN_TIMEOUT_S = 120.0
_SLOW_RAY_S = 60.0  # beyond the user's timeout, while there is room
_RELEASE_TIMEOUT_S = 5.0

_Verdict = Literal["placed", "no room", "open"]


async def connect(address: str) -> None:
    try:
        await asyncio.wait_for(in_thread(lambda: _join(address)), _JOIN_TIMEOUT_S)
    except TimeoutError:
        raise SetupError(f"Ray at {address} has not let this process join in {_JOIN_TIMEOUT_S:g} s") from None


def _join(address: str) -> None:
    if address != "auto":  # Ray itself would try for many minutes
        head = Address.parse(address)
        try:
            socket.create_connection((head.host, head.port), _DIAL_TIMEOUT_S).close()
        except OSError as error:
            raise SetupError(f"no Ray head answers at {address}: {error.strerror or error}") from None
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # of many kinds
        raise SetupError(
            f"cannot join Ray at {address}; run `up` on one of its nodes, with its version of Ray: {error}"
        ) from None


async def find_nodes() -> list[Node]:
    def find() -> list[Node]:
        free = available_resources_per_node()
        return [
            Node(node["NodeManagerAddress"], node["Resources"], free.get(node["NodeID"], {}))
            for node in ray.nodes()
            if node["Alive"]
        ]

    return sorted(await in_thread(find), key=lambda node: node.ip)


class Groups:
    """One placement group a worker. Ray moves a group whose node is lost, once there is room."""

    def __init__(self, footprint: Footprint, timeout_s: float) -> None:
        self.footprint, self._timeout_s = footprint, timeout_s

    async def reserve(self, count: int) -> list[PlacementGroup]:
        """All of them or none."""
        bundles = [self.footprint.bundle] * self.footprint.hosts
        groups: list[PlacementGroup] = []
        try:
            for _ in range(count):
                groups.append(await in_thread(lambda: ray.util.placement_group(bundles, "STRICT_SPREAD")))
            deadline = time.monotonic() + self._timeout_s
            while set(await _verdicts(groups)) - {"placed"}:
                if (late_s := time.monotonic() - deadline) > 0:
                    if shortage := await self.shortage(groups):
                        raise SetupError(shortage)
                    if late_s > _SLOW_RAY_S:
                        raise SetupError(f"Ray has room for {count} more worker(s), but does not place them")
                await asyncio.sleep(POLL_S)
        except BaseException:
            await self.release(groups)
            raise
        return groups

    async def shortage(self, groups: list[PlacementGroup]) -> str | None:
        """Why some of the groups have no place, once Ray has placed those that it can."""
        if "open" in (verdicts := await _verdicts(groups)):
            return None
        nodes = await find_nodes()
        is_steady = verdicts == await _verdicts(groups)
        return self.footprint.shortage(verdicts.count("no room"), nodes) if is_steady else None

    async def release(self, groups: list[PlacementGroup]) -> None:
        """Those that wait go first, or Ray would begin to put them where the others were."""
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                verdicts = dict(zip(groups, await _verdicts(groups), strict=True))
                for group in sorted(groups, key=lambda each: verdicts[each] == "placed"):
                    await in_thread(functools.partial(ray.util.remove_placement_group, group))


async def _verdicts(groups: list[PlacementGroup]) -> list[_Verdict]:
    return await in_thread(lambda: [_verdict(ray.util.placement_group_table(group)) for group in groups])


def _verdict(table: dict[str, Any]) -> _Verdict:
    """Ray keeps no `scheduling_state` up to date for a group that has lost its node."""
    if table["state"] == "CREATED":
        return "placed"
    has_failed = table["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")
    return "no room" if has_failed or table["state"] == "RESCHEDULING" else "open"
