"""The engine's loop checks for itself what its clients send, whatever an API has let through."""

import pytest
import zmq

from support.clusters import CPU, info_of, wait_until_empty
from support.processes import start
from twostroke.common.address import Address
from twostroke.common.messages import Cancel, Export, Import, Sampling, Submit, decode_from_engine, encode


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
    wait_until_empty(worker)  # a client's requests go with it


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
