"""Resolves a request's `model` field to the workers that may serve it. The router and `--mini-lb` share this.

A served name is explicit or default. An explicit name was set with `--served-model-name`. Only workers with
that name ever answer for it, and the router remembers it after they have left. A default name is a worker's
model path. Workers with default names are treated as versions of one model in a rollout: they may pair across
paths, and they answer for a path whose own workers have left.

A `Scope` says which workers may serve a request. It is a served name, or None for all workers with default
names. A group is a scope that shares no worker with another group, so it is an explicit name or None.
"""

from collections.abc import Callable, Collection, Sequence

from ...common.api.errors import ApiError
from ...common.api.inputs.request import PLACEHOLDER_MODEL_NAMES, quoted_names
from ..workers.worker import Worker

Scope = str | None


class ModelNames:
    """The served names that a router has seen, with their workers and their adapters."""

    def __init__(
        self, workers: Sequence[Worker], servable_fingerprints: Callable[[str], Collection[str]]
    ) -> None:
        """`servable_fingerprints` returns the fingerprints of the weights that can serve a name right now."""
        self._workers = workers
        self._servable_fingerprints = servable_fingerprints
        self._built_from: object = None  # the state of the workers that the tables below were built from
        # This has every name ever seen, with the adapters that its last workers had.
        self._adapters: dict[str, frozenset[str]] = {}
        self._explicit: set[str] = set()
        self._once_served: set[str] = set()  # default names that could be served at some time
        self._served_now: set[str] = set()  # those that are known to be servable until a worker changes
        self._listed: dict[str, list[Worker]] = {}
        self._groups: list[Scope] = []
        self._members: dict[Scope, list[Worker]] = {}
        self._has_several: bool | None = None

    def listed(self) -> list[str]:
        """Returns the names that have workers, usable or not, in the order of the router's worker list."""
        self._refresh()
        return list(self._listed)

    def groups(self) -> list[Scope]:
        """Returns the groups that have workers, usable or not.

        With no worker at all, the only group is None.
        """
        self._refresh()
        return self._groups

    def group_of(self, name: Scope) -> Scope:
        self._refresh()
        return name if name in self._explicit else None

    def explicit_names(self) -> list[str]:
        """Returns every explicit name that was ever seen, whether or not it still has workers."""
        self._refresh()
        return sorted(self._explicit)

    def default_names(self) -> frozenset[str]:
        """Returns every default name that was ever seen, whether or not it still has workers."""
        self._refresh()
        return frozenset(self._adapters.keys() - self._explicit)

    def workers_of(self, scope: Scope) -> list[Worker]:
        """Returns the workers that may serve a scope, usable or not.

        Workers that have never answered are included, so that an error can say what is wrong with them. A
        path with usable workers of only one role also gets the other role's workers with default names,
        because two hosts may keep the same weights at different paths.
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
        """Returns the scope for a request's `model` field.

        Raises a 400 or a 404 if it selects no single model.
        """
        self._refresh()
        if asked in self._adapters:
            return self.current_scope(asked)
        if not asked or asked in PLACEHOLDER_MODEL_NAMES:
            if len(self._groups) > 1:
                message = (
                    f"this router serves several models, so `model` must name one of {self._names_text()}"
                )
                raise ApiError(400, message, "model")
            return self._groups[0]
        if owners := [name for name, adapters in self._adapters.items() if asked in adapters]:
            return self._scope_of_adapter(asked, owners)
        if bases := [name for name in self._adapters if asked.startswith(f"{name}:")]:
            return self.current_scope(max(bases, key=len))
        if self.has_several_models():
            message = f"there is no model or adapter {asked[:200]!r}; this router serves {self._names_text()}"
            raise ApiError(404, message, "model")
        return self._groups[0]

    def current_scope(self, scope: Scope) -> Scope:
        """Returns the scope itself, or None for a default name whose own workers have left."""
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
        """Returns whether the router serves more than one model.

        Each explicit name counts for ever. Two default names count as two models while they serve different
        weights.
        """
        self._refresh()
        if self._has_several is None:
            paths = self.default_names()
            weights = set(filter(None, (frozenset(self._servable_fingerprints(path)) for path in paths)))
            self._has_several = len(self._explicit) + bool(paths) > 1 or any(
                one.isdisjoint(other) for one in weights for other in weights
            )
        return self._has_several

    def on_worker_change(self) -> None:
        """Records which names can be served now, since their workers may leave before any request arrives."""
        for name in self.listed():
            if name not in self._once_served:
                self.current_scope(name)

    def with_model_name(self, scope: Scope, message: str) -> str:
        """Prefixes an error message with the model's name, if the router has seen other names too."""
        self._refresh()
        if len(self._adapters) <= 1 or not (scope or self._explicit):
            return message
        model = "the models without --served-model-name" if scope is None else f"the model {scope!r}"
        return f"for {model}, {message}"

    def _scope_of_adapter(self, adapter: str, owners: list[str]) -> Scope:
        groups = set(map(self.group_of, owners))
        if len(groups) > 1:
            spellings = quoted_names(f"{owner}:{adapter}" for owner in owners)
            message = f"several models have an adapter {adapter!r}, so `model` must be one of {spellings}"
            raise ApiError(400, message, "model")
        return self.current_scope(owners[0]) if len(owners) == 1 else None

    def _names_text(self) -> str:
        return quoted_names(self._listed) or "no model at present"

    def _refresh(self) -> None:
        """Rebuilds the tables if any worker has changed since the last call."""
        if self._built_from == (state := (Worker.changes, len(self._workers))):
            return
        self._built_from, self._listed, self._members, self._has_several = state, {}, {}, None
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


def combined_degradation(
    scopes: Sequence[Scope], degradation_of: Callable[[Scope], str | None]
) -> str | None:
    """Joins the reasons why models are degraded or unavailable. Raises a 503 if all are unavailable."""
    causes, num_outages = [], 0
    for scope in scopes:
        try:
            if cause := degradation_of(scope):
                causes.append(cause)
        except ApiError as error:
            causes.append(str(error))
            num_outages += 1
    if num_outages == len(scopes):
        raise ApiError(503, "; ".join(causes))
    return "; ".join(causes) or None
