"""The two sides of the hand-off, watched: which transitions they take, and what they still keep."""

from collections.abc import Sized
from enum import Enum

from ...common.protocol.engine import Failure
from ...decode.importer import Importer, _Import
from ...decode.peer import PrefillPeer
from ...prefill.exporter import Exporter, _Export
from ...transfer import receiver_states, sender_states
from ...transfer.protocol import Body, Done, Room
from .network import Node, reaches_the_living

TRANSITIONS: list[tuple[Enum, Enum]] = [*sender_states.TRANSITIONS, *receiver_states.TRANSITIONS]


class WatchedExporter(Exporter):
    node: Node

    def keeps(self, ticket: int, page: int) -> bool:
        return any(
            export.reserve and export.reserve.ticket == ticket and page in export.owned_pages()
            for export in self._exports.values()
        )

    def tables(self) -> dict[str, Sized]:
        connections = self.node.connections
        gone = [
            name
            for name in self._peers.known
            if not (name in connections and connections[name].node.is_alive)
        ]
        return {
            "rooms of exports": self._exports,
            "exports": [
                *self._by_request,
                *self._starting,
                *self._accounting.exports,
                *self._accounting._quarantine,
            ],
            "peers that have gone": [*gone, *self._peers._lost, *self._peers._resolving],
        }

    def _fire(self, export: _Export, event: sender_states.Event, failure: Failure | None = None) -> None:
        _note(self.node, export.room, (export.state, event), failure)
        super()._fire(export, event, failure)


class WatchedImporter(Importer):
    node: Node

    def keeps(self, ticket: int, page: int) -> bool:
        return any(
            entry.reserve and entry.reserve.ticket == ticket and page in entry.pages
            for entry in self._imports.values()
        )

    def tables(self) -> dict[str, Sized]:
        stale = [link for link in self._peers.values() if not reaches_the_living(link._connection)]
        return {
            "rooms of imports": self._imports,
            "imports": [
                *self._by_request,
                *self._queue,
                *self._accounting.reservations,
                *self._accounting._quarantine,
            ],
            "links that lead nowhere": stale,
        }

    def _receive(self, link: PrefillPeer, body: Body) -> None:
        if isinstance(body, Done) and body.room not in self._imports:  # an ended room is not kept
            _note(self.node, body.room, (receiver_states.State.ENDED, receiver_states.Event.DONE), None)
        super()._receive(link, body)

    def _fire(self, entry: _Import, event: receiver_states.Event, failure: Failure | None = None) -> None:
        _note(self.node, entry.room, (entry.state, event), failure)
        super()._fire(entry, event, failure)


def _note(node: Node, room: Room, transition: tuple[Enum, Enum], failure: Failure | None) -> None:
    node.world.tally.transitions.add(transition)
    if node.world.trace and transition in TRANSITIONS:
        node.world.note(node, room, *transition, failure)
