"""One fault after another on a fleet under load, and the checks that follow them."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..clusters import wait_until_empty
from ..processes import START_TIMEOUT_S, wait_until
from .clients import Clients
from .faults import LOSSES, Fault, caused
from .fleet import DECODES, PAGE_BYTES, PREFILLS, WORKERS

_SLOW_BYTES_PER_S = 500_000
_LEAST_IN_FLIGHT = 6


class Blow(NamedTuple):
    fault: Fault
    began: float
    ended: float
    kv_bytes: int  # on the way to or from a victim when it fell
    noticed_s: float | None


class Trial:
    def __init__(self, fleet, seed, requests_per_fault):
        self.clients = Clients(fleet, seed)
        self.blows = []
        self._fleet = fleet
        self._share = requests_per_fault

    def close(self):
        self.clients.close()

    def inflict(self, fault):
        """Earlier victims may still be starting. A loss lasts at least until the router has noticed it."""
        fleet, is_cut = self._fleet, fault.kind.endswith("cut")
        victims = [fleet.workers[name] for name in fault.victims]
        wait_until(lambda: self._can_suffer(fault), START_TIMEOUT_S, f"the workers for {fault}")
        self.clients.send(self._share // 2)
        moment = self._transfer_held(victims, is_cut) if fault.in_transfer else self._busy(victims)
        with ThreadPoolExecutor(1) as meanwhile, contextlib.ExitStack() as lasting:
            with moment as kv_bytes:
                began = lasting.enter_context(caused(fault.kind, victims, fleet.switch))
                noticed = meanwhile.submit(self._time_of_noticing, victims) if fault.kind in LOSSES else None
            self._load_for(began, fault.length_s)
            noticed_s = noticed and noticed.result() - began
        self.blows.append(Blow(fault, began, time.monotonic(), kv_bytes, noticed_s))

    def wait_for_workers(self):
        """The load goes on meanwhile."""
        self._load_until(lambda: len(self._fleet.loads()) == len(self._fleet.workers), "every worker")

    def finish(self, reachable=WORKERS):
        """Returns how many answers differ by a tie. Nothing is restarted to empty a pool."""
        wait_until(lambda: not self.clients.unanswered, 180, "the last answers")
        verdicts = self.clients.verdicts()
        wrong = [verdict for verdict in verdicts if verdict not in ("equal", "tie")]
        assert not wrong, f"{len(wrong)} of {len(verdicts)} requests went wrong:\n" + "\n".join(wrong[:20])
        self._fleet.assert_none_crashed()
        wait_until_empty(*(self._fleet.workers[name].server for name in reachable))
        wait_until(lambda: not any(self._fleet.loads().values()), what="the router's loads to be 0")
        return verdicts.count("tie")

    def _can_suffer(self, fault):
        """With both roles, one worker is left and a transfer can begin. A rollout empties no role."""
        self._fleet.assert_none_crashed()
        usable = {worker.name for worker in self._fleet.loads()}
        counted = usable - set(fault.victims) if fault.kind == "restart" else usable
        return usable >= set(fault.victims) and all(counted & set(role) for role in (PREFILLS, DECODES))

    def _load_until(self, condition, what):
        def loaded():
            self._fleet.assert_none_crashed()
            self.clients.send(_LEAST_IN_FLIGHT - self.clients.unanswered)
            return condition()

        return wait_until(loaded, START_TIMEOUT_S, what)

    def _load_for(self, began, length_s):
        count = self._share - self._share // 2
        for number in range(1, count + 1):
            time.sleep(max(0, began + length_s * number / count - time.monotonic()))
            self.clients.send(1)

    def _time_of_noticing(self, victims):
        wait_until(lambda: self._fleet.loads().keys().isdisjoint(victims), what="the router to notice a loss")
        return time.monotonic()

    @contextlib.contextmanager
    def _busy(self, victims):
        self._load_until(lambda: any(map(self._fleet.loads().get, victims)), "a request on a victim")
        yield 0

    @contextlib.contextmanager
    def _transfer_held(self, victims, stays_cut):
        """Slows the links, and parts a pair at a moment when a page or more is on its way between them.

        The bytes are counted after the parting, so that transfer cannot end before the block does.
        """
        switch, usable = self._fleet.switch, self._fleet.loads()
        sides = []
        for role in ("prefill", "decode"):
            workers = [worker for worker in usable if worker.role == role]
            sides.append([worker for worker in victims if worker.role == role] or workers)

        def catch():
            for prefill, decode in itertools.product(*sides):
                if prefill.kv_bytes_on_the_way(decode) >= PAGE_BYTES:
                    switch.part(hosts := (prefill.host, decode.host))
                    if (size := prefill.kv_bytes_on_the_way(decode)) >= PAGE_BYTES:
                        return hosts, size
                    switch.part(hosts, apart=False)
            return None

        for prefill in sides[0]:
            prefill.host.shape(_SLOW_BYTES_PER_S)
        hosts, size = self._load_until(catch, "a transfer")
        yield size
        if not stays_cut:
            switch.part(hosts, apart=False)
        for prefill in sides[0]:
            prefill.host.shape(None)
