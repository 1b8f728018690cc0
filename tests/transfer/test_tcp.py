"""Tests what only the tcp transport offers: revoking a ticket, checking each range, and reconnecting."""

import contextlib
import queue
import socket

import pytest
import torch
from msgspec.structs import replace

from support.harness.transport_ranks import transport_options as options
from support.servers.processes import wait_until
from support.servers.relay import Relay
from twostroke.common.net.address import Address
from twostroke.transfer.transports.interface import REVOKED, ByteRange
from twostroke.transfer.transports.registry import start_transport
from twostroke.transfer.transports.tcp import CHUNK_BYTES, split_into_chunks

PAGE, PAGES, TICKET = 2**20, 24, 7


def random_pool():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 256, (PAGES, PAGE), dtype=torch.uint8, generator=generator)


def write(channel, ranges, ticket=TICKET):
    """Starts a write. Returns a function that waits for it, and returns its error or None."""
    outcome = queue.SimpleQueue()
    channel.write(ticket, ranges, outcome.put)
    return lambda: outcome.get(timeout=60).error


class TcpPair:
    """A sender and a receiver in this process, with a `Relay` between them."""

    def __init__(self, stack, timeout_s=10):
        self.source, self.pool = random_pool(), torch.zeros(PAGES, PAGE, dtype=torch.uint8)
        self.target = start_transport("tcp", self.pool, options(stall_timeout_s=60))
        self.relay = Relay(("127.0.0.1", self.target.endpoint.address.port))
        stack.callback(self.relay.close)
        endpoint = replace(self.target.endpoint, address=Address("127.0.0.1", self.relay.port))
        self.channel = start_transport("tcp", self.source, options(False, stall_timeout_s=timeout_s)).open(
            endpoint
        )
        stack.callback(self.channel.close)
        self.target.allow(TICKET, [(0, 8 * PAGE)])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_nothing_lands_after_a_revoke_and_the_connection_stays_usable(stack):
    pair = TcpPair(stack)
    pair.relay.stall_after(PAGE + PAGE // 2)
    stalled = write(pair.channel, [ByteRange(0, 0, 8 * PAGE)])
    wait_until(lambda: pair.pool[1, 0] != 0)
    assert pair.target.revoke(TICKET)
    pair.pool.zero_()
    pair.relay.resume()
    assert stalled() == REVOKED
    assert not pair.pool.any()

    pair.target.allow(8, [(PAGE, PAGE)])
    assert write(pair.channel, [ByteRange(0, PAGE, PAGE)], ticket=8)() is None
    assert torch.equal(pair.pool[1], pair.source[0])
    assert pair.relay.connections == 1


@pytest.mark.parametrize(
    ("ticket", "target", "reason"),
    [(TICKET + 1, 0, REVOKED), (TICKET, 7 * PAGE + 1, "outside"), (TICKET, 2**62, "outside")],
)
def test_a_write_that_its_ticket_does_not_permit_lands_nowhere(stack, ticket, target, reason):
    pair = TcpPair(stack)
    assert reason in write(pair.channel, [ByteRange(0, 0, PAGE), ByteRange(0, target, PAGE)], ticket)()
    assert not pair.pool.any()


def test_the_sender_reconnects_after_its_connection_is_cut(stack):
    pair = TcpPair(stack)
    assert write(pair.channel, [ByteRange(0, 0, PAGE)])() is None
    pair.relay.cut()
    assert write(pair.channel, [ByteRange(PAGE, PAGE, PAGE)])() is None
    assert torch.equal(pair.pool[:2], pair.source[:2])


def test_a_stalled_connection_fails_all_its_writes_after_one_time_out(stack):
    pair = TcpPair(stack, timeout_s=2)
    wait_until(lambda: pair.relay.forwarded)  # the handshake
    pair.relay.stall_after(100)
    writes = [write(pair.channel, [ByteRange(0, 0, 8 * PAGE)]) for _ in range(5)]
    assert all("timed out" in outcome() for outcome in writes)
    assert pair.relay.connections == 1
    pair.relay.resume()
    assert write(pair.channel, [ByteRange(0, 0, PAGE)])() is None


def test_closing_settles_a_stalled_write(stack):
    pair = TcpPair(stack, timeout_s=600)
    pair.relay.stall_after(100)
    stalled = write(pair.channel, [ByteRange(0, 0, 8 * PAGE)])
    wait_until(lambda: pair.relay.stalled)
    pair.channel.close()
    assert stalled() is not None


def test_junk_on_the_port_is_dropped(stack):
    pair = TcpPair(stack)
    with socket.create_connection(("127.0.0.1", pair.target.endpoint.address.port)) as junk:
        junk.sendall(b"x" * 16)
        assert junk.recv(1) == b""
    assert write(pair.channel, [ByteRange(0, 0, PAGE)])() is None


def test_only_a_sender_with_the_secret_of_the_endpoint_is_accepted(stack):
    pair = TcpPair(stack)
    guessed = replace(pair.target.endpoint, details=bytes(16))
    with contextlib.closing(start_transport("tcp", pair.source, options(False)).open(guessed)) as channel:
        assert "rejected the connection" in write(channel, [ByteRange(0, 0, PAGE)])()
    assert not pair.pool.any()


def test_a_connection_without_a_whole_greeting_is_closed():
    target = start_transport("tcp", torch.zeros(PAGE), options(stall_timeout_s=0.2))
    with socket.create_connection(("127.0.0.1", target.endpoint.address.port), 60) as idle:
        idle.sendall(b"twostroke")
        assert idle.recv(1) == b""


def test_the_receiver_checks_ranges_even_if_the_sender_has_the_wrong_pool_size(stack):
    pair = TcpPair(stack)
    endless = replace(pair.target.endpoint, pool_bytes=2**63 - 1)
    with contextlib.closing(start_transport("tcp", pair.source, options(False)).open(endless)) as channel:
        assert "peer reserved" in write(channel, [ByteRange(0, 0, PAGE), ByteRange(0, 2**62, PAGE)])()
    assert not pair.pool.any()


def test_small_ranges_share_a_chunk_and_large_ones_are_split():
    small = [(index * 2**15, 2**14) for index in range(600)]
    assert [len(chunk) for chunk in split_into_chunks(small)] == [256, 256, 88]
    assert list(split_into_chunks([(5, 1), (9, 0), (10, CHUNK_BYTES)])) == [
        [(5, 1), (10, CHUNK_BYTES - 1)],
        [(9 + CHUNK_BYTES, 1)],
    ]
