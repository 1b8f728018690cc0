"""The contract that every transport keeps, between two processes. Then what only `tcp` promises."""

import contextlib
import queue
import socket
import subprocess
import sys

import msgspec
import pytest
import torch

from support.processes import wait_until
from support.relay import Relay
from twostroke.common.address import Address
from twostroke.transfer.messages import Endpoint
from twostroke.transfer.ranges import page_ranges
from twostroke.transfer.transports.choice import start_transport
from twostroke.transfer.transports.interface import REVOKED, Options, Range

PAGE, PAGES, TICKET = 2**20, 24, 7
PEER = """
import sys, msgspec, torch
from twostroke.transfer.transports.choice import start_transport
from twostroke.transfer.transports.interface import Options
backend, device, host, pages, page, ticket = *sys.argv[1:4], *map(int, sys.argv[4:])
pool = torch.zeros(pages, page, dtype=torch.uint8, device=device)
pool.sum().item()
target = start_transport(backend, pool, Options(receives=True, name="peer", host=host, advertised_host=host))
target.allow(ticket, [(0, pool.nbytes)])
print(msgspec.json.encode(target.endpoint).decode(), flush=True)
for _ in sys.stdin:
    print((pool.long() * torch.arange(page, device=device)).sum(1).tolist(), flush=True)
"""
LINKS = [
    ("tcp", "cpu", "127.0.0.1"),
    ("tcp", "cpu", "::1"),
    ("tcp", "cpu", "localhost"),
    pytest.param(("tcp", "cuda", "127.0.0.1"), marks=pytest.mark.gpu),
    pytest.param(("cuda-ipc", "cuda", "-"), marks=pytest.mark.gpu),
]


def options(receives, timeout_s=10):
    host = "127.0.0.1"
    return Options(receives=receives, name="us", host=host, advertised_host=host, stall_timeout_s=timeout_s)


def random_pool(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 256, (PAGES, PAGE), dtype=torch.uint8, generator=generator).to(device)


def write(channel, ranges, ticket=TICKET):
    """Starts a write, and gives a function that waits for its error, or None."""
    outcome = queue.SimpleQueue()
    channel.write(ticket, ranges, outcome.put)
    return lambda: outcome.get(timeout=60).error


@pytest.mark.parametrize("link", LINKS, ids=str)
def test_the_contract(link):
    backend, device, _ = link
    pool = random_pool(device)
    sums = (pool.long() * torch.arange(PAGE, device=device)).sum(1).tolist()
    command = [sys.executable, "-c", PEER, *link, *map(str, (PAGES, PAGE, TICKET))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        endpoint = msgspec.json.decode(peer.stdout.readline(), type=Endpoint)
        channel = start_transport(backend, pool, options(False)).open(endpoint)
        moves = [(3, 0), (20, 2), *((source, source + 10) for source in range(5, 14))]
        first, second = (
            write(channel, page_ranges(*zip(*part, strict=True), PAGE)) for part in (moves[:2], moves[2:])
        )
        outside = write(channel, [Range(0, (PAGES - 1) * PAGE, 2 * PAGE)])
        assert (first(), second()) == (None, None)
        assert outside() is not None

        peer.stdin.write(b"\n")
        peer.stdin.flush()
        expected = [0] * PAGES
        for source, target in moves:
            expected[target] = sums[source]
        assert msgspec.json.decode(peer.stdout.readline()) == expected

        peer.kill()
        peer.wait()
        late = write(channel, [Range(0, 0, 8 * PAGE)])
        assert late() is not None or backend == "cuda-ipc"  # whose mapping keeps the memory alive
        channel.close()
        assert "closed" in write(channel, [Range(0, 0, 8 * PAGE)])()


def test_pages_adjacent_on_both_sides_become_one_range():
    assert page_ranges([1, 2, 3, 5], [5, 6, 8, 9], 10) == [(10, 50, 20), (30, 80, 10), (50, 90, 10)]


class TcpPair:
    def __init__(self, stack, timeout_s=10):
        self.source, self.pool = random_pool(), torch.zeros(PAGES, PAGE, dtype=torch.uint8)
        self.target = start_transport("tcp", self.pool, options(True, 60))
        self.relay = stack.enter_context(
            contextlib.closing(Relay(("127.0.0.1", self.target.endpoint.address.port)))
        )
        endpoint = Endpoint(self.pool.nbytes, Address("127.0.0.1", self.relay.port))
        self.channel = stack.enter_context(
            contextlib.closing(start_transport("tcp", self.source, options(False, timeout_s)).open(endpoint))
        )
        self.target.allow(TICKET, [(0, 8 * PAGE)])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_nothing_lands_after_a_revoke_and_the_connection_lives_on(stack):
    pair = TcpPair(stack)
    pair.relay.stall_after(PAGE + PAGE // 2)
    stalled = write(pair.channel, [Range(0, 0, 8 * PAGE)])
    wait_until(lambda: pair.pool[1, 0] != 0)
    assert pair.target.revoke(TICKET)
    pair.pool.zero_()
    pair.relay.resume()
    assert stalled() == REVOKED
    assert not pair.pool.any()

    pair.target.allow(8, [(PAGE, PAGE)])
    assert write(pair.channel, [Range(0, PAGE, PAGE)], ticket=8)() is None
    assert torch.equal(pair.pool[1], pair.source[0])
    assert pair.relay.connections == 1


@pytest.mark.parametrize(
    ("ticket", "target", "reason"),
    [(TICKET + 1, 0, REVOKED), (TICKET, 7 * PAGE + 1, "outside"), (TICKET, 2**62, "outside")],
)
def test_a_write_outside_its_grant_lands_nowhere(stack, ticket, target, reason):
    pair = TcpPair(stack)
    assert reason in write(pair.channel, [Range(0, 0, PAGE), Range(0, target, PAGE)], ticket)()
    assert not pair.pool.any()


def test_a_cut_connection_is_made_again(stack):
    pair = TcpPair(stack)
    assert write(pair.channel, [Range(0, 0, PAGE)])() is None
    pair.relay.cut()
    assert write(pair.channel, [Range(PAGE, PAGE, PAGE)])() is None
    assert torch.equal(pair.pool[:2], pair.source[:2])


def test_a_link_that_stops_moving_fails_all_its_writes_after_one_time_out(stack):
    pair = TcpPair(stack, timeout_s=0.5)
    pair.relay.stall_after(100)
    writes = [write(pair.channel, [Range(0, 0, 8 * PAGE)]) for _ in range(5)]
    assert all("timed out" in outcome() for outcome in writes)
    assert pair.relay.connections == 1
    pair.relay.resume()
    assert write(pair.channel, [Range(0, 0, PAGE)])() is None


def test_closing_settles_a_stalled_write(stack):
    pair = TcpPair(stack, timeout_s=600)
    pair.relay.stall_after(100)
    stalled = write(pair.channel, [Range(0, 0, 8 * PAGE)])
    wait_until(lambda: pair.relay.stalled)
    pair.channel.close()
    assert stalled() is not None


def test_junk_on_the_port_is_dropped(stack):
    pair = TcpPair(stack)
    with socket.create_connection(("127.0.0.1", pair.target.endpoint.address.port)) as junk:
        junk.sendall(b"x" * 16)
        assert junk.recv(1) == b""
    assert write(pair.channel, [Range(0, 0, PAGE)])() is None
