"""Tests that the token socket limits the size of a message, and the bytes that a client may leave unread."""

import pytest

from support.harness.real_engine import TokenClient, served
from support.servers.processes import wait_until
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.net.address import ANY_PORT
from twostroke.common.net.zmq_sockets import bind_router
from twostroke.common.protocol.engine import (
    MAX_PROMPT_LOGPROBS,
    Events,
    Logprobs,
    Ping,
    Sampling,
    Scoring,
    Submit,
    TokenEvent,
    pack_logprobs,
)
from twostroke.engine.token_socket import TokenSocket

MIB = 2**20


@pytest.fixture
def connection():
    """Yields an engine's socket, a client with a small receive queue, and that client's routing id."""
    sock, port = bind_router("127.0.0.1", ANY_PORT, "", NO_KEY)
    with sock, TokenClient(port, queue=1) as client:
        client.send(Ping())
        yield sock, client, sock.recv_multipart()[0]


def events_of_size(size_bytes):
    return Events([TokenEvent("x" * size_bytes, 0, 0, 1)])


def test_events_that_exceed_one_message_are_split(connection):
    sock, client, name = connection
    widest = Logprobs(-0.1, [2**31 - 1] * 127, [-0.1] * 127, [])
    scores = [pack_logprobs(widest)] * (MAX_PROMPT_LOGPROBS // 128)
    events = [TokenEvent("a", 0, n, 1, prompt_logprobs=scores) for n in range(3)]
    assert TokenSocket(sock).send(name, Events(events))
    assert client.receive().events + client.receive().events == events


@pytest.mark.parametrize("size_bytes", [10_000, 3 * MIB])
def test_sending_fails_while_a_client_has_too_many_unread_bytes(connection, size_bytes):
    sock, client, name = connection
    socket, message, sent = TokenSocket(sock, 8 * MIB), events_of_size(size_bytes), []
    for _ in range(100 * MIB // size_bytes):
        sent.append(socket.send(name, message))
        socket.tick()
    assert sent[0] and not sent[-1]

    def has_caught_up():
        while client.sock.poll(0):
            client.receive()
        return socket.send(name, Events([TokenEvent("last", 0, 0, 1)]))

    wait_until(has_caught_up)
    while not client.events["last"]:
        client.receive()
    assert (
        len(client.events[message.events[0].request_id]) * size_bytes < 50 * MIB
    )  # the kernel holds some too


def test_a_client_that_reads_is_never_refused(connection):
    sock, client, name = connection
    socket = TokenSocket(sock, 8 * MIB)
    for _ in range(400):
        assert socket.send(name, events_of_size(100_000))
        client.receive()


def test_a_client_that_fell_behind_learns_that_it_lost_its_requests(model):
    with served(model, max_unread_bytes=2 * MIB) as other, TokenClient(other.port, queue=1) as client:
        submit = client.submit(Submit("", [1], Sampling(1000, samples=128, scoring=Scoring(128, (1,) * 128))))
        wait_until(lambda: (s := other.status().stats).generation_tokens_total and not s.kv_pages_held, 100)
        assert "lost touch" in client.wait_for(submit)[-1].failure.message


def test_each_sample_counts_in_the_queue(model):
    with served(model, max_running_requests=1, max_queued_requests=8) as client:
        client.submit(Submit("", [1], Sampling(1000, samples=6)))
        ((refused,),) = client.run(Submit("", [1], Sampling(1, samples=4)))
        assert refused.failure.status == 429
        client.submit(Submit("", [1], Sampling(1, samples=2)))
        stats = client.status().stats
        assert stats.num_queue_reqs + stats.num_running_reqs == 8
