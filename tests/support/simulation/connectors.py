"""Watches a worker's exporter and importer: which transitions they take, and which pages they still hold."""

from collections.abc import Sized
from enum import Enum
from functools import partial

from twostroke.common.protocol.engine import Export, Import
from twostroke.deploy.worker.build_handoff import Handoff
from twostroke.transfer import receiver_states, sender_states
from twostroke.transfer.protocol import Done

TRANSITIONS: list[tuple[Enum, Enum]] = [*sender_states.TRANSITIONS, *receiver_states.TRANSITIONS]


class WatchedHandoff(Handoff):
    """Attaches a watcher to each connector that the real builder makes."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.watchers: list[_ExporterWatcher | _ImporterWatcher] = []

    def add_connector(self, role, done) -> None:
        """A first switch to decode needs a reply from every rank, so with several ranks it takes a while."""
        add, worker = partial(super().add_connector, role, done), self._sockets
        if role == "decode" and Import not in self.connectors and self._ranks.size > 1:
            worker.later(worker.world.jitter(worker.world.scenario.job_s), add)
        else:
            add()

    def _start_exporter(self) -> None:
        super()._start_exporter()
        self.watchers.append(_ExporterWatcher(self._sockets, self.connectors[Export]))

    def _start_importer(self, targets) -> None:
        super()._start_importer(targets)
        self.watchers.append(_ImporterWatcher(self._sockets, self.connectors[Import]))


class _Watcher:
    """Records every event that the connector's state machine is given."""

    def __init__(self, worker, connector) -> None:
        self._worker, self._connector = worker, connector
        fire = connector._fire

        def record_and_fire(entry, event, failure=None):
            self._record(entry.room, (entry.state, event), failure)
            fire(entry, event, failure)

        connector._fire = record_and_fire

    def _record(self, room, transition: tuple[Enum, Enum], failure=None) -> None:
        world = self._worker.world
        world.stats.transitions.add(transition)
        if world.trace and transition in TRANSITIONS:
            world.log(self._worker, room, *transition, failure)


class _ExporterWatcher(_Watcher):
    def holds_page(self, ticket: int, page: int) -> bool:
        return any(
            export.reserve and export.reserve.ticket == ticket and page in export.owned_pages()
            for export in self._connector._exports.values()
        )

    def leftovers(self) -> dict[str, Sized]:
        exporter, peers = self._connector, self._connector._peers
        alive = {name for name, connection in self._worker.connections.items() if connection.client.is_alive}
        return {
            "rooms of exports": exporter._exports,
            "exports": [*exporter._by_request, *exporter._starting, *exporter._accounting.exports],
            "peers that have gone": [*(set(peers.known) - alive), *peers._lost, *peers._resolving],
        }


class _ImporterWatcher(_Watcher):
    def __init__(self, worker, importer) -> None:
        super().__init__(worker, importer)
        receive = importer._receive

        def record_and_receive(link, body):
            if isinstance(body, Done) and body.room not in importer._imports:  # Ended rooms are not kept.
                self._record(body.room, (receiver_states.State.ENDED, receiver_states.Event.DONE))
            receive(link, body)

        importer._receive = record_and_receive

    def holds_page(self, ticket: int, page: int) -> bool:
        return any(
            entry.reserve and entry.reserve.ticket == ticket and page in entry.pages
            for entry in self._connector._imports.values()
        )

    def leftovers(self) -> dict[str, Sized]:
        importer = self._connector
        connections = [link._connection for link in importer._peers.values()]
        return {
            "rooms of imports": importer._imports,
            "imports": [*importer._by_request, *importer._queue, *importer._accounting.reservations],
            "links to dead workers": [each for each in connections if not (each and each.server.is_alive)],
        }
