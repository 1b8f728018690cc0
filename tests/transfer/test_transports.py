"""Tests the contract that every transport must meet, between processes and with the real Mooncake and NIXL.

`-k "nixl and cuda"` selects one backend on one device. Tests with "link" in their name run over a virtual
Ethernet link between two namespaces, and need ip, tc and ss.
"""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from support.harness.transport_ranks import PAGE, PAGES, POOL_BYTES, cpu_usage, digest_after, start_rank
from support.servers.processes import wait_until
from support.system import namespaces
from twostroke.transfer.reshard import page_ranges
from twostroke.transfer.transports.interface import ByteRange, WriteResult
from twostroke.transfer.transports.rdma.nics import usable_nics

RDMA_BACKENDS = ("mooncake", "nixl")
LANDED = WriteResult()
ONE_PAGE, WHOLE_POOL = [ByteRange(PAGE, 0, PAGE)], [ByteRange(0, 0, POOL_BYTES)]
SLOW_BYTES_PER_S = 16e6
STALL_TIMEOUT_S = 2.0


class Kind(NamedTuple):
    """A transfer backend, and the device of the pool."""

    backend: str
    device: str


def kinds(name, backends, on_gpu_only=()):
    def case(backend, device, *marks):
        marks += (pytest.mark.system,) * (backend in RDMA_BACKENDS)
        return pytest.param(Kind(backend, device), id=f"{backend}-{device}", marks=marks)

    cases = [case(backend, "cpu") for backend in backends]
    cases += [case(backend, "cuda", pytest.mark.gpu) for backend in (*backends, *on_gpu_only)]
    return pytest.mark.parametrize(name, cases)


every_kind = kinds("kind", ("tcp", *RDMA_BACKENDS), on_gpu_only=["cuda-ipc"])
network_kinds = kinds("kind", ("tcp", *RDMA_BACKENDS))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def alone(stack, request):
    """Returns a private namespace for a system test. Other tests use this machine's own loopback."""
    return stack.enter_context(namespaces.private()) if request.node.get_closest_marker("system") else None


@pytest.fixture
def linked(stack):
    return stack.enter_context(namespaces.linked_pair())


@pytest.fixture
def start(stack, kind):
    return lambda namespace, **options: stack.enter_context(start_rank(namespace, *kind, **options))


@pytest.fixture
def connect(start):
    """Returns a function that starts a sender and a receiver, and opens a channel between them."""

    def connect(near, far, **options):
        with ThreadPoolExecutor(1) as meanwhile:
            starting = meanwhile.submit(start, near, receives=False, **options)
            receiver, sender = start(far, receives=True, **options), starting.result()
        return sender, receiver, sender.open(receiver.endpoint)

    return connect


def scattered():
    """Returns shuffled whole pages, a range that spans pages, and 3,000 small ranges of odd sizes."""
    rng = random.Random(0)
    pages = page_ranges(rng.sample(range(PAGES), 8), rng.sample(range(8), 8), PAGE)
    long = [ByteRange(3, 8 * PAGE + 5, 5 * PAGE + 1), ByteRange(0, 0, 0)]
    slots = rng.sample(range(14 * PAGE, POOL_BYTES, 2**13), 3000)
    small = [ByteRange(rng.randrange(POOL_BYTES - 2**13), slot, rng.randint(1, 2**13)) for slot in slots]
    return pages, long, small


def check_scattered_writes(sender, receiver, channel):
    writes = [sender.write(channel, ranges) for ranges in (*scattered(), [])]
    assert [sender.settled(write) for write in writes] == [LANDED] * 4
    assert receiver.digest() == digest_after(each for ranges in scattered() for each in ranges)


def stall_a_write(near, sender, receiver, channel):
    """Starts a write, and stops the receiver's process in the middle of it."""
    near.shape(SLOW_BYTES_PER_S)
    receiver.stop_once_written()
    write = sender.write(channel, WHOLE_POOL)
    receiver.wait_stopped()
    near.shape(None)
    return write


