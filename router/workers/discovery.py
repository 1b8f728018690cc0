"""Makes workers of Kubernetes pods."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import get_args

from ...common.net.address import Address
from ...common.net.http_client import Origin
from ...common.protocol.registration import WorkerRole
from .kubernetes import Pod, PodWatch
from .registration import MAX_WORKERS
from .registry import Registry
from .worker import Worker

BOOTSTRAP_PORT_ANNOTATION = "sglang.ai/bootstrap-port"

log = logging.getLogger(__name__)


def with_discovery(registry: Registry) -> Callable[[], Coroutine[None, None, None]]:
    """What runs the registry. Raises `SetupError` if the settings ask for pods that cannot be watched."""
    return _Discovery(registry).run if registry.settings.discovery.service_discovery else registry.run


@dataclass(frozen=True)
class _Found:
    http: Origin
    bootstrap_port: str | None  # as the annotation has it


class _Discovery:
    """A pod joins when it is first ready, and leaves when it begins to terminate.

    In between, the registry judges its health: Kubernetes also calls a pod unready whose node has only lost
    the control plane. Only a change of a pod changes the list, so what an admin did to a worker stays.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._settings = registry.settings.discovery
        self._watch = PodWatch(self._settings.service_discovery_namespace)
        self._joined: dict[tuple[WorkerRole, str], _Found] = {}  # by the pod's uid

    async def run(self) -> None:
        async with self._watch.connected(), asyncio.TaskGroup() as tasks:
            tasks.create_task(self._registry.run())
            for role in get_args(WorkerRole):
                if labels := self._settings.labels_of(role):
                    takers = (functools.partial(take, role) for take in (self._take_all, self._take))
                    tasks.create_task(self._watch.follow(",".join(sorted(labels)), *takers))

    def _take_all(self, role: WorkerRole, pods: Iterable[Pod]) -> None:
        gone = {key for key in self._joined if key[0] == role}
        for pod in pods:
            gone.discard((role, pod.metadata.uid))
            self._take(role, pod, False)
        for key in gone:
            self._leave(key)

    def _take(self, role: WorkerRole, pod: Pod, is_deleted: bool) -> None:
        key, found = (role, pod.metadata.uid), None if is_deleted else self._find(role, pod)
        if key in self._joined and self._joined[key] != found:
            self._leave(key)
        if key in self._joined or not found or not pod.is_ready:
            return
        if len(self._joined) >= MAX_WORKERS:
            log.warning("%s is left out: the router has its limit of %d workers", pod, MAX_WORKERS)
            return
        if any((other, pod.metadata.uid) in self._joined for other in get_args(WorkerRole)):
            log.warning("%s matches both --prefill-selector and --decode-selector", pod)
        self._joined[key] = found
        log.info("%s is at %s", pod, found.http)
        self._registry.add(Worker(role, found.http, _parse_port(found.bootstrap_port, pod)))

    def _find(self, role: WorkerRole, pod: Pod) -> _Found | None:
        if pod.is_ending or not pod.status.ip:
            return None
        address = Address(pod.status.ip, self._settings.service_discovery_port)
        port = pod.metadata.annotations.get(BOOTSTRAP_PORT_ANNOTATION) if role == "prefill" else None
        return _Found(Origin.parse(address.url, str(pod)), port)

    def _leave(self, key: tuple[WorkerRole, str]) -> None:
        http = self._joined.pop(key).http
        # A pod's end may be reported after another has come to have its address.
        if all(found.http != http for found in self._joined.values()):
            self._registry.remove(http)


def _parse_port(text: str | None, pod: Pod) -> int | None:
    if text is None:
        return None
    if text.isascii() and text.isdigit() and len(text) <= 5 and 1 <= int(text) <= 65535:
        return int(text)
    log.warning(
        "%s has %s: %r, which is no port; the worker is asked for its own",
        pod,
        BOOTSTRAP_PORT_ANNOTATION,
        text[:20],
    )
    return None
