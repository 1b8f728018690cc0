"""Resolves a request's `model` to the workers that may serve it. The router and `--mini-lb` share this.

A served name is of one of two kinds. An explicit name was set with `--served-model-name`. Only workers of
that name ever answer for it, and the router remembers it after they have left. A default name is a worker's
model path. Workers with default names are taken to be versions of one model in a rollout, so they may pair
across paths, and they answer for a path whose own workers have left.

A `Scope` says which workers may serve a request. It is a served name, or None for all the workers with
default names. A group is a scope that shares no worker with another group: an explicit name, or None.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from ...common.api.errors import ApiError
from ...common.api.inputs.request import PLACEHOLDER_MODEL_NAMES
from ..workers.worker import Worker

Scope = str | None

_MAX_NAMES_SHOWN = 32


class ModelNames:
    """The served names that a router has seen, with their workers and their adapters."""

    def __init__(
        self, workers: Sequence[Worker], servable_fingerprints: Callable[[str], Collection[str]]
    ) -> None:
        """`servable_fingerprints` gives the weights that can answer for a name now, which may be none."""
        self._workers = workers
        self._servable_fingerprints = servable_fingerprints
        self._read_at: object = None  # the state of the workers that the tables below were built from
        self._adapters: dict[
            str, frozenset[str]
        ] = {}  # of every name ever seen, as its last workers had them
        self._explicit: set[str] = set()
        self._once_served: set[str] = set()  # default names
        self._served_now: set[str] = set()  # those of them that need no check until a worker changes
        self._listed: dict[str, list[Worker]] = {}
        self._groups: list[Scope] = []
        self._members: dict[Scope, list[Worker]] = {}
        self._has_several: bool | None = None

    def listed(self) -> list[str]:
        """The names that have workers, usable or not, in the order of the router's list of workers."""
        self._refresh()
        return list(self._listed)

    def groups(self) -> list[Scope]:
        """The groups that have workers, usable or not. A router that knows no worker has the group None."""
        self._refresh()
        return self._groups

    def group_of(self, name: Scope) -> Scope:
        self._refresh()
        return name if name in self._explicit else None

    def explicit_names(self) -> list[str]:
        """Every explicit name that was seen, whether or not it still has workers."""
        self._refresh()
        return sorted(self._explicit)

    def default_names(self) -> frozenset[str]:
        """Every default name that was seen, whether or not it still has workers."""
        self._refresh()
        return frozenset(self._adapters.keys() - self._explicit)

    def workers_of(self, scope: Scope) -> list[Worker]:
        """Includes the workers that have never answered, so that an error can say what is wrong with them.

        A path that has usable workers of only one role also gets the other role's workers with default
        names, because two hosts may keep the same weights at different paths.
        """
        self._refresh()
        if scope not in self._members:
            is_path = scope is not None and scope not in self._explicit
            roles = {each.role for each in self._listed.get(scope or "", ()) if not each.unavailable_reason}

            def belongs(worker: Worker) -> bool:
                if (served := worker.served) is None or served.name == scope:
                    return True
                if served.name in self._explicit:
                    return False
                return scope is None or (is_path and len(roles) == 1 and worker.role not in roles)

            self._members[scope] = list(filter(belongs, self._workers))
        return self._members[scope]

    def resolve(self, asked: str | None) -> Scope:
        """The scope of a request with that `model`. Raises a 400 or a 404 if the name settles none."""
        self._refresh()
        if asked in self._adapters:
            return self.current_scope(asked)
        if not asked or asked in PLACEHOLDER_MODEL_NAMES:
            if len(self._groups) > 1:
                message = f"this router serves several models, so `model` must name one of {self._shown()}"
                raise ApiError(400, message, "model")
            return self._groups[0]
        if owners := [name for name, adapters in self._adapters.items() if asked in adapters]:
            return self._scope_of_adapter(asked, owners)
        if bases := [name for name in self._adapters if asked.startswith(f"{name}:")]:
            return self.current_scope(max(bases, key=len))
        if self.has_several_models():
            message = f"there is no model or adapter {asked[:200]!r}; this router serves {self._shown()}"
            raise ApiError(404, message, "model")
        return self._groups[0]

    def current_scope(self, scope: Scope) -> Scope:
        """Hands a default name whose workers have left over to the other workers with default names."""
        self._refresh()
        if scope is None or scope in self._explicit or scope in self._served_now:
            return scope
        if self._servable_fingerprints(scope):
            self._once_served.add(scope)
            self._served_now.add(scope)
            return scope
        # The workers of a new path may still be starting, and the old weights must not answer for them.
        return None if scope in self._once_served or scope not in self._listed else scope

    def has_several_models(self) -> bool:
        """Each explicit name counts for ever. Two default names count while they serve different weights."""
        self._refresh()
        if self._has_several is None:
            paths = self.default_names()
            weights = set(filter(None, (frozenset(self._servable_fingerprints(path)) for path in paths)))
            self._has_several = len(self._explicit) + bool(paths) > 1 or any(
                one.isdisjoint(other) for one in weights for other in weights
            )
        return self._has_several

    def on_worker_change(self) -> None:
        """Records the names and which paths can be served, since workers may leave before a request comes."""
        for name in self.listed():
            if name not in self._once_served:
                self.current_scope(name)

    def about(self, scope: Scope, message: str) -> str:
        """Adds the model's name to a message about its workers, if the router has seen other names too."""
        self._refresh()
        if len(self._adapters) <= 1 or not (scope or self._explicit):
            return message
        model = "the models without --served-model-name" if scope is None else f"the model {scope!r}"
        return f"for {model}, {message}"

    def _scope_of_adapter(self, adapter: str, owners: list[str]) -> Scope:
        groups = set(map(self.group_of, owners))
        if len(groups) > 1:
            spellings = _quoted(f"{owner}:{adapter}" for owner in owners)
            message = f"several models have an adapter {adapter!r}, so `model` must be one of {spellings}"
            raise ApiError(400, message, "model")
        return self.current_scope(owners[0]) if len(owners) == 1 else None

    def _shown(self) -> str:
        return _quoted(self._listed) or "no model at present"

    def _refresh(self) -> None:
        if self._read_at == (state := (Worker.changes, len(self._workers))):
            return
        self._read_at, self._listed, self._members, self._has_several = state, {}, {}, None
        self._served_now.clear()
        adapters: dict[str, set[str]] = {}
        for worker in self._workers:
            if served := worker.served:
                self._listed.setdefault(served.name, []).append(worker)
                adapters.setdefault(served.name, set()).update(served.adapters)
                if served.is_explicit:
                    self._explicit.add(served.name)
        self._adapters |= {name: frozenset(names) for name, names in adapters.items()}
        groups = dict.fromkeys(map(self.group_of, self._listed or self._adapters))
        self._groups = list(groups) or [None]


def _quoted(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    shown[_MAX_NAMES_SHOWN:] = ["and more (see GET /v1/models)"] if shown[_MAX_NAMES_SHOWN:] else []
    return ", ".join(shown)
