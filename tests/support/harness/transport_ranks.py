"""Runs a KV pool and its transport in a child process, under a test's control.

The children are forked from a process that has imported torch, so they start at once. A restarted rank also
gets its pool at the old address, where a stale write would do the most harm.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import threading
import time
import zlib

import msgspec
import numpy as np
import psutil
import torch

from twostroke.common.errors import SetupError
from twostroke.common.net.address import PortRange
from twostroke.transfer.protocol import Endpoint
from twostroke.transfer.transports.interface import ByteRange, TransportOptions, WriteResult
from twostroke.transfer.transports.registry import start_transport

from ..servers.processes import wait_until
from ..system import namespaces

PAGE, PAGES, TICKET = 2 * 2**20, 32, 7
POOL_BYTES = PAGE * PAGES

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "twostroke.transfer.transports.registry"])


def transport_options(receives=True, host="127.0.0.1", ports="0", **others):
    given = {"receives": receives, "advertised_host": host} | others
    return TransportOptions(name="rank", host=host, ports=PortRange.parse(ports), **given)


@functools.cache
def source_bytes():
    """The contents of every sender's pool. No byte is zero, while a receiver's pool starts as zeros."""
    return np.frombuffer(np.random.default_rng(0).bytes(POOL_BYTES), np.uint8) | 1


def digest_after(ranges):
    """Returns the CRC that a receiver's pool has once these ranges have landed."""
    pool = np.zeros(POOL_BYTES, np.uint8)
    for source, target, size in ranges:
        pool[target : target + size] = source_bytes()[source : source + size]
    return zlib.crc32(pool)


class _RankServer:
    """Runs in the child. A test calls its methods through `Rank`."""

    def start(self, backend, device, options):
        options = transport_options(**options)
        self._pool = torch.zeros(POOL_BYTES, dtype=torch.uint8, device=device)
        if not options.receives:
            self._pool.copy_(torch.from_numpy(source_bytes()))
        self._channels, self._outcomes = [], []
        self.written()  # waits for the copy, before a peer can touch the pool
        self._transport = start_transport(backend, self._pool, options)
        self._transport.allow(TICKET, [(0, POOL_BYTES)])
        return self._transport.endpoint, self._transport.path, self._transport.ports

    def open(self, endpoint):
        self._channels.append(self._transport.open(msgspec.convert(endpoint, Endpoint)))
        return len(self._channels) - 1

    def write(self, channel, ranges):
        self._outcomes.append([])
        self._channels[channel].write(TICKET, list(map(ByteRange._make, ranges)), self._outcomes[-1].append)
        return len(self._outcomes) - 1

    def reported(self, write):
        return list(self._outcomes[write])

    def close(self, channel):
        self._channels[channel].close()

    def on_peer_exit(self, channel):
        self._channels[channel].on_peer_exit()

    def revoke(self):
        return self._transport.revoke(TICKET)

    def digest(self):
        return zlib.crc32(self._pool.cpu().numpy())

    def written(self):
        """Counts the bytes of the pool that are not zero."""
        return int(np.count_nonzero(self._pool.cpu().numpy()))

    def wipe(self):
        self._pool.zero_()
        self.written()

    def stop_once_written(self):
        """Makes the process stop itself when the first bytes land, in the middle of a slow write."""

        def watch():
            while not self._pool[::PAGE].any():
                time.sleep(0.002)
            self._written_at_stop = self.written()
            os.kill(os.getpid(), signal.SIGSTOP)

        threading.Thread(target=watch, daemon=True).start()

    def written_at_stop(self):
        return self._written_at_stop


def _serve(pipe, paths, hide_nics):
    if paths:
        namespaces.join(paths)
    if hide_nics and os.path.isdir("/sys/class/infiniband"):
        subprocess.run(["mount", "-t", "tmpfs", "none", "/sys/class/infiniband"], check=True)
    torch.set_num_threads(1)
    server = _RankServer()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = msgspec.msgpack.decode(pipe.recv_bytes())
            try:
                answer = None, getattr(server, method)(*arguments)
            except SetupError as error:
                answer = str(error), None
            pipe.send_bytes(msgspec.msgpack.encode(answer))


class Rank:
    """The test's handle on a child. It forwards unknown methods to the child's `_RankServer`."""

    def __init__(self, paths, host):
        self._pipe, child_pipe = _processes.Pipe()
        hide_nics = host != "127.0.0.1"  # RDMA would bypass the virtual link
        self._process = _processes.Process(target=_serve, args=(child_pipe, paths, hide_nics))
        self._process.start()
        child_pipe.close()
        self.process = psutil.Process(self._process.pid)

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send_bytes(msgspec.msgpack.encode((method, arguments)))
            assert self._pipe.poll(120), f"{method} blocks"
            error, value = msgspec.msgpack.decode(self._pipe.recv_bytes())
            if error is not None:
                raise SetupError(error)
            return value

        return call

    def outcomes(self, write):
        return [WriteResult(*each) for each in self.reported(write)]

    def first_outcome(self, write):
        return wait_until(lambda: self.outcomes(write), what="an outcome")[0]

    def settled(self, write):
        """Waits for a write's settled result, and checks that at most one failure came before it."""
        wait_until(lambda: any(each.settled for each in self.outcomes(write)), what="a settled outcome")
        *before, last = self.outcomes(write)
        assert last.settled and [(bool(each.error), each.settled) for each in before] in ([], [(True, False)])
        return last

    def wait_stopped(self):
        wait_until(lambda: self.process.status() == psutil.STATUS_STOPPED, what="the rank to stop")

    def stop(self):
        self.process.suspend()
        self.wait_stopped()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


@contextlib.contextmanager
def start_rank(namespace, backend, device, receives, **options):
    """Starts a `Rank` with a transport of this backend, in `namespace` unless that is None, for the block."""
    paths, host = (namespace.paths, namespace.host) if namespace else (None, "127.0.0.1")
    rank = Rank(paths, host)
    try:
        options = {"receives": receives, "host": host} | options
        endpoint, rank.path, rank.ports = rank.start(backend, device, options)
        rank.endpoint = msgspec.convert(endpoint, Endpoint)
        yield rank
    finally:
        rank.kill()


def cpu_usage(*ranks, duration_s=1.5):
    """Returns the share of a core that each rank uses over `duration_s`."""

    def used_s():
        return np.array([sum(rank.process.cpu_times()[:2]) for rank in ranks])

    before, start = used_s(), time.monotonic()
    time.sleep(duration_s)
    return ((used_s() - before) / (time.monotonic() - start)).tolist()
