"""Keeps all prompts of a batch request on one version of the weights, and keeps that version's workers up.

The API submits a large batch a window at a time, so a rollout can begin while prompts are still to come.
Those prompts belong to a request that was already accepted. They may therefore use draining, leaving and
cordoned workers, and the router asks such workers to stay until the last prompt has been placed.
"""

from collections.abc import Sequence

from ...common.api.backend import ServedModel
from ...common.protocol.engine import Submit
from ..routing.pairing import pairing_key
from ..workers.worker import Worker


class Batch:
    """The state that the prompts of one batch request share.

    The first attempt pins the batch to its worker's weights. If every attempt ends before any token has come,
    the pin is dropped, so the whole batch can move to other weights just as a single request can.
    """

    def __init__(self, requests: Sequence[Submit], model: ServedModel) -> None:
        self.scope = model.scope
        self.fingerprint: str | None = None  # of the pinned weights
        self.has_output = False
        self.unplaced = {request.request_id for request in requests}
        self._adapters = {request.adapter for request in requests}
        self._context_length = max(len(each.prompt) + each.sampling.max_new_tokens for each in requests)
        self._num_attempts = 0

    def on_attempt_start(self, worker: Worker) -> None:
        self.fingerprint = worker.model.fingerprint
        self._num_attempts += 1

    def on_attempt_end(self) -> None:
        self._num_attempts -= 1
        if not (self._num_attempts or self.has_output):
            self.fingerprint = None

    def can_run_on(self, worker: Worker) -> bool:
        """Returns whether the worker has the pinned weights and, if it decodes, a long enough context."""
        return worker.model.fingerprint == self.fingerprint and (
            worker.role == "prefill" or worker.model.context_length >= self._context_length
        )

    def needs(self, worker: Worker, workers: Sequence[Worker]) -> bool:
        """Returns whether the batch can use the worker, and none that takes new requests could replace it."""
        if worker.problem or not self.can_run_on(worker):
            return False
        adapters = self._adapters.intersection(worker.model.adapters.values())
        return not any(
            (other.role, pairing_key(other)) == (worker.role, pairing_key(worker))
            and self.can_run_on(other)
            and adapters.issubset(other.model.adapters.values())
            for other in workers
            if other is not worker and not other.unavailable_reason
        )


class OpenBatches:
    """The batches that have prompts which were neither placed nor cancelled yet."""

    def __init__(self) -> None:
        self.batches: set[Batch] = set()
        self.by_request_id: dict[str, Batch] = {}

    def add(self, batch: Batch) -> None:
        self.batches.add(batch)
        self.by_request_id |= dict.fromkeys(batch.unplaced, batch)

    def discard_prompt(self, request_id: str) -> None:
        """Records that a batch's prompt was placed or cancelled. Any other request id is ignored."""
        if batch := self.by_request_id.pop(request_id, None):
            batch.unplaced.remove(request_id)
            if not batch.unplaced:
                self.batches.remove(batch)
