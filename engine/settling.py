"""Tells a client when the steps have ended that were launched before its `Settle`."""

from collections import deque

from .scheduler.batch import Step
from .scheduler.scheduler import Scheduler


class Settling:
    def __init__(self, scheduler: Scheduler) -> None:
        self.asked: deque[tuple[bytes, int, tuple[Step, ...]]] = deque()  # client, serial, awaited steps
        self._scheduler = scheduler

    def ask(self, client: bytes, serial: int) -> None:
        self.asked.append((client, serial, self._scheduler.steps_in_flight))

    def take_answers(self) -> dict[bytes, int]:
        """Each client's last serial that is due, which stands for those before it."""
        answers, in_flight = {}, set(self._scheduler.steps_in_flight)
        while self.asked and in_flight.isdisjoint(self.asked[0][2]):
            client, serial, _ = self.asked.popleft()
            answers[client] = serial
        return answers
