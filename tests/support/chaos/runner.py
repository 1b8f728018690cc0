"""Injects one fault after another into a cluster under load, and then checks every answer and KV pool."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..servers.clusters import wait_until_empty
from ..servers.processes import START_TIMEOUT_S, wait_until
from .clients import Clients
from .cluster import DECODES, PAGE_BYTES, PREFILLS, WORKERS
from .faults import LOSSES, Fault, injected

_SLOW_BYTES_PER_S = 500_000
_MIN_IN_FLIGHT = 6


class FaultRecord(NamedTuple):
    """The record of one fault. `noticed_s` is how long the router took to notice a lost worker."""

    fault: Fault
    began: float
    ended: float
    kv_bytes: int  # in flight to or from a victim when the fault began
    noticed_s: float | None


class ChaosRun:
    """One run of faults, with the clients that keep the cluster under load."""

    def __init__(self, cluster, seed, requests_per_fault):
        self.clients = Clients(cluster, seed)
        self.records = []
        self._cluster = cluster
        self._requests_per_fault = requests_per_fault

    def close(self):
        self.clients.close()

    def inject(self, fault):
        """Injects a fault, and returns once it is undone.

        Earlier victims may still be restarting. A lost worker stays lost at least until the router notices.
        """
        cluster, is_cut = self._cluster, fault.kind.endswith("cut")
        victims = [cluster.workers[name] for name in fault.victims]
        wait_until(lambda: self._is_ready_for(fault), START_TIMEOUT_S, f"the workers for {fault}")
        self.clients.send(self._requests_per_fault // 2)
        moment = self._transfer_held(victims, is_cut) if fault.in_transfer else self._busy(victims)
        with ThreadPoolExecutor(1) as meanwhile, contextlib.ExitStack() as lasting:
            with moment as kv_bytes:
                began = lasting.enter_context(injected(fault.kind, victims, cluster.switch))
                noticed = meanwhile.submit(self._time_of_noticing, victims) if fault.kind in LOSSES else None
            self._load_for(began, fault.duration_s)
            noticed_s = noticed and noticed.result() - began
        self.records.append(FaultRecord(fault, began, time.monotonic(), kv_bytes, noticed_s))

    def wait_for_workers(self):
        """Keeps the load going until every worker is healthy again."""
        self._load_until(lambda: len(self._cluster.loads()) == len(self._cluster.workers), "every worker")

    def finish(self, reachable=WORKERS):
        """Checks every answer and that no page is held, and returns how many answers differ by a tie."""
        wait_until(lambda: not self.clients.unanswered, 180, "the last answers")
        verdicts = self.clients.verdicts()
        wrong = [verdict for verdict in verdicts if verdict not in ("equal", "tie")]
        assert not wrong, f"{len(wrong)} of {len(verdicts)} requests went wrong:\n" + "\n".join(wrong[:20])
        self._cluster.assert_none_crashed()
        wait_until_empty(*(self._cluster.workers[name].server for name in reachable))
        wait_until(lambda: not any(self._cluster.loads().values()), what="the router's loads to be 0")
        return verdicts.count("tie")

    def _is_ready_for(self, fault):
        """Whether the victims and both roles are healthy. A restart also needs another worker of its role."""
        self._cluster.assert_none_crashed()
        usable = {worker.name for worker in self._cluster.loads()}
        counted = usable - set(fault.victims) if fault.kind == "restart" else usable
        return usable >= set(fault.victims) and all(counted & set(role) for role in (PREFILLS, DECODES))

    def _load_until(self, condition, what):
        def loaded():
            self._cluster.assert_none_crashed()
            self.clients.send(_MIN_IN_FLIGHT - self.clients.unanswered)
            return condition()

        return wait_until(loaded, START_TIMEOUT_S, what)

    def _load_for(self, began, duration_s):
        count = self._requests_per_fault - self._requests_per_fault // 2
        for number in range(1, count + 1):
            time.sleep(max(0, began + duration_s * number / count - time.monotonic()))
            self.clients.send(1)

    def _time_of_noticing(self, victims):
        wait_until(
            lambda: self._cluster.loads().keys().isdisjoint(victims), what="the router to notice a loss"
        )
        return time.monotonic()

    @contextlib.contextmanager
    def _busy(self, victims):
        self._load_until(lambda: any(map(self._cluster.loads().get, victims)), "a request on a victim")
        yield 0

    @contextlib.contextmanager
    def _transfer_held(self, victims, stays_cut):
        """Slows the links, and partitions two workers while a page or more is in flight between them.

        It yields the bytes in flight. They are counted after the partition, so the transfer cannot finish
        before the block does.
        """
        switch, usable = self._cluster.switch, self._cluster.loads()
        sides = []
        for role in ("prefill", "decode"):
            workers = [worker for worker in usable if worker.role == role]
            sides.append([worker for worker in victims if worker.role == role] or workers)

        def catch():
            for prefill, decode in itertools.product(*sides):
                if prefill.kv_bytes_in_flight(decode) >= PAGE_BYTES:
                    switch.part(hosts := (prefill.host, decode.host))
                    if (size := prefill.kv_bytes_in_flight(decode)) >= PAGE_BYTES:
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
