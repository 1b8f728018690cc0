"""The router's state for one request: its tokens so far, its current attempt, and its failed attempts.

An attempt is one submission of the request to a prefill and a decode worker, or to one worker that runs both
phases. The router keeps every output token, so that a later attempt can resume where an earlier one stopped.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ...common.api.backend import Listener, ServedModel
from ...common.protocol.engine import Resume, Submit
from ..routing.prefix_match import PrefixMatch
from ..workers.worker import Worker
from .batches import Batch

CRASHES_BEFORE_ISOLATION = 2  # a request that was on this many lost workers may be what crashes them
QUIET_S = 1.0  # a worker that has sent no `Status` for this long may have died unnoticed


class Placement(NamedTuple):
    """The workers that were chosen for one attempt."""

    decode_worker: Worker  # generates the output; in a single-role fallback its role may be prefill
    prefill_worker: Worker | None = None  # is None if the decode worker prefills the prompt itself
    is_local: bool = False  # the decode worker prefills by choice, because few tokens are uncached there


@dataclass(eq=False, slots=True)
class Attempt:
    """One submission of a request to workers.

    The engines know an attempt by request ids that no other attempt has, so a late event of an earlier
    attempt matches nothing.
    """

    decode_worker: Worker
    prefill_worker: Worker | None
    engine_ids: dict[int, str]  # by sample; all samples share one id, unless each is resumed by itself
    is_resumed: bool
    # These ids have no token from the decode worker yet. Only such a token proves that the KV has arrived.
    awaiting_first_token: set[str]
    prefilling: set[str]  # while any id is here, the attempt counts towards the prefill worker's load
    clears_failures_at: dict[int, int]  # by sample, the output length at which earlier failures are cleared
    pending_prompt_tokens: int  # what the attempt adds to its prefilling worker's `pending_prompt_tokens`

    def needs(self, worker: Worker) -> bool:
        """Returns whether the attempt would fail if the worker were lost now."""
        is_prefill = worker is self.prefill_worker
        return worker is self.decode_worker or (is_prefill and bool(self.awaiting_first_token))

    def on_prefill_done(self, engine_id: str) -> None:
        """Records that the prefill worker has no more work for this id. Repeated calls are harmless."""
        if engine_id in self.prefilling:
            self.prefilling.remove(engine_id)
            if self.prefill_worker and not self.prefilling:
                self.prefill_worker.load -= 1
                self.on_prompt_computed()

    def on_prompt_computed(self) -> None:
        (self.prefill_worker or self.decode_worker).pending_prompt_tokens -= self.pending_prompt_tokens
        self.pending_prompt_tokens = 0


@dataclass(eq=False, slots=True)
class FailedAttempt:
    """One worker of a failed attempt, which may still crash in a step that it had launched for the request.

    The router sends the worker a `Settle` message, which asks it to report when those steps have ended. The
    record is dropped at that report, and is marked as a crash if the worker is lost first.
    """

    worker: Worker
    boot_id: str
    attempt_number: int
    settle_serial: int
    is_crash: bool = False


@dataclass(eq=False, slots=True)
class RequestState:
    """One prompt of a client's request, from its submission to its last token."""

    request: Submit
    listener: Listener
    outputs: dict[int, list[int]]  # the tokens of each unfinished sample
    # This is the model that the prompt was tokenised for, and after the first token the one that produced it.
    model: ServedModel
    prefix_match: PrefixMatch
    batch: Batch | None = None  # the other prompts of the same HTTP request; this is no scheduler batch
    attempt: Attempt | None = None  # is None while the request waits for a retry
    num_attempts: int = 0
    num_retries: int = 0  # counts failed attempts, but not refusals by a full queue
    placed_at: float = 0.0
    has_output: bool = False
    waiting_since: float | None = None  # is set while no worker can take the request
    refused_by: set[Worker] = field(default_factory=set)  # workers whose queue was full
    decode_needs_images: bool = False  # a decode worker has had to recompute them, so it now gets the files

    # `reset_retries` clears the remaining fields whenever the request has made progress.
    num_failures: int = 0
    num_free_failures: int = 0  # failures that do not count towards --retry-max-retries
    num_failed_handoffs: int = 0
    failed_attempts: list[FailedAttempt] = field(default_factory=list)
    had_nan: bool = False
    excluded_workers: set[Worker] = field(default_factory=set)  # are used only if no other worker is left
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
        """The number of attempts during which a worker was lost. Losing both workers of one counts once."""
        return len({failed.attempt_number for failed in self.failed_attempts if failed.is_crash})

    @property
    def may_crash_workers(self) -> bool:
        return self.num_crashes >= CRASHES_BEFORE_ISOLATION

    @property
    def is_settled(self) -> bool:
        """Whether every worker of the failed attempts has either confirmed that it survived, or been lost."""
        return all(failed.is_crash for failed in self.failed_attempts)

    def needs(self, worker: Worker) -> bool:
        """Returns whether losing the worker would fail the attempt, or be blamed on this request."""
        return self.attempt.needs(worker) if self.attempt else self._unsettled_on(worker) is not None

    def on_worker_lost(self, worker: Worker) -> None:
        """Counts the loss as a crash, if this request may have caused it."""
        if (failed := self._unsettled_on(worker)) is None:
            return
        # A replica that dies takes the other replicas of its worker with it, which is one crash.
        # If that replica has restarted since, its worker has now crashed a second time.
        last = next((each for each in reversed(self.failed_attempts) if each.is_crash), None)
        is_same_crash = (
            last
            and last.worker is not worker
            and last.worker.http == worker.http
            and last.worker.problem
            and last.worker.info.boot_id == last.boot_id
        )
        was_already_gone = worker.status_at + QUIET_S < self.placed_at
        if worker.is_draining or is_same_crash or was_already_gone:
            self.failed_attempts.remove(failed)
        else:
            failed.is_crash = True

    def on_worker_settled(self, worker: Worker, serial: int) -> None:
        """Handles a worker's answer to a `Settle`, by dropping the failed attempts that it has survived.

        This also undoes a crash: a worker that answers with the same boot id was only frozen or unreachable.
        """
        self.failed_attempts = [
            each
            for each in self.failed_attempts
            if each.worker is not worker or each.boot_id != worker.info.boot_id or each.settle_serial > serial
        ]

    def on_quarantine_refusal(self, worker: Worker, now: float) -> None:
        """Records that a worker refused the request because too much of its KV pool is in quarantine.

        Quarantined pages were reserved for earlier hand-offs that failed. The worker cannot reuse them while
        a late write could still land in them.

        A second refusal by one worker means that the request has run out of other workers to try. Any of
        their pools may have recovered since, so the request tries each of them again.
        """
        if self.first_quarantine_refusal_at is None:
            self.first_quarantine_refusal_at = now
        if worker in self.excluded_for_quarantine:
            self.excluded_workers -= self.excluded_for_quarantine
            self.excluded_for_quarantine.clear()
        self.excluded_for_quarantine.add(worker)

    def reset_retries(self) -> None:
        self.num_failures = self.num_free_failures = self.num_failed_handoffs = 0
        self.had_nan = False
        self.failed_attempts.clear()
        self.excluded_workers.clear()
        self.excluded_for_quarantine.clear()
        self.first_quarantine_refusal_at = None

    def can_run_on(self, worker: Worker) -> bool:
        """Returns whether the worker's model version may serve this request.

        One set of weights must produce the whole output. Before the first token, other weights will do if
        they have the tokenizer and chat template that made the prompt, and are in the same deterministic
        mode.
        """
        model = worker.model
        if not self.is_supported_by(model):
            return False
        if batch := self.pinned_batch:
            return batch.can_run_on(worker)
        is_same_mode = model.is_deterministic == self.model.is_deterministic
        may_switch = not self.has_output and is_same_mode and model.has_same_text_handling(self.model)
        return may_switch or model.fingerprint == self.model.fingerprint

    def is_supported_by(self, model: ServedModel) -> bool:
        """Returns whether the model has the request's LoRA adapter, and its image processor if it has images.

        An adapter's digest counts, not its name.
        """
        if self.request.images and model.images != self.model.images:
            return False
        return self.request.adapter is None or self.request.adapter in model.adapters.values()

    def describe_weights(self) -> str:
        """Names the weights and the adapter that the request must use, for an error message."""
        weights, adapter = f"the model {(self.pinned_batch or self.model).fingerprint}", self.request.adapter
        names = " or ".join(repr(name) for name, digest in self.model.adapters.items() if digest == adapter)
        weights = f"{weights} with the adapter {names} ({adapter})" if adapter else weights
        return f"{weights} on workers that take its images" if self.request.images else weights

    def fits_in(self, worker: Worker) -> bool:
        """Returns whether the worker's context holds the prompt, the output so far and one more token.

        A first attempt always fits, because the worker then refuses a request that is too long by itself.
        """
        if not self.num_retries:
            return True
        return len(self.request.prompt) + max(map(len, self.outputs.values())) < worker.info.context_length

    def outgrows(self, worker: Worker, output_length: int) -> bool:
        """Returns whether this output length fills the worker's context before `max_new_tokens` does."""
        available = worker.info.context_length - len(self.request.prompt)
        return output_length == available < self.request.sampling.max_new_tokens

    def submits(self, decode_worker: Worker) -> Iterator[tuple[list[int], Submit]]:
        """Yields the `Submit` messages of the next attempt, each with the samples that it carries.

        After the first token, each sample is resumed by itself, with its output appended to the prompt.
        """
        request = self.request
        if not self.num_attempts:
            yield list(self.outputs), request
            return
        # By default the token limit is the first worker's whole context, and most outputs stop long before
        # it. So a worker with a shorter context is still tried, with a lower limit.
        available = decode_worker.info.context_length - len(request.prompt)
        if self.num_retries and available < request.sampling.max_new_tokens:
            request = replace(request, sampling=replace(request.sampling, max_new_tokens=available))
        engine_id = f"{request.request_id}/{self.num_attempts}"
        if not self.has_output:
            yield list(self.outputs), replace(request, request_id=engine_id, attempt=self.num_retries)
            return
        for sample, output in self.outputs.items():
            resumed = replace(request, prompt=request.prompt + output, resume=Resume(sample, len(output)))
            yield [sample], replace(resumed, request_id=f"{engine_id}/{sample}", attempt=self.num_retries)

    def _unsettled_on(self, worker: Worker) -> FailedAttempt | None:
        return next((one for one in self.failed_attempts if one.worker is worker and not one.is_crash), None)
