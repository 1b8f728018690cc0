"""The kinds of fault, a seeded plan of them, and how each is caused and undone."""

import contextlib
import itertools
import random
import signal
import time
from typing import NamedTuple

import psutil

from .fleet import DECODES, PREFILLS, WORKERS

# Until each is undone. A router gives up on a worker after 5 s, and a worker on a hand-off after 10 s.
LENGTHS_S = {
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
    kind: str
    victims: tuple[str, ...]  # a cut parts these from each other, and from nobody else
    length_s: float = 0.0
    in_transfer: bool = False


def plan(seed, count):
    """Every kind has its turn, and every other fault waits for a transfer."""
    rng = random.Random(seed)
    kinds = list(itertools.islice(itertools.cycle(["kill", *LENGTHS_S]), count))
    rng.shuffle(kinds)
    return [
        Fault(kind, rng.choice(_victims(kind)), rng.uniform(*LENGTHS_S[kind]), in_transfer=number % 2 == 0)
        for number, kind in enumerate(kinds)
    ]


def _victims(kind):
    if kind.endswith("cut"):
        return [*itertools.product(PREFILLS, DECODES), WORKERS, WORKERS]
    return [PREFILLS, DECODES] if kind == "kill a role" else [(name,) for name in WORKERS]


@contextlib.contextmanager
def caused(kind, victims, switch):
    """Gives the time at which it began. A worker that it has ended is starting again after the block."""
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
        is_gentle = kind == "restart"
        if is_gentle:
            _signal([worker.server.process for worker in victims], signal.SIGTERM)
        else:
            _signal(processes, signal.SIGKILL)
        yield began
        for worker in victims:
            assert worker.server.wait_exit(60) == (0 if is_gentle else -signal.SIGKILL), worker.server.log
            worker.start()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
