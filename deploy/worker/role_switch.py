"""Gives a running engine another role, or cordons it.

A switch only adds: the engine gains the other side of the hand-off, and keeps the one that it had. So
hand-offs in flight end as they began, quarantined pages get their fences, no port closes that a peer would
take for the end of this process, and a request that crosses the switch is served.
"""

import logging
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from ...common.errors import SetupError
from ...common.protocol.engine import Assign, Duty, WorkerRole

log = logging.getLogger(__name__)

Added = Callable[[SetupError | None], None]


class Sides(Protocol):
    def add_side(self, role: WorkerRole, done: Added) -> None:
        """The one that this role needs, unless it is there."""

    def ports(self) -> dict[str, int | None]: ...


class RoleSwitch:
    def __init__(self, handoff: Sides, first_role: WorkerRole) -> None:
        self.duty = Duty(first_role, False, **handoff.ports())
        self._handoff = handoff
        self._numbers = count(1)
        # An order that adds a side takes a while, and must not undo one that has overtaken it.
        self._role_set_by = self._cordon_set_by = 0

    def assign(self, order: Assign, done: Callable[[str | None], None]) -> None:
        finish = partial(self._finish, next(self._numbers), order, done)
        if order.role is None:
            finish(None)
        else:
            self._handoff.add_side(order.role, finish)

    def _finish(
        self, number: int, order: Assign, done: Callable[[str | None], None], error: SetupError | None
    ) -> None:
        if error is not None:
            log.warning("cannot become a %s worker: %s", order.role, error)
            done(str(error))
            return
        if order.role is not None and number > self._role_set_by:
            if order.role != self.duty.role:
                log.info("is now a %s worker", order.role)
            self._role_set_by = number
            self.duty = replace(self.duty, role=order.role, **self._handoff.ports())
        if order.is_cordoned is not None and number > self._cordon_set_by:
            if order.is_cordoned != self.duty.is_cordoned:
                log.info("is cordoned" if order.is_cordoned else "is no longer cordoned")
            self._cordon_set_by = number
            self.duty = replace(self.duty, is_cordoned=order.is_cordoned)
        done(None)
