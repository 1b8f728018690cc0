"""Tests the bootstrap server, the witnesses and the control connection, and who may use them."""

import queue
import select

import pytest

from support.harness.handoff_pair import IDENTITY
from support.servers.clusters import free_port
from support.servers.processes import wait_until
from support.system import namespaces
from twostroke.common.auth.allowed_peers import ANY_PEER, AllowedPeers
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys
from twostroke.common.net.address import ANY_PORT, Address, listen
from twostroke.common.net.reactor import Reactor
from twostroke.common.net.zmq_sockets import bind_router
from twostroke.transfer.bootstrap import BootstrapClient, Route, serve_bootstrap, serve_liveness_endpoint
from twostroke.transfer.control import ControlClient, ControlServer
from twostroke.transfer.protocol import Endpoint, Heartbeat, Target, Witness

OLD, NEW = "the-old-cluster-key", "the-new-cluster-key"
ROUTE = Route("boot", IDENTITY, "127.0.0.1", 9)


def start(serve, *arguments, host="127.0.0.1"):
    """Runs `serve` on a free port, and returns its address."""
    listener = listen(host, ANY_PORT, "")
    serve(listener, *arguments)
    return Address(host, listener.getsockname()[1])


def call(method, *arguments):
    """Calls a method of `BootstrapClient`, and waits for the argument of its callback."""
    answers = queue.SimpleQueue()
    method(*arguments, answers.put)
    return answers.get(timeout=30)


@pytest.fixture(scope="module")
def client():
    return BootstrapClient(NO_KEY, ANY_PEER)


def test_a_look_up_resolves_the_hosts_of_the_witnesses(client):
    hosts = {"0.0.0.0": "127.0.0.2", "localhost": "127.0.0.1", "127.0.0.3": "127.0.0.3"}
    witnesses = [
        Witness(Address(name, start(serve_liveness_endpoint, "rank", host=ip).port), "rank")
        for name, ip in hosts.items()
    ]
    route = Route("boot", IDENTITY, "::", 9, witnesses=witnesses)
    found = call(client.look_up, start(serve_bootstrap, route, NO_KEY, host="127.0.0.2"))
    assert found.rank_ip == "127.0.0.2"
    assert [witness.address.host for witness in found.witnesses] == ["127.0.0.2", "127.0.0.1", "127.0.0.3"]


def test_pairing_fails_if_a_witness_never_answers(client):
    """Otherwise the refused connection would later count as a fence."""
    with listen("127.0.0.1", ANY_PORT, "") as closed:
        unreachable = Witness(Address(*closed.getsockname()), "rank")
    route = Route("boot", IDENTITY, "127.0.0.1", 9, witnesses=[unreachable])
    for found in (
        call(client.look_up, start(serve_bootstrap, route, NO_KEY)),
        call(client.resolve_targets, [Target(Endpoint(0), unreachable)]),
    ):
        assert f"does not answer at {unreachable.address}; open its --disaggregation-control" in found.reason


def test_the_kv_address_of_a_decode_worker_must_be_an_allowed_peer():
    client = BootstrapClient(NO_KEY, AllowedPeers.parse("127.0.0.1"))
    witness = Witness(start(serve_liveness_endpoint, "rank"), "rank")
    named, outside = (Target(Endpoint(0, Address(host, 7)), witness) for host in ("localhost", "127.0.0.2"))
    assert call(client.resolve_targets, [named])[0].endpoint.address == Address("127.0.0.1", 7)
    assert "--allowed-peers" in call(client.resolve_targets, [named, outside]).reason


def test_only_a_refused_connection_or_another_boot_id_proves_an_exit(client, monkeypatch):
    for address in (
        start(serve_liveness_endpoint, "boot"),
        start(serve_bootstrap, ROUTE, ClusterKeys.parse(OLD)),
    ):
        assert call(client.has_exited, address, "boot") is False
        assert call(client.has_exited, address, "an earlier one") is True
    assert call(client.has_exited, Address("127.0.0.1", free_port()), "boot") is True
    monkeypatch.setattr("twostroke.transfer.bootstrap.LOOKUP_TIMEOUT_S", 0.1)
    with listen("127.0.0.1", ANY_PORT, "") as silent:
        assert call(client.has_exited, Address(*silent.getsockname()), "boot") is False


