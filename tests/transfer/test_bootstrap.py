"""The bootstrap server, the witnesses, and their client."""

import queue

import pytest

from support.clusters import free_port
from support.pair import IDENTITY
from twostroke.common.address import ANY_PORT, Address, listen
from twostroke.common.reactor import Reactor
from twostroke.transfer.bootstrap import BootstrapClient, Route, Witness, serve_bootstrap, serve_witness
from twostroke.transfer.control import Dialer


def serving(serve, *arguments, host="127.0.0.1"):
    listener = listen(host, ANY_PORT, "")
    serve(listener, *arguments)
    return Address(host, listener.getsockname()[1])


def answer_of(ask, *arguments):
    answers = queue.SimpleQueue()
    ask(*arguments, answers.put)
    return answers.get(timeout=30)


@pytest.fixture(scope="module")
def client():
    return BootstrapClient()


def test_a_look_up_resolves_the_hosts_of_the_witnesses(client):
    witnesses = [Witness(Address(host, 7), "rank") for host in ("0.0.0.0", "localhost", "127.0.0.3")]
    route = Route("boot", IDENTITY, "::", 9, witnesses=witnesses)
    found = answer_of(client.look_up, serving(serve_bootstrap, route, host="127.0.0.2"))
    assert found.rank_ip == "127.0.0.2"
    assert [witness.address.host for witness in found.witnesses] == ["127.0.0.2", "127.0.0.1", "127.0.0.3"]


def test_only_a_refusal_or_another_boot_id_proves_an_end(client, monkeypatch):
    route = Route("boot", IDENTITY, "127.0.0.1", 9)
    for address in (serving(serve_witness, "boot"), serving(serve_bootstrap, route)):
        assert answer_of(client.has_ended, address, "boot") is False
        assert answer_of(client.has_ended, address, "an earlier one") is True
    assert answer_of(client.has_ended, Address("127.0.0.1", free_port()), "boot") is True
    monkeypatch.setattr("twostroke.transfer.bootstrap._LOOKUP_TIMEOUT_S", 0.1)
    with listen("127.0.0.1", ANY_PORT, "") as silent:
        assert answer_of(client.has_ended, Address(*silent.getsockname()), "boot") is False


def test_the_dialer_answers_on_the_reactors_thread():
    reactor, answers = Reactor(), []
    Dialer("me", reactor).has_ended(serving(serve_witness, "new"), "old", answers.append)
    assert answers == []
    assert reactor.poll(30)
    assert answers == [True]