@every_kind
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_scattered_ranges_land_over_loopback(kind, connect, alone, host):
    sender, receiver, channel = connect(alone, alone, host=host)
    check_scattered_writes(sender, receiver, channel)
    direct = "rdma" if usable_nics() else "nvlink" if kind.device == "cuda" else "tcp"
    assert sender.path == receiver.path == (direct if kind.backend in RDMA_BACKENDS else kind.backend)


@pytest.mark.system
@network_kinds
def test_scattered_ranges_really_cross_an_ipv6_only_link(connect, linked):
    sender, receiver, channel = connect(*linked)
    check_scattered_writes(sender, receiver, channel)
    assert sender.path == receiver.path == "tcp"
    sent = int(linked[0].run("cat", f"/sys/class/net/{namespaces.LINK}/statistics/tx_bytes"))
    assert sent > sum(size for ranges in scattered() for _, _, size in ranges)


@kinds("kind", RDMA_BACKENDS)
def test_a_wildcard_host_advertises_its_address_on_the_link(connect, linked):
    sender, receiver, channel = connect(*linked, host="::")
    assert receiver.endpoint.address.host == linked[1].host
    assert sender.settled(sender.write(channel, ONE_PAGE)) == LANDED


@every_kind
def test_a_write_outside_a_pool_or_after_closing_moves_nothing(connect, alone):
    sender, receiver, channel = connect(alone, alone)
    for outside in (ByteRange(0, POOL_BYTES - 1, 2), ByteRange(POOL_BYTES - 1, 0, 2), ByteRange(0, -1, 2)):
        assert "outside" in sender.settled(sender.write(channel, [*ONE_PAGE, outside])).error
    sender.close(channel)
    assert "closed" in sender.settled(sender.write(channel, ONE_PAGE)).error
    assert receiver.written() == 0
    assert sender.settled(sender.write(sender.open(receiver.endpoint), ONE_PAGE)) == LANDED


@every_kind
def test_idle_ranks_use_under_a_twentieth_of_a_core(connect, alone):
    sender, receiver, channel = connect(alone, alone)
    assert sender.settled(sender.write(channel, WHOLE_POOL)) == LANDED
    assert max(cpu_usage(sender, receiver)) < 0.05


@every_kind
def test_a_write_to_a_killed_peer_settles(kind, connect, alone):
    sender, receiver, channel = connect(alone, alone)
    assert sender.settled(sender.write(channel, ONE_PAGE)) == LANDED
    receiver.kill()
    outcome = sender.first_outcome(sender.write(channel, ONE_PAGE))
    assert outcome.settled
    assert outcome.error or kind.backend == "cuda-ipc"  # its mapping keeps the memory alive
    outcome = sender.first_outcome(sender.write(sender.open(receiver.endpoint), ONE_PAGE))
    assert outcome.settled
    assert outcome.error or kind.backend == "cuda-ipc"


@pytest.mark.system
@network_kinds
def test_forget_settles_a_write_whose_peer_was_killed_on_the_link(kind, connect, linked):
    sender, receiver, channel = connect(*linked, stall_timeout_s=600)
    write = stall_a_write(linked[0], sender, receiver, channel)
    queued = sender.write(channel, ONE_PAGE)
    receiver.kill()
    assert sender.first_outcome(write).error
    assert sender.settled(queued).error
    sender.close(channel)
    assert sender.outcomes(write)[-1].settled == (kind.backend == "tcp")
    sender.on_peer_exit(channel)
    assert sender.settled(write).error


@kinds("kind", RDMA_BACKENDS)
def test_bytes_that_a_killed_sender_had_queued_for_the_link_never_land(connect, linked):
    """The sender's exit is a fence, although by default the kernel keeps sending its queued bytes."""
    near, _ = linked
    sender, receiver, channel = connect(*linked)
    assert sender.settled(sender.write(channel, WHOLE_POOL)) == LANDED  # this lets the send buffers grow
    receiver.wipe()

    def queued_bytes():
        return sum(int(line.split()[2]) for line in near.run("ss", "-Htn").splitlines())

    near.shape(1)  # only its first burst of 128 KiB passes
    sender.write(channel, WHOLE_POOL)
    wait_until(lambda: queued_bytes() > 2**18)
    sender.kill()
    near.shape(None)
    wait_until(lambda: not queued_bytes())
    assert receiver.written() <= 2**17