def test_the_control_client_runs_callbacks_on_the_reactor_thread():
    reactor, answers = Reactor(), []
    control = ControlClient("me", reactor, NO_KEY, ANY_PEER)
    control.has_exited(start(serve_liveness_endpoint, "new"), "old", answers.append)
    assert answers == []
    assert reactor.poll(30)
    assert answers == [True]


@pytest.mark.parametrize(
    ("prefill_keys", "decode_keys"),
    [(OLD, OLD), (f"{OLD},{NEW}", NEW), (NEW, f"{OLD},{NEW}"), (f"{NEW},{OLD}", f"{OLD},{NEW}")],
)
def test_workers_that_share_a_key_exchange_control_messages(prefill_keys, decode_keys):
    reactor, cluster_keys, routes, received = Reactor(), ClusterKeys.parse(prefill_keys), [], []
    sock, port = bind_router("127.0.0.1", ANY_PORT, "", cluster_keys)
    with sock:
        server = ControlServer(sock, "boot")
        server.listen(reactor, server.send)
        control = ControlClient("me", reactor, ClusterKeys.parse(decode_keys), ANY_PEER)
        route = Route("boot", IDENTITY, "127.0.0.1", port)
        control.look_up(start(serve_bootstrap, route, cluster_keys), routes.append)
        wait_until(lambda: reactor.poll(0) and routes)
        connection = control.connect(routes[0], received.append)
        connection.send(Heartbeat([]))
        assert wait_until(lambda: reactor.poll(0) and received) == [Heartbeat([])]
        connection.close()


@pytest.mark.parametrize(
    ("prefill_keys", "decode_keys", "error", "logged"),
    [
        (OLD, NEW, "its cluster key differs", "its cluster key differs"),
        (OLD, "", "it has a cluster key", "it has no cluster key"),
        ("", OLD, "it has no cluster key", "it has a cluster key"),
    ],
)
def test_both_workers_report_that_their_cluster_keys_differ(prefill_keys, decode_keys, error, logged, caplog):
    server = start(serve_bootstrap, ROUTE, ClusterKeys.parse(prefill_keys))
    found = call(BootstrapClient(ClusterKeys.parse(decode_keys), ANY_PEER).look_up, server)
    assert error in found.reason and not found.refused
    assert f"refused the route to 127.0.0.1: {logged}" in caplog.text


def test_an_address_outside_allowed_peers_is_refused_under_any_name():
    client = BootstrapClient(NO_KEY, AllowedPeers.parse("127.0.0.2"))
    with listen("127.0.0.1", ANY_PORT, "") as listener:
        for host in ("127.0.0.1", "localhost", "::ffff:127.0.0.1", "2130706433"):
            address = Address(host, listener.getsockname()[1])
            assert "127.0.0.1 is not among --allowed-peers" in call(client.look_up, address).reason
            assert call(client.has_exited, address, "boot") is False
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "route",
    [
        Route("boot", IDENTITY, "localhost", 9),
        Route("boot", IDENTITY, "0.0.0.0", 9, witnesses=[Witness(Address("localhost", 7), "rank")]),
    ],
)
def test_the_route_of_an_allowed_peer_cannot_name_another_address(route):
    server = start(serve_bootstrap, route, NO_KEY, host="127.0.0.2")
    found = call(BootstrapClient(NO_KEY, AllowedPeers.parse("127.0.0.2")).look_up, server)
    assert "127.0.0.1 is not among --allowed-peers" in found.reason


@pytest.mark.system
def test_a_link_local_peer_is_contacted_only_if_it_is_listed():
    host = "169.254.7.7"
    with namespaces.private() as private, private.entered():
        private.run("ip", "address", "add", f"{host}/32", "dev", "lo")
        server = start(serve_bootstrap, Route("boot", IDENTITY, host, 9), NO_KEY, host=host)
        assert "link-local" in call(BootstrapClient(NO_KEY, ANY_PEER).look_up, server).reason
        assert call(BootstrapClient(NO_KEY, AllowedPeers.parse(host)).look_up, server).rank_ip == host
