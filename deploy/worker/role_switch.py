"""Switches a running worker between the prefill and decode roles, and cordons it.

The engine loop calls `RoleSwitch` for each `Assign` message. A switch only adds: the engine gains the KV
connector of the new role, and keeps the one that it had. So hand-offs in flight finish as they began,
quarantined pages still get their fences, and a request that was sent before the switch is served. No port
closes either, which a peer would take as proof that this process has ended.
"""

import logging
from collections.abc import Callable
from functools import partial
from itertools import count

from msgspec.structs import replace

from ...common.errors import SetupError
from ...common.protocol.engine import Assign, Duty, WorkerRole
from .build_handoff import Handoff

log = logging.getLogger(__name__)


class RoleSwitch:
    """Implements the engine loop's `RoleController`, which applies `Assign` messages in order of arrival.

    `duty` holds the current role, cordon and ports, which the engine reports to routers in each `Status`.
    """

    def __init__(self, handoff: Handoff, initial_role: WorkerRole) -> None:
        self.duty = Duty(initial_role, False, **handoff.ports())
        self._handoff = handoff
        self._numbers = count(1)
        # These are the numbers of the latest orders that set each field. An order that adds a connector can
        # finish after a later order, and must not undo that one.
        self._role_set_by = self._cordon_set_by = 0

    def assign(self, order: Assign, done: Callable[[str | None], None]) -> None:
        finish = partial(self._finish, next(self._numbers), order, done)
        if order.role is None:
            finish(None)
        else:
            self._handoff.add_connector(order.role, finish)

    def _finish(
        self, number: int, order: Assign, done: Callable[[str | None], None], error: SetupError | None
    ) -> None:
        if error is not None:
            log.warning("this worker cannot become a %s worker: %s", order.role, error)
            done(str(error))
            return
        if order.role is not None and number > self._role_set_by:
            if order.role != self.duty.role:
                log.info("this worker is now a %s worker", order.role)
            self._role_set_by = number
            self.duty = replace(self.duty, role=order.role, **self._handoff.ports())
        if order.is_cordoned is not None and number > self._cordon_set_by:
            if order.is_cordoned != self.duty.is_cordoned:
                log.info("this worker is %s", "cordoned" if order.is_cordoned else "no longer cordoned")
            self._cordon_set_by = number
            self.duty = replace(self.duty, is_cordoned=order.is_cordoned)
        done(None)
