"""Starts the rank processes of one host, and connects all ranks of a worker to rank 0.

Each rank is a process. The first rank on each host starts the others there, and they cannot outlive it.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from ... import __version__
from ...common.auth.cluster_key import KEY_VARIABLE, ClusterKeys
from ...common.config.server import WorkerSettings
from ...common.distributed.ranks import Ranks
from ...common.distributed.rendezvous import (
    OnRankLost,
    await_ranks,
    join_ranks,
    listen_for_ranks,
    report_lost_rank,
)
from ...common.errors import SetupError
from ...common.net.address import ANY_PORT, Address, PortRange, is_loopback, is_wildcard, resolve


def first_rank(settings: WorkerSettings) -> int:
    """Returns the lowest rank on this host."""
    return settings.engine.node_rank * settings.engine.ranks_per_host


def meet_ranks(
    settings: WorkerSettings,
    rank: int,
    report_fd: int,
    cluster_keys: ClusterKeys,
    on_lost: OnRankLost,
    progress: Callable[[str], None],
) -> Ranks:
    """Waits for all ranks, and returns the link of this rank's engine. `on_lost` is called if a rank ends."""
    size = settings.engine.ranks
    if size == 1:
        return Ranks()
    address = _rendezvous_address(settings, cluster_keys)
    if rank == 0:
        ports = PortRange(address.port, address.port)
        sock, port = listen_for_ranks(address.host, ports, cluster_keys)
        address = Address(address.host, port)
    if rank == first_rank(settings):
        for sibling in range(rank + 1, rank + settings.engine.ranks_per_host):
            _start_sibling(
                replace(settings, engine=replace(settings.engine, dist_init_addr=address)),
                sibling,
                report_fd,
                on_lost,
            )
    progress(f"waiting for all {size} ranks to meet at {address}")
    ranks = (
        await_ranks(sock, address, size, on_lost)
        if rank == 0
        else join_ranks(address, rank, size, cluster_keys, on_lost)
    )
    # These decide which exchanges follow, so hosts that differ in them would wait for each other.
    ranks.agree({"the version": __version__, "--attn-dp-size": settings.engine.attn_dp_size})
    if settings.engine.attn_dp_size == 1:
        return ranks
    group = _meet_attention_group(ranks, settings.engine.attn_tp_size, cluster_keys)
    group.worker = ranks
    return group


def _meet_attention_group(worker: Ranks, size: int, cluster_keys: ClusterKeys) -> Ranks:
    """Returns the link among the `size` consecutive ranks that form this rank's engine under DP attention."""
    if size == 1:
        return Ranks(host=worker.host, rank0_host=worker.host)
    rank, port = worker.rank % size, 0
    if rank == 0:
        sock, port = listen_for_ranks(worker.host, ANY_PORT, cluster_keys)
    address = Address(*worker.gather((worker.host, port), tuple[str, int])[worker.rank - rank])

    def on_lost(_: str) -> None:
        """The worker's link reports the loss too, and with the rank's number in the whole worker."""

    if rank == 0:
        return await_ranks(sock, address, size, on_lost)
    return join_ranks(address, rank, size, cluster_keys, on_lost)


def end_worker_if_stalled(step_age_s: Callable[[], float], timeout_s: float, on_lost: OnRankLost) -> None:
    """Calls `on_lost` once a step has taken `timeout_s`, because one stalled attention rank stalls them all.

    The check has its own thread, since the event loop may be stuck in a kernel launch.
    """

    def watch() -> None:
        while (age_s := step_age_s()) < timeout_s:
            time.sleep(min(timeout_s - age_s, 60.0))
        on_lost(f"a rank has stalled: a step has not ended within --watchdog-timeout, {timeout_s:g} s")

    threading.Thread(target=watch, name="watchdog", daemon=True).start()


def _rendezvous_address(settings: WorkerSettings, cluster_keys: ClusterKeys) -> Address:
    """Returns where rank 0 listens. It refuses an address at which any machine could join as a rank."""
    given = settings.engine.dist_init_addr or Address("127.0.0.1", 0)
    if is_wildcard(given.host):
        raise SetupError(f"--dist-init-addr must be one address of host 0, not the wildcard {given.host}")
    if not (cluster_keys.keys or settings.allow_unauthenticated or is_loopback(given.host)):
        raise SetupError(
            f"--dist-init-addr {given} is open to other machines, and whoever reaches it can join as a rank; "
            f"set {KEY_VARIABLE}, or add --allow-unauthenticated if the network is trusted"
        )
    return Address(resolve(given.host), given.port)


def _start_sibling(settings: WorkerSettings, rank: int, report_fd: int, on_lost: OnRankLost) -> None:
    """Starts another rank on this host. It reports to our parent, so the user sees the first failure."""
    own_command = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    process = subprocess.Popen(
        [sys.executable, *own_command, str(report_fd), str(rank)], stdin=subprocess.PIPE, pass_fds=[report_fd]
    )
    assert process.stdin is not None
    process.stdin.write(msgspec.json.encode(settings) + b"\n")
    process.stdin.flush()

    def watch() -> None:  # The ranks' link cannot show the exit of a rank that has not joined yet.
        process.wait()
        report_lost_rank(rank, on_lost)

    threading.Thread(target=watch, name="ranks", daemon=True).start()
