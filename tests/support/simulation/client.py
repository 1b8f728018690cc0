"""The client of one simulated request. It checks every event, and accepts only errors that have an excuse."""

from functools import partial

from twostroke.common.api.errors import ApiError
from twostroke.common.protocol.engine import Failure, Submit, TokenEvent
from twostroke.deploy.simulator.model import VOCAB_SIZE

from .images import context_of, has_broken_image
from .oracle import Oracle, Violation
from .router import CheckedRouter, History

# After this many lost workers, the router suspects the request of crashing them. This is the documented
# number, and is not imported, so that a change in the router is caught.
_LOSSES_OF_A_SUSPECT = 2


class Client:
    def __init__(
        self, router: CheckedRouter, request: Submit, may_fail: bool, nan_position: int | None = None
    ) -> None:
        """From `nan_position` on, the model gives NaN for the request's tokens."""
        self.router = router
        self.request = request
        self.is_open = False
        self._world = router.world
        self._may_fail = may_fail
        self._nan_position = nan_position
        self._oracle = Oracle(context_of(request), request.sampling, request.embed)
        self._is_invalid = max(request.prompt) >= VOCAB_SIZE or has_broken_image(request)
        self._history = History()
        self._events_until_cancel = -1

    def __str__(self) -> str:
        return self.request.request_id

    def submit(self) -> None:
        self._world.log(self, f"to {self.router}:", self.request)
        self.is_open = True
        self._world.num_open_requests += 1
        self.router.histories[self.request.request_id] = self._history
        try:
            self.router.dispatcher.submit(self.request, self._on_event)
        except ApiError as error:
            self._on_event(TokenEvent(str(self), 0, 0, None, failure=Failure(error.status, str(error))))

    def schedule_cancel(self) -> None:
        """Cancels either inside the event callback, as a stop string does, or at any time, as a user does."""
        random = self._world.random
        if random.random() < 0.4:
            self._events_until_cancel = random.randint(1, 4)
        else:
            delay_s = random.choice([3, 10, 100]) * random.random() * self._world.scenario.step_s
            sample = random.choice(list(self._oracle.positions))
            self.router.process.later(delay_s, partial(self._cancel, sample))

    def end(self, outcome: str) -> None:
        self._world.log(self, outcome)
        self.is_open = False
        self._oracle.positions.clear()
        self._world.num_open_requests -= 1
        self._world.stats.requests[outcome] += 1
        del self.router.histories[self.request.request_id]

    def _cancel(self, one_sample: int) -> None:
        """Cancels either that sample or the whole request."""
        sample = one_sample if self._world.random.random() < 0.6 else None
        self._world.log(self, "cancels sample", sample)
        self.router.dispatcher.cancel(self.request.request_id, sample)  # It must be harmless after the end.
        if not self.is_open or (sample is not None and self._oracle.positions.pop(sample, None) is None):
            return
        if sample is None or not self._oracle.positions:
            self.router.require_ended(self._history)
            self.end("cancelled")
        else:
            self.router.require_ended(self._history, sample)
            self._world.stats.effects["samples cancelled"] += 1

    def _on_event(self, event: TokenEvent) -> None:
        if event.request_id != self.request.request_id or (self._is_invalid and not event.failure):
            raise Violation(f"{self} should not have been given {event}")
        has_met_nan = (
            self._nan_position is not None and len(self.request.prompt) + event.position > self._nan_position
        )
        if has_met_nan and not event.failure:
            raise Violation(f"wrong token: {self} got a token instead of an error for NaN: {event}")
        self._oracle.check(event)
        self._events_until_cancel -= 1
        history = self._history
        if event.failure:
            if not self._is_excused(event.failure):
                facts = f"{len(history.attempts)} attempts and {history.num_lost_workers} lost workers"
                raise Violation(f"an error without an excuse: {self} got {event.failure} after {facts}")
            self.router.require_ended(history)
            self.end(f"error {event.failure.status}")
        elif not self._oracle.positions:
            self.end("answered after a move" if len(history.attempts) > 1 else "answered")
        elif self._events_until_cancel == 0:
            self._cancel(event.sample)

    def _is_excused(self, failure: Failure) -> bool:
        """Returns whether the documented rules allow this error after what has happened to the request."""
        if (status := failure.status) == 400:
            return self._nan_position is not None if failure.is_nan else self._is_invalid
        if not self._may_fail:
            return False
        if status < 500:
            return status == 429 and self.router.num_queue_full_refusals > 0 and not self._oracle.has_begun
        settings, history = self._world.scenario.router_settings, self._history
        role_by_url = {each.http: each.role for each in self.router.workers if not each.unavailable_reason}
        roles = list(role_by_url.values())
        usable = len(roles)
        if settings.disable_single_role_fallback:
            usable = min(roles.count("prefill"), roles.count("decode"))
        return (
            len(history.attempts) >= (1 if settings.disable_retries else settings.retry_max_retries)
            or history.num_lost_workers > _LOSSES_OF_A_SUSPECT
            or (status == 503 and usable <= (history.num_lost_workers == _LOSSES_OF_A_SUSPECT))
        )
