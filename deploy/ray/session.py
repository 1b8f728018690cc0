"""Connects `up` to a Ray cluster, lists its nodes, and reserves placement groups.

No actor or group is detached, so Ray removes them all when this process ends, even if it is killed. Calls
that wait for Ray's head node run on threads, so that `up` still handles signals if the head hangs.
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
from .resources import Node, WorkerResources

POLL_S = 0.1
_DIAL_TIMEOUT_S = 5.0
_JOIN_TIMEOUT_S = 120.0
_SLOW_RAY_S = 60.0  # extra time after --placement-timeout-secs, as long as the resources are free
_RELEASE_TIMEOUT_S = 5.0

_GroupState = Literal["placed", "unplaceable", "pending"]


async def connect(address: str) -> None:
    """Joins the Ray cluster as a driver. Raises `SetupError` if it cannot."""
    try:
        await asyncio.wait_for(in_thread(lambda: _join(address)), _JOIN_TIMEOUT_S)
    except TimeoutError:
        raise SetupError(f"Ray at {address} has not let this process join in {_JOIN_TIMEOUT_S:g} s") from None


def _join(address: str) -> None:
    if address != "auto":  # Ray itself would retry an unreachable head for many minutes.
        head = Address.parse(address)
        try:
            socket.create_connection((head.host, head.port), _DIAL_TIMEOUT_S).close()
        except OSError as error:
            raise SetupError(f"no Ray head answers at {address}: {error.strerror or error}") from None
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many unrelated types here.
        raise SetupError(
            f"cannot join Ray at {address}; run `up` on one of its nodes, with its version of Ray: {error}"
        ) from None


async def find_nodes() -> list[Node]:
    """Returns the live nodes, ordered by IP address."""

    def find() -> list[Node]:
        free = available_resources_per_node()
        return [
            Node(node["NodeManagerAddress"], node["Resources"], free.get(node["NodeID"], {}))
            for node in ray.nodes()
            if node["Alive"]
        ]

    return sorted(await in_thread(find), key=lambda node: node.ip)


class PlacementGroups:
    """Reserves one placement group per worker. Ray moves a lost node's group once another node is free."""

    def __init__(self, resources: WorkerResources, timeout_s: float) -> None:
        self.resources, self._timeout_s = resources, timeout_s

    async def reserve(self, count: int) -> list[PlacementGroup]:
        """Reserves `count` groups, or reserves none and raises `SetupError`."""
        bundles = [self.resources.bundle] * self.resources.hosts
        groups: list[PlacementGroup] = []
        try:
            for _ in range(count):
                groups.append(await in_thread(lambda: ray.util.placement_group(bundles, "STRICT_SPREAD")))
            deadline = time.monotonic() + self._timeout_s
            while set(await _group_states(groups)) - {"placed"}:
                if (late_s := time.monotonic() - deadline) > 0:
                    if shortage := await self.shortage(groups):
                        raise SetupError(shortage)
                    if late_s > _SLOW_RAY_S:
                        raise SetupError(f"Ray can fit {count} more worker(s), but has not placed them")
                await asyncio.sleep(POLL_S)
        except BaseException:
            await self.release(groups)
            raise
        return groups

    async def shortage(self, groups: list[PlacementGroup]) -> str | None:
        """Explains why some groups cannot be placed. Returns None while Ray is still placing them."""
        if "pending" in (states := await _group_states(groups)):
            return None
        nodes = await find_nodes()
        is_steady = states == await _group_states(groups)
        return self.resources.shortage(states.count("unplaceable"), nodes) if is_steady else None

    async def release(self, groups: list[PlacementGroup]) -> None:
        """Removes the groups. Unplaced ones go first, or Ray would start placing them on the freed nodes."""
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                states = dict(zip(groups, await _group_states(groups), strict=True))
                for group in sorted(groups, key=lambda each: states[each] == "placed"):
                    await in_thread(functools.partial(ray.util.remove_placement_group, group))


async def _group_states(groups: list[PlacementGroup]) -> list[_GroupState]:
    return await in_thread(lambda: [_group_state(ray.util.placement_group_table(group)) for group in groups])


def _group_state(table: dict[str, Any]) -> _GroupState:
    """Reads a group's state. Ray does not update `scheduling_state` for a group that has lost its node."""
    if table["state"] == "CREATED":
        return "placed"
    has_failed = table["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")
    return "unplaceable" if has_failed or table["state"] == "RESCHEDULING" else "pending"
