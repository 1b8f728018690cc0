"""Defines the kinds of fault, draws a seeded plan of them, and causes and undoes each."""

import contextlib
import itertools
import random
import signal
import time
from typing import NamedTuple

import psutil

from .cluster import DECODES, PREFILLS, WORKERS

# The range of each fault's duration. A health check times out after 5 s, and a hand-off after 10 s.
DURATIONS_S = {
    "kill": (0.5, 3),
    "kill a role": (0.5, 3),
    "restart": (0, 0),
    "brief freeze": (0.5, 3),
    "long freeze": (7, 14),
    "brief cut": (0.5, 3),
    "long cut": (11, 15),
    "unplug": (7, 14),
}
LOSSES = ("kill", "kill a role", "long freeze", "unplug", "vanish")  # which the router must notice


class Fault(NamedTuple):
    """One planned fault. With `in_transfer`, it is injected while KV pages are in flight."""

    kind: str
    victims: tuple[str, ...]  # a cut partitions these only from each other
    duration_s: float = 0.0
    in_transfer: bool = False


def plan(seed, count):
    """Returns `count` faults that cycle through all kinds. Every second one is injected during a transfer."""
    rng = random.Random(seed)
    kinds = list(itertools.islice(itertools.cycle(["kill", *DURATIONS_S]), count))
    rng.shuffle(kinds)
    return [
        Fault(kind, rng.choice(_victims(kind)), rng.uniform(*DURATIONS_S[kind]), in_transfer=number % 2 == 0)
        for number, kind in enumerate(kinds)
    ]


def _victims(kind):
    if kind.endswith("cut"):
        return [*itertools.product(PREFILLS, DECODES), WORKERS, WORKERS]
    return [PREFILLS, DECODES] if kind == "kill a role" else [(name,) for name in WORKERS]


@contextlib.contextmanager
def injected(kind, victims, switch):
    """Keeps a fault active for the block, and yields its start time.

    A worker that it ends is started again afterwards.
    """
    hosts = [worker.host for worker in victims]
    processes = [process for worker in victims for process in worker.processes]
    began = time.monotonic()
    if kind.endswith("cut"):
        switch.part(hosts)
        yield began
        switch.part(hosts, apart=False)
    elif kind in ("unplug", "vanish"):
        switch.plug(hosts, False)
        yield began
        switch.plug(hosts, kind == "unplug")
    elif kind.endswith("freeze"):
        _signal(processes, signal.SIGSTOP)
        yield began
        _signal(processes, signal.SIGCONT)
    else:
        is_graceful = kind == "restart"
        if is_graceful:
            _signal([worker.server.process for worker in victims], signal.SIGTERM)
        else:
            _signal(processes, signal.SIGKILL)
        yield began
        for worker in victims:
            assert worker.server.wait_exit(60) == (0 if is_graceful else -signal.SIGKILL), worker.server.log
            worker.start()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
