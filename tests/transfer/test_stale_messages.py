"""Tests that a control message affects only the reservation, the attempt and the process that it names."""

import pytest
from msgspec.structs import replace

from support.harness.handoff_pair import IDENTITY, PROMPT, TIMEOUT_S, Pair, is_correct
from support.servers.processes import wait_until
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.common.net.reactor import Reactor
from twostroke.common.net.zmq_sockets import bind_router
from twostroke.common.protocol.engine import Failure, Import, Sampling, encode
from twostroke.engine.request import Request
from twostroke.transfer.bootstrap import Route
from twostroke.transfer.control import ControlConnection, ControlServer
from twostroke.transfer.protocol import Abort, Accepted, Closed, Done, Envelope, Heartbeat, Reserve, Room

FAILURE = Failure(503, "a stale failure")


def record_messages(pair):
    """Returns a list that collects every message that the pair delivers from now on."""
    messages = []
    pair.delivers = lambda body: messages.append(body) or True
    return messages


def unfinished_handoff(**options):
    """Returns a pair whose writes have not landed, its request on decode, and the reservation."""
    pair = Pair(**options)
    pair.writes_land, messages = False, record_messages(pair)
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    return pair, request, next(body for body in messages if isinstance(body, Reserve))


def assert_undisturbed(pair, request):
    pair.run(1)
    assert pair.held == (8, 8) and not pair.events_of(request)
    assert pair.decode.scheduler.stats.kv_pages_quarantined == 0
    assert pair.prefill.scheduler.stats.kv_pages_quarantined == 0
    pair.writes_land = True
    pair.run(2)
    assert is_correct(request) and pair.held == (0, 0)


def test_decode_ignores_a_done_with_another_ticket():
    pair, request, reserve = unfinished_handoff()
    pair._to_decode(Done(reserve.room, reserve.ticket ^ 1, [3], 0))
    assert_undisturbed(pair, request)


@pytest.mark.parametrize(("has_own_ticket", "held_pages"), [(False, 8), (True, 0)])
def test_only_a_done_with_the_reservations_ticket_ends_a_quarantine(has_own_ticket, held_pages):
    pair, request, reserve = unfinished_handoff()
    pair.cancel_on_decode(request)
    pair._to_decode(Done(reserve.room, reserve.ticket if has_own_ticket else reserve.ticket ^ 1, [3], 0))
    assert pair.decode.scheduler.pool.held == held_pages


def test_every_reservation_has_its_own_ticket():
    pair = Pair()
    messages = record_messages(pair)
    for _ in range(3):
        pair.submit(PROMPT)
    pair.run(2)
    assert len({body.ticket for body in messages if isinstance(body, Reserve)}) == 3


def test_prefill_uses_the_ticket_and_the_pages_of_the_first_reservation():
    pair = Pair(revocable=True)
    messages, request = record_messages(pair), pair.submit_decode(PROMPT, room=5)
    pair.run(1)
    reserve = next(body for body in messages if isinstance(body, Reserve))
    pair.exporter.receive("decode", replace(reserve, ticket=reserve.ticket ^ 1))
    pair.submit_prefill(PROMPT, room=5)
    pair.run(2)
    assert is_correct(request)


@pytest.mark.parametrize("kind", [Done, Abort, Closed])
@pytest.mark.parametrize("differs", ["attempt", "prefill worker"])
def test_decode_ignores_a_message_of_another_attempt_or_from_another_peer(kind, differs):
    pair, request, reserve = unfinished_handoff()
    room, send, own_connection = reserve.room, pair._to_decode, pair._to_decode
    if differs == "attempt":
        room = room._replace(attempt=1)
    else:
        pair.importer.submit(other := Request("other", [1], Sampling(1)), Import(99, Address("::1", 7)))
        pair.delivers = lambda body: False
        pair.run(0.05)  # in which decode connects to the second address
        send, pair._to_decode, pair.delivers = pair._to_decode, own_connection, lambda body: True
        assert send != own_connection
        pair.cancel_on_decode(other)
    send(Done(room, reserve.ticket, [3], 0) if kind is Done else kind(room, FAILURE))
    assert_undisturbed(pair, request)


@pytest.mark.parametrize("differs", ["attempt", "decode worker"])
def test_prefill_ignores_an_abort_of_another_attempt_or_from_another_peer(differs):
    pair, request, reserve = unfinished_handoff()
    if differs == "attempt":
        pair.exporter.receive("decode", Abort(reserve.room._replace(attempt=1), FAILURE))
    else:
        pair.exporter.receive("another decode", Abort(reserve.room, FAILURE))
        pair.messages.pop()  # the answer, which goes to that other worker
    assert_undisturbed(pair, request)


def test_an_acknowledgement_of_another_attempt_does_not_stop_the_repeats():
    pair = Pair()
    pair.delivers = lambda body: not isinstance(body, Reserve)
    request, _ = pair.submit(PROMPT)
    pair.run(1)
    room = Room(int(request.request_id), attempt=1)
    pair._to_decode(Accepted(room))
    pair.delivers = lambda body: not isinstance(body, Done)
    pair.run(1)
    pair.exporter.receive("decode", Closed(room))
    pair.delivers = lambda body: True
    pair.run(2)
    assert is_correct(request)


def test_a_heartbeat_of_another_attempt_does_not_prevent_the_time_out():
    pair = Pair()
    pair.delivers = lambda body: not isinstance(body, Reserve)
    request = pair.submit_decode(PROMPT, room=5)
    for _ in range(int(TIMEOUT_S) + 2):
        pair.run(1)
        pair._to_decode(Heartbeat([Room(5, attempt=1)]))
    assert pair.failure_of(request).status == 504


def test_a_message_with_another_boot_id_is_dropped():
    reactor, on_prefill, on_decode = Reactor(), [], []
    sock, port = bind_router("127.0.0.1", ANY_PORT, "", NO_KEY)
    ControlServer(sock, "prefill").listen(reactor, lambda _, body: on_prefill.append(body))
    route, stale, own = Route("prefill", IDENTITY, "127.0.0.1", port), Closed(Room(1, 0)), Closed(Room(2, 0))
    connection = ControlConnection(route, "decode", reactor, NO_KEY, on_decode.append)

    def wait_for_own(received):
        wait_until(lambda: (reactor.poll(0.01), own in received)[1])

    with sock:
        connection._sock.send(encode(Envelope("decode", "an earlier prefill", stale)))
        connection.send(own)
        wait_for_own(on_prefill)
        for envelope in (
            Envelope("an earlier prefill", "decode", stale),
            Envelope("prefill", "an earlier decode", stale),
            Envelope("prefill", "decode", own),
        ):
            sock.send_multipart([b"decode", encode(envelope)])
        wait_for_own(on_decode)
        connection.close()
    assert on_prefill == on_decode == [own]
