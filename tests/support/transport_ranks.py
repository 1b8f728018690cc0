"""A pool and its transport in a process of their own, inside a namespace, driven by a test.

The processes are forked from one that has imported torch. So they start at once, and a rank that is started
again has its pool at the old address, where a stale write would do most harm.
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

from support import namespaces
from support.processes import wait_until
from twostroke.common.errors import SetupError
from twostroke.common.net.address import PortRange
from twostroke.transfer.protocol import Endpoint
from twostroke.transfer.transports.interface import ByteRange, TransportOptions, WriteResult
from twostroke.transfer.transports.registry import start_transport

PAGE, PAGES, TICKET = 2 * 2**20, 32, 7
POOL_BYTES = PAGE * PAGES

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "twostroke.transfer.transports.registry"])


@functools.cache
def source_bytes():
    """What every sender's pool holds. No byte is zero, as a receiver's are at first."""
    return np.frombuffer(np.random.default_rng(0).bytes(POOL_BYTES), np.uint8) | 1


def digest_after(ranges):
    pool = np.zeros(POOL_BYTES, np.uint8)
    for source, target, size in ranges:
        pool[target : target + size] = source_bytes()[source : source + size]
    return zlib.crc32(pool)


class _Inside:
    """Its methods are those that a test calls on `Rank`."""

    def start(self, backend, device, ports, options):
        options = TransportOptions(name="rank", ports=PortRange.parse(ports), **options)
        self._pool = torch.zeros(POOL_BYTES, dtype=torch.uint8, device=device)
        if not options.receives:
            self._pool.copy_(torch.from_numpy(source_bytes()))
        self._channels, self._outcomes = [], []
        self.written()  # the pool is filled before anybody can touch it
        self._transport = start_transport(backend, self._pool, options)
        self._transport.allow(TICKET, [(0, POOL_BYTES)])
        return self._transport.endpoint, self._transport.path, self._transport.ports

    def open(self, endpoint):
        self._channels.append(self._transport.open(msgspec.convert(endpoint, Endpoint)))
        return len(self._channels) - 1

    def write(self, channel, ranges):
        self._outcomes.append([])
        self._channels[channel].write(
            TICKET, [ByteRange(*each) for each in ranges], self._outcomes[-1].append
        )
        return len(self._outcomes) - 1

    def reported(self, write):
        return list(self._outcomes[write])

    def close(self, channel):
        self._channels[channel].close()

    def forget(self, channel):
        self._channels[channel].forget()

    def revoke(self):
        return self._transport.revoke(TICKET)

    def digest(self):
        return zlib.crc32(self._pool.cpu().numpy())

    def written(self):
        return int(np.count_nonzero(self._pool.cpu().numpy()))

    def wipe(self):
        self._pool.zero_()
        self.written()

    def stop_once_written(self):
        """Stops the process in the middle of a write over a slow link."""

        def watch():
            while not self._pool[::PAGE].any():
                time.sleep(0.002)
            self._written_at_stop = self.written()
            os.kill(os.getpid(), signal.SIGSTOP)

        threading.Thread(target=watch, daemon=True).start()

    def written_at_stop(self):
        return self._written_at_stop


def _serve(pipe, paths, hide_nics):
    namespaces.join(paths)
    if hide_nics and os.path.isdir("/sys/class/infiniband"):
        subprocess.run(["mount", "-t", "tmpfs", "none", "/sys/class/infiniband"], check=True)
    torch.set_num_threads(1)
    inside = _Inside()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = msgspec.msgpack.decode(pipe.recv_bytes())
            try:
                answer = None, getattr(inside, method)(*arguments)
            except SetupError as error:
                answer = str(error), None
            pipe.send_bytes(msgspec.msgpack.encode(answer))


class Rank:
    def __init__(self, namespace):
        self._pipe, theirs = _processes.Pipe()
        over_the_link = namespace.host != "127.0.0.1"  # which RDMA would bypass
        self._process = _processes.Process(target=_serve, args=(theirs, namespace.paths, over_the_link))
        self._process.start()
        theirs.close()
        self.process = psutil.Process(self._process.pid)

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send_bytes(msgspec.msgpack.encode((method, arguments)))
            assert self._pipe.poll(120), f"{method} blocks"
            refusal, value = msgspec.msgpack.decode(self._pipe.recv_bytes())
            if refusal is not None:
                raise SetupError(refusal)
            return value

        return call

    def outcomes(self, write):
        return [WriteResult(*each) for each in self.reported(write)]

    def first_outcome(self, write):
        return wait_until(lambda: self.outcomes(write), what="an outcome")[0]

    def settled(self, write):
        """Waits for the settled outcome, and checks that at most one failure came before it."""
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
def start_rank(namespace, backend, device, receives, *, host=None, ports="0", **options):
    host = host or namespace.host
    rank = Rank(namespace)
    try:
        options = {"receives": receives, "host": host, "advertised_host": host} | options
        endpoint, rank.path, rank.ports = rank.start(backend, device, ports, options)
        rank.endpoint = msgspec.convert(endpoint, Endpoint)
        yield rank
    finally:
        rank.kill()


def core_shares(*ranks, window_s=1.5):
    """How much of a core each uses, from its CPU time."""

    def used_s():
        return np.array([sum(rank.process.cpu_times()[:2]) for rank in ranks])

    before, start = used_s(), time.monotonic()
    time.sleep(window_s)
    return ((used_s() - before) / (time.monotonic() - start)).tolist()