@every_kind
def test_a_write_that_timed_out_while_connecting_never_lands(kind, start, alone):
    sender = start(alone, receives=False, stall_timeout_s=STALL_TIMEOUT_S)
    receiver = start(alone, receives=True)
    receiver.stop()
    channel = sender.open(receiver.endpoint)
    outcome = sender.first_outcome(sender.write(channel, WHOLE_POOL))
    receiver.process.resume()
    assert outcome.settled
    assert sender.settled(sender.write(channel, ONE_PAGE)) == LANDED
    if kind.backend == "cuda-ipc":  # it needs no help from the peer's process
        assert (outcome, receiver.digest()) == (LANDED, digest_after(WHOLE_POOL + ONE_PAGE))
    else:
        assert "timed out" in outcome.error
        assert receiver.digest() == digest_after(ONE_PAGE)


@pytest.mark.system
@network_kinds
def test_a_write_that_lands_late_over_the_link_settles_only_then(kind, connect, linked):
    sender, receiver, channel = connect(*linked, stall_timeout_s=STALL_TIMEOUT_S)
    write = stall_a_write(linked[0], sender, receiver, channel)
    queued = sender.write(channel, ONE_PAGE)
    failure = sender.first_outcome(write)
    assert "timed out" in failure.error
    assert failure.settled == (kind.backend == "tcp")
    assert sender.first_outcome(queued).settled
    assert max(cpu_usage(sender)) < 0.05
    assert sender.outcomes(write) == [failure]

    receiver.process.resume()
    assert sender.settled(write).error
    assert receiver.revoke() == (kind.backend == "tcp")
    if kind.backend in RDMA_BACKENDS:
        assert receiver.written() > receiver.written_at_stop()
    receiver.wipe()
    after = sender.settled(sender.write(channel, ONE_PAGE))
    assert after.error == ("the peer revoked the write" if kind.backend == "tcp" else None)
    assert receiver.digest() == digest_after([] if after.error else ONE_PAGE)


@pytest.mark.system
@network_kinds
def test_closing_waits_for_a_stalled_write_on_the_link_unless_it_is_forgotten(kind, connect, linked):
    sender, receiver, channel = connect(*linked, stall_timeout_s=600)
    write = stall_a_write(linked[0], sender, receiver, channel)
    queued = sender.write(channel, ONE_PAGE)
    sender.close(channel)
    assert sender.settled(queued).error
    assert sender.first_outcome(write).settled == (kind.backend == "tcp")
    sender.on_peer_exit(channel)
    assert sender.settled(write).error


@pytest.mark.system
@network_kinds
def test_a_slow_link_that_makes_progress_does_not_time_out(connect, linked):
    sender, receiver, channel = connect(*linked, stall_timeout_s=STALL_TIMEOUT_S)
    linked[0].shape(POOL_BYTES / (1.5 * STALL_TIMEOUT_S))
    writes = [sender.write(channel, ranges) for ranges in (WHOLE_POOL, ONE_PAGE)]
    assert [sender.settled(write) for write in writes] == [LANDED] * 2
    assert receiver.digest() == digest_after(WHOLE_POOL + ONE_PAGE)


@pytest.mark.system
@network_kinds
def test_stalled_peers_on_the_link_do_not_delay_a_quick_one(connect, start, linked):
    near, far = linked
    sender, stalled, channel = connect(near, far, stall_timeout_s=600)
    unconnected, quick = start(far, receives=True), start(far, receives=True)
    unconnected.stop()
    waiting = [stall_a_write(near, sender, stalled, channel)]
    waiting.append(sender.write(sender.open(unconnected.endpoint), ONE_PAGE))
    check_scattered_writes(sender, quick, sender.open(quick.endpoint))
    assert [sender.outcomes(write) for write in waiting] == [[], []]

    for rank in (stalled, unconnected):
        rank.process.resume()
    assert [sender.settled(write) for write in waiting] == [LANDED] * 2
    assert (stalled.digest(), unconnected.digest()) == (digest_after(WHOLE_POOL), digest_after(ONE_PAGE))


