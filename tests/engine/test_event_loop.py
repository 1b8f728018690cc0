"""Tests the engine's loop through its token socket: validation, the watchdog, draining and lost clients."""

import pytest
import zmq

from support.harness.simulated_engine import simulated_engine
from support.servers.clusters import CPU, info_of, wait_until_empty
from support.servers.processes import start, wait_until
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.common.net.reactor import Reactor
from twostroke.common.net.zmq_sockets import bind_router
from twostroke.common.protocol.engine import (
    CLIENT_TIMEOUT_S,
    Cancel,
    Drain,
    Events,
    Export,
    Import,
    Ping,
    Resume,
    Sampling,
    Submit,
    decode_from_engine,
    encode,
)
from twostroke.engine.event_loop import EngineLoop
from twostroke.engine.sampling.grammar import Grammars
from twostroke.engine.token_socket import TokenSocket


@pytest.fixture(scope="module")
def worker(tiny_model):
    limits = ("--max-running-requests", 1, "--max-queued-requests", 3)
    with start("serve", "--model", tiny_model("llama"), *CPU, *limits) as server:
        yield server.wait_ready()


@pytest.fixture
def client(worker):
    with zmq.Context.instance().socket(zmq.DEALER) as sock:
        sock.setsockopt(zmq.RCVTIMEO, 60_000)
        sock.connect(f"tcp://127.0.0.1:{info_of(worker)['token_port']}")
        yield sock
    wait_until_empty(worker)  # a client's requests end when it disconnects


def first_failure(client):
    while True:
        for event in decode_from_engine(client.recv()).events:
            if event.failure:
                return event.failure


@pytest.mark.parametrize(
    ("submit", "status", "message"),
    [
        (Submit("a", [1, 320], Sampling(1)), 400, "token id 320 is outside the vocabulary of 320"),
        (Submit("a", [1] * 1000, Sampling(25)), 400, "limit of 1024"),
        (Submit("a", [1, 2], Sampling(5), resume=Resume(1, 1)), 400, "no sample 1 to resume"),
        (Submit("a", [1, 2], Sampling(5), resume=Resume(0, 2)), 400, "after 2 tokens"),
        (Submit("a", [1, 2], Sampling(1), resume=Resume(0, 1)), 400, "after 1 tokens"),
        (Submit("a", [1], Sampling(1), Export(1)), 503, "mode null cannot export"),
        (Submit("a", [1], Sampling(1), Import(1, Address("127.0.0.1", 0))), 503, "mode null cannot import"),
    ],
)
def test_a_request_that_cannot_run_fails_with_its_cause(client, submit, status, message):
    client.send(encode(submit))
    failure = first_failure(client)
    assert failure.status == status and message in failure.message


def test_a_request_id_in_use_is_refused(client):
    for message in (Cancel("unknown"), Submit("a", [1], Sampling(1000)), Submit("a", [1], Sampling(1))):
        client.send(encode(message))
    assert first_failure(client).status == 409


def test_a_full_queue_is_a_429(client):
    for number in range(5):
        client.send(encode(Submit(str(number), [1], Sampling(1000))))
    assert first_failure(client).status == 429


def test_a_request_that_was_accepted_elsewhere_skips_a_full_queue(client):
    for number in range(4):
        client.send(encode(Submit(str(number), [1], Sampling(300))))
    client.send(encode(Submit("moved", [1], Sampling(1), attempt=1)))
    begun = {}
    while "moved" not in begun:
        begun |= {event.request_id: event for event in decode_from_engine(client.recv()).events}
    assert begun["moved"].finish == "length" and not {"1", "2"} & set(begun)


@pytest.fixture
def on_a_virtual_clock():
    """Runs a loop whose steps never end, with one running request.

    Yields a function that advances the clock, sends messages, and returns the next reply.
    """
    now, (sock, port), reactor = [0.0], bind_router("127.0.0.1", ANY_PORT, "", NO_KEY), Reactor()
    engine = simulated_engine(clock=lambda: now[0])
    engine.executor.paused = True
    settings = WorkerSettings(engine=EngineSettings(model_path=""), watchdog_timeout=100)
    grammars = Grammars("", 50, [], reactor.post)
    loop = EngineLoop(engine, {}, grammars, TokenSocket(sock), reactor, lambda: now[0], settings, "boot", 50)

    def answer(after_s, *messages, reconnects=False):
        now[0] += after_s
        if reconnects:
            client.disconnect(address)
            client.connect(address)
        for message in messages:
            client.send(encode(message))
        while True:
            wait_until(lambda: (loop.run_once(), client.poll(0))[1])
            if (reply := decode_from_engine(client.recv())) != Events(
                []
            ):  # the loop probes quiet clients with these
                return reply

    with sock, zmq.Context.instance().socket(zmq.DEALER) as client:
        client.connect(address := f"tcp://127.0.0.1:{port}")
        client.send(encode(Submit("a", [1], Sampling(5))))
        assert answer(0, Ping()).stepping
        wait_until(lambda: (loop.run_once(), engine.busy)[1])
        yield answer


def test_the_status_reports_a_step_that_outlasts_the_watchdog(on_a_virtual_clock):
    assert [on_a_virtual_clock(24, Ping()).stepping for _ in range(5)] == [True] * 4 + [False]


def test_a_draining_engine_is_drained_once_its_last_request_ends(on_a_virtual_clock):
    status = on_a_virtual_clock(0, Drain())
    assert status.draining and not status.drained
    assert on_a_virtual_clock(0, Cancel("a"), Ping()).drained


def test_a_client_with_more_prompts_to_send_holds_the_drain_open(on_a_virtual_clock):
    on_a_virtual_clock(0, Cancel("a"), Ping(holds_drain=True))
    assert not on_a_virtual_clock(0, Drain()).drained
    assert on_a_virtual_clock(0, Ping()).drained


def test_a_silent_client_loses_its_requests_and_is_told(on_a_virtual_clock):
    (event,) = on_a_virtual_clock(CLIENT_TIMEOUT_S + 1).events
    assert "lost touch" in event.failure.message


def test_a_client_that_connects_again_finds_its_old_requests_gone(on_a_virtual_clock):
    assert on_a_virtual_clock(0, Ping()).stats.num_running_reqs == 1
    wait_until(lambda: not on_a_virtual_clock(0, Ping(), reconnects=True).stats.num_running_reqs)
