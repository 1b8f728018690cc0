"""Defines the kinds of fault, draws a seeded plan of them, and causes and undoes each."""

import contextlib
import itertools
import random
import signal
import time
from typing import NamedTuple

import psutil

from ..servers.processes import wait_until
from .cluster import DECODES, DP_WORKERS, PREFILLS, WORKERS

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
# These hit one attention rank, and its worker must then end by itself.
RANK_SIGNALS = {"kill a rank": signal.SIGKILL, "freeze a rank": signal.SIGSTOP}
RANK_DURATIONS_S = dict.fromkeys(RANK_SIGNALS, (0.5, 3))
LOSSES = (
    "kill",
    "kill a role",
    "long freeze",
    "unplug",
    "vanish",
    *RANK_SIGNALS,
)  # The router must notice them.
_EXIT_AFTER_THAW_S = 3


class Fault(NamedTuple):
    """One planned fault. With `in_transfer`, it is injected while KV pages are in flight."""

    kind: str
    victims: tuple[str, ...]  # a cut partitions these only from each other
    duration_s: float = 0.0
    in_transfer: bool = False


def plan(seed, count, dp_attention=False):
    """Returns `count` faults that cycle through all kinds. Every second one is injected during a transfer."""
    rng = random.Random(seed)
    durations_s = (RANK_DURATIONS_S if dp_attention else {}) | DURATIONS_S
    kinds = list(itertools.islice(itertools.cycle(["kill", *durations_s]), count))
    rng.shuffle(kinds)
    return [
        Fault(kind, rng.choice(_victims(kind)), rng.uniform(*durations_s[kind]), in_transfer=number % 2 == 0)
        for number, kind in enumerate(kinds)
    ]


def _victims(kind):
    if kind in RANK_SIGNALS:
        return [(name,) for name in DP_WORKERS]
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
        for worker in victims if kind == "long freeze" else ():
            if worker.has_dp_attention:  # Its ranks may each conclude that the other has been silent.
                _restart_if_it_ends(worker)
    elif kind in RANK_SIGNALS:
        _signal([worker.second_rank for worker in victims], RANK_SIGNALS[kind])
        yield began
        for worker in victims:
            assert worker.server.wait_exit(60) == 1, worker.server.log
            worker.start()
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


def _restart_if_it_ends(worker):
    deadline = time.monotonic() + _EXIT_AFTER_THAW_S
    wait_until(lambda: worker.server.process.poll() is not None or time.monotonic() > deadline)
    if worker.server.process.poll() is not None:
        worker.start()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
