"""Tests the cluster key: parsing, signed HTTP calls, and which clients a ZMQ socket accepts."""

import contextlib
import itertools

import pytest
import zmq

from support.servers.clusters import free_port
from support.servers.processes import wait_until
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys, Credentials
from twostroke.common.auth.signed_http import Challenge, refusal, reply_headers
from twostroke.common.errors import SetupError
from twostroke.common.net import zmq_sockets
from twostroke.common.net.address import ANY_PORT, Address

OLD, NEW = "the-old-cluster-key", "the-new-cluster-key"
# The keys of a process at each step of a key rotation.
ROTATION_STEPS = (OLD, f"{OLD},{NEW}", f"{NEW},{OLD}", NEW)
ADJACENT_STEPS = [
    (a, b) for (i, a), (j, b) in itertools.product(enumerate(ROTATION_STEPS), repeat=2) if abs(i - j) <= 1
]
SHARING_A_KEY = [(a, b) for a, b in itertools.product(ROTATION_STEPS, repeat=2) if {a, b} != {OLD, NEW}]


@contextlib.contextmanager
def sockets_for(server_keys):
    server, port = zmq_sockets.bind_router("127.0.0.1", ANY_PORT, "", ClusterKeys.parse(server_keys))
    with server, zmq.Context.instance().socket(zmq.DEALER) as client:
        yield server, client, Address("127.0.0.1", port)


def assert_connected(server, client):
    client.send(b"there")
    assert server.poll(10_000)
    name, body = server.recv_multipart()
    server.send_multipart([name, b"back"])
    assert client.poll(10_000)
    assert (body, client.recv()) == (b"there", b"back")


def test_keys_are_stripped_of_white_space_and_never_appear_in_a_repr():
    cluster_keys = ClusterKeys.parse(f" {OLD}, {NEW}\n")
    assert cluster_keys.keys == (OLD.encode(), NEW.encode())
    assert ClusterKeys.parse("") == ClusterKeys.parse("\n") == NO_KEY
    shown = repr(
        (
            cluster_keys,
            cluster_keys.public_keys,
            cluster_keys.server_pair,
            cluster_keys.candidate_credentials(),
        )
    )
    assert OLD not in shown and "secret" not in shown


@pytest.mark.parametrize(
    ("text", "cause"),
    [("tiny-key", "at least 16"), (f"{OLD},", "at least 16"), (f"{OLD},{NEW},{OLD}", "holds 3")],
)
def test_a_bad_key_is_refused_and_the_error_does_not_quote_it(text, cause):
    with pytest.raises(SetupError, match=cause) as refused:
        ClusterKeys.parse(text)
    assert text.split(",")[0] not in str(refused.value)


@pytest.mark.parametrize(("server_keys", "client_keys"), SHARING_A_KEY)
def test_a_client_with_any_shared_key_connects_using_the_published_public_keys(server_keys, client_keys):
    of_server, of_client = ClusterKeys.parse(server_keys), ClusterKeys.parse(client_keys)
    challenge = Challenge(of_client, "/path")
    assert refusal(of_server, "/path", challenge.headers) is None
    challenge.check(reply_headers(of_server, "/path", challenge.headers, b"body"), b"body")
    with sockets_for(server_keys) as (server, client, address):
        zmq_sockets.dial(client, address, of_client.credentials_for(of_server.public_keys))
        assert_connected(server, client)


@pytest.mark.parametrize(("server_keys", "client_keys"), [*ADJACENT_STEPS, ("", "")])
def test_adjacent_rotation_steps_connect_without_published_public_keys(server_keys, client_keys):
    with sockets_for(server_keys) as (server, client, address):
        zmq_sockets.connect(client, address, ClusterKeys.parse(client_keys), 10)
        assert_connected(server, client)


@pytest.mark.parametrize(("server_keys", "client_keys"), [(OLD, NEW), (OLD, ""), ("", OLD)])
def test_a_socket_refuses_another_key_or_none(server_keys, client_keys):
    with (
        sockets_for(server_keys) as (_, client, address),
        pytest.raises(SetupError, match="does not share this process's cluster key"),
    ):
        zmq_sockets.connect(client, address, ClusterKeys.parse(client_keys), 10)


def test_connect_times_out_if_no_server_listens():
    with (
        zmq.Context.instance().socket(zmq.DEALER) as client,
        pytest.raises(SetupError, match="nothing has answered"),
    ):
        zmq_sockets.connect(client, Address("127.0.0.1", free_port()), ClusterKeys.parse(OLD), 0.1)


def test_a_client_that_knows_only_the_servers_public_key_is_refused(caplog):
    with sockets_for(OLD) as (server, client, address):
        stranger = Credentials(
            ClusterKeys.parse(OLD).server_pair.public, ClusterKeys.parse(NEW).candidate_credentials()[0].own
        )
        zmq_sockets.dial(client, address, stranger)
        zmq_sockets.try_send(client, b"let me in")
        wait_until(lambda: "refused a connection" in caplog.text)
        assert not server.poll(0)


def test_a_signature_is_valid_only_for_its_nonce_path_body_and_direction():
    cluster_keys = ClusterKeys.parse(OLD)
    challenge = Challenge(cluster_keys, "/path")
    right = reply_headers(cluster_keys, "/path", challenge.headers, b"body")
    challenge.check(right, b"body")
    for headers, body in (
        (reply_headers(cluster_keys, "/path", Challenge(cluster_keys, "/path").headers, b"body"), b"body"),
        (reply_headers(cluster_keys, "/other", challenge.headers, b"body"), b"body"),
        (right, b"another body"),
        (challenge.headers, b""),
        (dict.fromkeys(right, "\udcff,é"), b"body"),
    ):
        with pytest.raises(SetupError, match="cluster key differs"):
            challenge.check(headers, body)
