"""The simulator's control client and token link, with time-outs, stalls and resets."""

from functools import partial

from twostroke.common.protocol.engine import CacheNews, FromEngine, Status, ToEngine
from twostroke.deploy.simulator.network import REFUSED, SimulatedControlClient
from twostroke.deploy.simulator.timeline import Call, Pipe
from twostroke.deploy.simulator.token_link import TokenLink
from twostroke.transfer.bootstrap import NoRoute

_RETRANSMIT_S = 0.25
_LINGER_S = 1.0


class FaultyControlClient(SimulatedControlClient):
    """A dead worker refuses a request. A frozen or unreachable one is asked again until the time-out."""

    def _request(self, address, done, timeout_s):
        node, world = self._node, self._node.world
        server = world.workers_by_host[address.host]
        if timeout_s > 0 and (server.is_frozen or world.hits("hand-off link cut", node.host, server.host)):
            node.later(_RETRANSMIT_S, partial(self._request, address, done, timeout_s - _RETRANSMIT_S))
        elif timeout_s > 0 and server.is_alive:
            super()._request(address, done, timeout_s)
        else:
            found = REFUSED if timeout_s > 0 else NoRoute("it did not answer in time")
            node.later(2 * world.message_delay_s(), partial(done, found))


class FaultyTokenLink(TokenLink):
    """A token link that keeps its messages in order, but may stall, be reset, or lose its worker."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self._world = self.worker.world
        self._is_open = True
        self._is_broken = False  # The messages in flight are lost.
        self.worker.on_kill.append(self._hang_up)

    def send(self, message: ToEngine) -> None:
        if self._is_open:
            if self._world.trace:
                self._world.log(self.name.decode(), f"to {self.worker}:", message)
            super().send(message)

    def reply(self, message: FromEngine) -> None:
        if isinstance(message, CacheNews) and self._world.hits("messages dropped", self.worker.host):
            return  # ZMQ would not drop it, but the router's prefix index must recover anyway.
        if self._world.trace:
            shown = f"draining={message.draining}" if isinstance(message, Status) else message
            self._world.log(self.worker, f"to {self.name.decode()}:", shown)
        super().reply(message)

    def after_delivery(self, call: Call) -> None:
        """Runs the call on the worker, once the worker has read everything that was sent so far."""
        if self._is_open:
            self._carry(self._to_worker, call)

    def reset(self) -> None:
        self._is_broken = True
        self._hang_up()
        self.close()

    def close(self, notifies_worker: bool = True) -> None:
        """A worker that is not notified can only detect the router's silence."""
        self._is_open = False
        if notifies_worker:
            super().close()
        self._world.later(_LINGER_S, self._stop_lingering)

    def _stop_lingering(self) -> None:
        # A frozen worker's kernel has already received the messages, so the worker reads them later.
        self._is_broken = self._is_broken or not self.worker.is_frozen

    def _hang_up(self) -> None:
        self._to_router.send(self._delay_s(), self._on_hang_up)

    def _on_hang_up(self) -> None:
        if self.client.link is self:
            self.client._disconnect("the engine closed its connection")

    def _carry(self, pipe: Pipe, deliver: Call) -> None:
        super()._carry(pipe, lambda: None if self._is_broken else deliver())

    def _delay_s(self) -> float:
        delay_s = super()._delay_s()
        if stall_s := self._world.hits("token link stalled", self.worker.host):
            self._world.expect_effects_for(delay_s := delay_s + stall_s)
        return delay_s
