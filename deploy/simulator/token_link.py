"""A router's client of one engine, over a stand-in for ZMQ on TCP: in order, but it may stall or break."""

from collections.abc import Callable
from functools import partial

from ...common.engine_client import EngineClient
from ...common.protocol.engine import (
    PING_INTERVAL_S,
    CacheNews,
    FromEngine,
    Status,
    ToEngine,
    decode_from_engine,
    decode_to_engine,
    encode,
)
from .timeline import Call, Pipe, Process
from .worker import SimulatedWorker

_LINGER_S = 1.0


class SimulatedClient(EngineClient):
    """Makes one connection, as `EngineClient.run` does. What it hears goes through the real code."""

    def connect(self, router: Process, worker: SimulatedWorker, name: str, closed: Call) -> None:
        self.worker = worker
        self.name = name.encode()
        self._world = worker.world
        self._router = router
        self._closed = closed
        self._boot_id = worker.boot_id
        self._up, self._down = Pipe(self._world, worker), Pipe(self._world, router)
        self._is_open = True
        self._is_broken = False  # what is on its way is then lost
        worker.socket.clients[self.name] = self._carry_down
        worker.on_kill.append(self._hang_up)
        self._beat()

    def send(self, message: ToEngine) -> None:
        if self._is_open:
            if self._world.trace:
                self._world.note(self.name.decode(), f"to {self.worker}:", message)
            self.then(partial(self.worker.take, self.name, decode_to_engine(encode(message))))

    def then(self, call: Call) -> None:
        """Calls it on the worker, once that has read all that was sent so far."""
        if self._is_open:
            self._up.send(self._delay_s(), partial(self._unless_broken, call))

    def reset(self) -> None:
        self._is_broken = True
        self._hang_up()
        self.close()

    def close(self, is_heard: bool = True) -> None:
        """If the worker does not hear of it, it has only the silence to go by."""
        self._is_open = False
        if is_heard:
            self._up.send(self._delay_s(), self._unlist)
        self._world.later(_LINGER_S, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._is_broken = self._is_broken or not self.worker.is_frozen  # whose kernel has taken it all

    def _unlist(self) -> None:
        self.worker.socket.clients.pop(self.name, None)

    def _hang_up(self) -> None:
        self._down.send(self._delay_s(), partial(self._lose, "the engine closed its connection"))

    def _delay_s(self) -> float:
        world = self._world
        delay_s = world.about(world.scenario.message_s)
        if world.spells and (stall_s := world.strikes("token link stalled", self.worker.host)):
            world.disturb(delay_s := delay_s + stall_s)
        return delay_s

    def _unless_broken(self, call: Callable[[], None]) -> None:
        if not self._is_broken:
            call()

    def _carry_down(self, message: FromEngine) -> None:
        if isinstance(message, CacheNews) and self._world.strikes("messages dropped", self.worker.host):
            return  # which ZMQ would not do, but the index must heal anyway
        if self._world.trace:
            shown = f"draining={message.draining}" if isinstance(message, Status) else message
            self._world.note(self.worker, f"to {self.name.decode()}:", shown)
        self._down.send(self._delay_s(), partial(self._take, decode_from_engine(encode(message))))

    def _take(self, message: FromEngine) -> None:
        if not (self._is_broken or self._lost.is_set()):
            super()._take(message)

    def _beat(self) -> None:
        if self._unanswered_pings * PING_INTERVAL_S >= self._silence_s:
            self._lose(f"the engine has been silent for {self._silence_s:g} s")
        elif not self._lost.is_set():
            self._unanswered_pings += 1
            self.send(self._ping())
            self._router.later(PING_INTERVAL_S, self._beat)

    def _lose(self, problem: str) -> None:
        if not self._lost.is_set():
            super()._lose(problem)
            self.close()
            self._closed()
