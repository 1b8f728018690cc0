"""One client request on the router: what it has been given so far, and the attempt that carries it now."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ...common.api.backend import Listener, ServedModel
from ...common.protocol.engine import Resume, Submit
from ..routing.prefix_match import PrefixMatch
from ..workers.worker import Worker
from .batches import Batch

CRASHES_BEFORE_ISOLATION = 2
QUIET_S = 1.0  # without a `Status`, after which a worker may have ended unseen


class Placement(NamedTuple):
    decode_worker: Worker
    prefill_worker: Worker | None = None  # None if the answering worker reads the prompt itself
    is_local: bool = False  # it does so although there are pairs, because it lacks little of the prompt


@dataclass(eq=False, slots=True)
class Attempt:
    """Workers know it by names that no other attempt has, so a late event of another finds nothing."""

    decode_worker: Worker
    prefill_worker: Worker | None
    names: dict[int, str]  # by sample; samples share one, until they are resumed each by itself
    is_resumed: bool
    awaiting_first_token: set[str]  # only decode's token proves that the pages have arrived
    unexported: set[str]  # while there are any, it counts in the exporting worker's load
    proven_at: dict[int, int]  # by sample, the length at which earlier failures are forgiven
    pending_prompt_tokens: int  # its part of the backlog of the worker that reads the prompt

    def needs(self, worker: Worker) -> bool:
        return worker is self.decode_worker or (
            worker is self.prefill_worker and bool(self.awaiting_first_token)
        )

    def on_prefill_done(self, name: str) -> None:
        if name in self.unexported:
            self.unexported.remove(name)
            if self.prefill_worker and not self.unexported:
                self.prefill_worker.load -= 1
                self.on_prompt_computed()

    def on_prompt_computed(self) -> None:
        (self.prefill_worker or self.decode_worker).pending_prompt_tokens -= self.pending_prompt_tokens
        self.pending_prompt_tokens = 0


@dataclass(eq=False, slots=True)
class FailedAttempt:
    """A worker of a failed attempt, until it has said that it outlived every step of that attempt."""

    worker: Worker
    boot_id: str
    placement: int  # which attempt
    serial: int  # of the `Settle` that asks it
    is_loss: bool = False


@dataclass(eq=False, slots=True)
class RequestState:
    request: Submit
    listener: Listener
    outputs: dict[int, list[int]]  # of each sample that has not ended
    model: ServedModel  # that its prompt was made for, and from its first token on the one that gave that
    prefix_match: PrefixMatch
    batch: Batch | None = None
    attempt: Attempt | None = None  # None while it waits to be tried again
    num_attempts: int = 0
    placed_at: float = 0.0
    has_output: bool = False
    num_retries: int = 0  # attempts that failed; a refusal for a full queue is none
    waiting_since: float | None = None  # since when no worker could take it
    refused_by: set[Worker] = field(default_factory=set)
    # The rest counts since the request last got further.
    num_failures: int = 0
    free_failures: int = 0  # those of them that cost it no try
    failed_attempts: list[FailedAttempt] = field(default_factory=list)
    num_failed_handoffs: int = 0
    had_nan: bool = False
    excluded_workers: set[Worker] = field(default_factory=set)
    excluded_for_quarantine: set[Worker] = field(default_factory=set)
    first_quarantine_refusal_at: float | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.outputs)

    @property
    def pinned_batch(self) -> Batch | None:
        """The request's batch, if that decides which weights the request must use."""
        return self.batch if self.batch and self.batch.fingerprint is not None else None

    @property
    def is_later_prompt(self) -> bool:
        """Whether this is a prompt of a batch that was accepted with an earlier prompt."""
        return self.request.batch_age_s is not None

    @property
    def num_crashes(self) -> int:
        """One for an attempt at most, since a host may take both its workers."""
        return len({failed.placement for failed in self.failed_attempts if failed.is_loss})

    @property
    def may_crash_workers(self) -> bool:
        """It may be what kills workers."""
        return self.num_crashes >= CRASHES_BEFORE_ISOLATION

    @property
    def is_settled(self) -> bool:
        """No worker can die of it any more without that having been counted."""
        return all(failed.is_loss for failed in self.failed_attempts)

    def needs(self, worker: Worker) -> bool:
        if self.attempt:
            return self.attempt.needs(worker)
        return any(failed.worker is worker and not failed.is_loss for failed in self.failed_attempts)

    def on_worker_lost(self, worker: Worker) -> None:
        """Counts it if the request may be its cause. A replica that dies takes the others with it."""
        failed = next(
            (each for each in self.failed_attempts if each.worker is worker and not each.is_loss), None
        )
        if failed is None:
            return
        last = next((each.worker for each in reversed(self.failed_attempts) if each.is_loss), None)
        is_same_death = last and last is not worker and last.http == worker.http and last.problem
        was_already_gone = worker.status_at + QUIET_S < self.placed_at
        if worker.is_draining or is_same_death or was_already_gone:
            self.failed_attempts.remove(failed)
        else:
            failed.is_loss = True

    def on_worker_settled(self, worker: Worker, serial: int) -> None:
        """That undoes a loss too: one that answers in the same life was only frozen or cut off."""
        boot = worker, worker.info.boot_id
        self.failed_attempts = [
            t for t in self.failed_attempts if (t.worker, t.boot_id) != boot or t.serial > serial
        ]

    def on_quarantine_refusal(self, worker: Worker, now: float) -> None:
        """Records that a worker refused the request because the KV pages that it needs are in quarantine.

        A second refusal by one worker means that the request has run out of others to ask. Any of their
        pools may have recovered since, so the request asks each of them again.
        """
        if self.first_quarantine_refusal_at is None:
            self.first_quarantine_refusal_at = now
        if worker in self.excluded_for_quarantine:
            self.excluded_workers -= self.excluded_for_quarantine
            self.excluded_for_quarantine.clear()
        self.excluded_for_quarantine.add(worker)

    def reset_retries(self) -> None:
        self.num_failures = self.free_failures = self.num_failed_handoffs = 0
        self.had_nan = False
        self.failed_attempts.clear()
        self.excluded_workers.clear()
        self.excluded_for_quarantine.clear()
        self.first_quarantine_refusal_at = None

    def can_run_on(self, worker: Worker) -> bool:
        """One tokenizer and template made its prompt, and one set of weights is to give its answer."""
        model = worker.model
        if batch := self.pinned_batch:
            return self.adapter_is_in(model) and batch.can_run_on(worker)
        return self.adapter_is_in(model) and (
            model.fingerprint == self.model.fingerprint
            or (not self.has_output and model.has_same_text_handling(self.model))
        )

    def adapter_is_in(self, model: ServedModel) -> bool:
        """Under any name, so long as its contents are the same."""
        return self.request.adapter is None or self.request.adapter in model.adapters.values()

    def describe_weights(self) -> str:
        adapter = self.request.adapter
        names = " or ".join(repr(name) for name, digest in self.model.adapters.items() if digest == adapter)
        fingerprint = (self.pinned_batch or self.model).fingerprint
        return f"the model {fingerprint}" + (f" with the adapter {names} ({adapter})" if adapter else "")

    def fits_in(self, worker: Worker) -> bool:
        """With one more token. Until it is moved, a worker that it does not fit in refuses it itself."""
        if not self.num_retries:
            return True
        return len(self.request.prompt) + max(map(len, self.outputs.values())) < worker.info.context_length

    def outgrows(self, worker: Worker, output_length: int) -> bool:
        """Whether that fills the worker's context before the answer has reached its own limit."""
        room = worker.info.context_length - len(self.request.prompt)
        return output_length == room < self.request.sampling.max_new_tokens

    def submits(self, decode_worker: Worker) -> Iterator[tuple[list[int], Submit]]:
        """What the next attempt sends, each with the samples that it stands for."""
        request = self.request
        if not self.num_attempts:
            yield list(self.outputs), request
            return
        # Most answers stop long before their limit, which by default is all of their first worker's context.
        room = decode_worker.info.context_length - len(request.prompt)
        if self.num_retries and room < request.sampling.max_new_tokens:
            request = replace(request, sampling=replace(request.sampling, max_new_tokens=room))
        name = f"{request.request_id}/{self.num_attempts}"
        if not self.has_output:
            yield list(self.outputs), replace(request, request_id=name, attempt=self.num_retries)
            return
        for sample, output in self.outputs.items():
            rest = replace(request, prompt=request.prompt + output, resume=Resume(sample, len(output)))
            yield [sample], replace(rest, request_id=f"{name}/{sample}", attempt=self.num_retries)
