"""Tests that an engine reports `drained` only when its process could exit without losing a token."""

import time

import zmq

from support.harness.simulated_engine import simulated_engine
from support.servers.processes import wait_until
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.net.address import ANY_PORT
from twostroke.common.net.reactor import Reactor
from twostroke.common.net.zmq_sockets import bind_router
from twostroke.common.protocol.engine import Drain, Events, Ping, Sampling, Submit, decode_from_engine, encode
from twostroke.engine.event_loop import EngineLoop
from twostroke.engine.sampling.grammar import Grammars
from twostroke.engine.token_socket import TokenSocket


def test_an_engine_is_drained_only_after_every_event_was_read():
    (sock, port), reactor = bind_router("127.0.0.1", ANY_PORT, "", NO_KEY), Reactor()
    settings, grammars = (
        WorkerSettings(engine=EngineSettings(model_path="")),
        Grammars("", 50, [], reactor.post),
    )
    loop = EngineLoop(
        simulated_engine(), {}, grammars, TokenSocket(sock), reactor, time.monotonic, settings, "boot", 50
    )

    def reply_to(message, is_wanted):
        client.send(encode(message))
        while True:
            wait_until(lambda: client.poll(0) or loop.run_once())
            if is_wanted(reply := decode_from_engine(client.recv())):
                return reply

    def is_status(reply):
        return not isinstance(reply, Events)

    with sock, zmq.Context.instance().socket(zmq.DEALER) as client:
        client.connect(f"tcp://127.0.0.1:{port}")
        reply_to(Submit("a", [1], Sampling(3)), lambda reply: any(event.finish for event in reply.events))
        status = reply_to(Drain(), is_status)
        assert status.draining and not status.drained
        assert [reply_to(Ping(0, read), is_status).drained for read in (0, 2, 1)] == [False, False, True]
