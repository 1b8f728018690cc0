"""Lets the streams that have news write, a few in each turn of the event loop."""

import asyncio
from collections import OrderedDict
from typing import Protocol

STREAMS_A_TURN = 32


class Stream(Protocol):
    def take_turn(self) -> None:
        """Neither blocks nor raises."""


class Turns:
    """A turn of the loop accepts one connection and reads one message from an engine, so turns must be short.

    A server that falls behind then reads on while streams wait, and catches up with several tokens a write.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[Stream, None] = OrderedDict()

    def line_up(self, stream: Stream) -> None:
        """First come, first served. A stream that is waiting already keeps its place."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._serve)
        self._waiting[stream] = None

    def _serve(self) -> None:
        for _ in range(min(STREAMS_A_TURN, len(self._waiting))):
            self._waiting.popitem(last=False)[0].take_turn()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._serve)