@pytest.mark.system
@every_kind
def test_a_peer_restarted_on_its_ports_gets_new_writes_and_no_old_ones(kind, start, alone):
    sender, stale = start(alone, receives=False), []
    ports = {"mooncake": "9000-9002", "nixl": "9000-9001"}.get(kind.backend, "9000")
    if kind.backend == "mooncake":  # its handshake leaves a TIME_WAIT, which would delay each restart
        alone.run("sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets")
    # Mooncake picks its two ports at random, so a restart may reuse them in either order.
    for _ in range(6 if kind.backend == "mooncake" else 2):
        receiver = start(alone, receives=True, ports=ports)
        for channel in stale:
            assert sender.settled(sender.write(channel, WHOLE_POOL)).error or kind.backend == "cuda-ipc"
        assert receiver.written() == 0
        stale.append(sender.open(receiver.endpoint))
        assert sender.settled(sender.write(stale[-1], WHOLE_POOL)) == LANDED
        assert receiver.digest() == digest_after(WHOLE_POOL)
        receiver.kill()


@pytest.mark.system
@network_kinds
def test_a_write_in_flight_on_the_link_does_not_land_in_a_restarted_peer(start, linked):
    near, far = linked
    ports, silence = "9000-9002", ("to", near.host, "blackhole")
    far.run("sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets")
    sender, old = start(near, receives=False, stall_timeout_s=600), start(far, receives=True, ports=ports)
    channel = sender.open(old.endpoint)
    write = stall_a_write(near, sender, old, channel)
    far.run("ip", "-6", "rule", "add", *silence)
    old.kill()
    new = start(far, receives=True, ports=ports)
    assert sender.outcomes(write) == []
    far.run("ip", "-6", "rule", "delete", *silence)

    assert sender.first_outcome(write).error
    assert sender.settled(sender.write(channel, WHOLE_POOL)).error
    assert sender.settled(sender.write(sender.open(new.endpoint), ONE_PAGE)) == LANDED
    assert new.digest() == digest_after(ONE_PAGE)


@kinds("kind", RDMA_BACKENDS)
def test_a_write_to_a_blocked_engine_port_on_the_link_fails_and_settles(start, linked):
    near, far = linked
    sender, receiver = start(near, receives=False, stall_timeout_s=STALL_TIMEOUT_S), start(far, receives=True)
    for port in set(receiver.ports) - {receiver.endpoint.address.port}:
        far.run("ip", "-6", "rule", "add", "sport", port, "blackhole")
    outcome = sender.first_outcome(sender.write(sender.open(receiver.endpoint), ONE_PAGE))
    assert outcome.settled and "transfer ports" in outcome.error


@kinds("kind", ["mooncake"])
def test_mooncake_restarts_while_its_old_ports_are_in_time_wait(start, alone):
    sender = start(alone, receives=False)
    for _ in range(2):
        receiver = start(alone, receives=True, ports="9000-9002")
        assert sender.settled(sender.write(sender.open(receiver.endpoint), ONE_PAGE)) == LANDED
        receiver.kill()


@pytest.mark.system
@network_kinds
def test_ranks_share_a_range_of_ports_and_listen_nowhere_else(kind, start, alone):
    ranks = [start(alone, receives=receives, ports="9000-9007") for receives in (False, True, True)]
    for receiver in ranks[1:]:
        assert ranks[0].settled(ranks[0].write(ranks[0].open(receiver.endpoint), ONE_PAGE)) == LANDED
    for rank in ranks:
        listeners = listeners_of(rank)
        assert sorted(port for _, port in listeners) == rank.ports
        assert all(9000 <= port <= 9007 for port in rank.ports)
        assert kind.backend == "mooncake" or all(ip == "0100007F" for ip, _ in listeners)


def listeners_of(rank):
    """Returns the rank's listening sockets from /proc, each as a hexadecimal address and a port."""
    folder = Path(f"/proc/{rank.process.pid}")
    owned = {str(descriptor.readlink()) for descriptor in (folder / "fd").iterdir()}
    rows = [line.split() for table in ("tcp", "tcp6") for line in (folder / "net" / table).open()]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]
    return [(ip, int(port, 16)) for ip, port in found]
