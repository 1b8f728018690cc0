"""From a client's message to a request, and the reasons for which an engine cannot take one.

The requests that an engine's clients have submitted, from their arrival until their last event.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from ..common.config.server import WorkerSettings
from ..common.protocol.engine import MAX_PROMPT_LOGPROBS, Export, Failure, Submit, TokenEvent
from .handoff import KvConnector
from .request import Request, RequestTiming, sampling_of
from .sampling.grammar import Grammars
from .scheduler.config import SchedulerConfig
from .scheduler.scheduler import Scheduler


def build_request(submit: Submit, client: bytes, eos_token_ids: frozenset[int]) -> Request:
    sampling, sample, resumed = submit.sampling, 0, 0
    if submit.resume:
        sample, resumed = submit.resume.sample, submit.resume.output_length
        scoring = sampling.scoring and replace(sampling.scoring, prompt_from=None)
        sampling = replace(sampling_of(sampling, sample), scoring=scoring)
    if isinstance(submit.handoff, Export) or submit.embed:
        sampling = replace(sampling, max_new_tokens=resumed + 1)
    # Nothing can follow the end of a match.
    if sampling.grammar is not None and not eos_token_ids <= sampling.stop_token_ids:
        sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | eos_token_ids)
    return Request(
        submit.request_id,
        submit.prompt,
        sampling,
        client,
        submit.attempt,
        submit.embed,
        sample,
        submit.priority,
        resumed,
        rid=submit.rid,
        timing=RequestTiming(submit.trace),
        is_paced=submit.paced,
        hash_seed=submit.hash_seed,
        adapter=submit.adapter,
    )


def validate_request(
    submit: Submit, request: Request, vocab_size: int, limits: SchedulerConfig
) -> Failure | None:
    if submit.omits_shared_fields:
        return Failure(503, "the worker lost touch with the request's sender, and has forgotten its batch")
    reason = _unknown_token(submit, vocab_size) or _excess(request, vocab_size, limits.context_length)
    if submit.adapter is not None and submit.adapter not in limits.adapters:
        reason = f"this worker has no adapter with the digest {submit.adapter!r}"
    sampling, has_grammar = submit.sampling, submit.sampling.grammar is not None
    if submit.embed and (submit.handoff or sampling.samples > 1 or sampling.scoring or has_grammar):
        reason = "an embedding takes no hand-off, samples, logprobs or grammar"
    if (resume := submit.resume) and (
        submit.embed
        or resume.sample >= sampling.samples
        or resume.output_length >= min(len(submit.prompt), sampling.max_new_tokens)
    ):
        reason = f"the request has no sample {resume.sample} to resume after {resume.output_length} tokens"
    return Failure(400, reason) if reason else None


def _unknown_token(submit: Submit, vocab_size: int) -> str | None:
    sampling = submit.sampling
    named = {
        "the prompt": submit.prompt,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": [token for token, _ in sampling.logit_bias],
        "the tokens to score": sampling.scoring.token_ids if sampling.scoring else (),
    }
    for name, tokens in named.items():
        if (token := max(tokens, default=0)) >= vocab_size:
            return f"the token id {token} is outside the vocabulary of {vocab_size}, in {name}"
    return None


def _excess(request: Request, vocab_size: int, limit: int) -> str | None:
    sampling, prompt = request.sampling, request.output_start
    wanted = 0 if request.embed else sampling.max_new_tokens
    if prompt + wanted > limit:
        return f"{prompt} prompt and {wanted} new tokens exceed this worker's limit of {limit}"
    if sampling.min_new_tokens and len(sampling.stop_token_ids) == vocab_size:
        return f"all {vocab_size} tokens are stop tokens, so min_new_tokens leaves none to sample"
    if sampling.scoring is not None:
        scored, each = request.prompt_length - request.next_scored, sampling.scoring.values
        if scored * each > MAX_PROMPT_LOGPROBS:
            return (
                f"{each} logprobs for each of {scored} prompt tokens exceed the limit of "
                f"{MAX_PROMPT_LOGPROBS}; ask for fewer, or start later in the prompt"
            )
    return None


class OpenRequests:
    def __init__(
        self,
        scheduler: Scheduler,
        sides: Mapping[type, KvConnector],
        grammars: Grammars,
        settings: WorkerSettings,
        boot_id: str,
        vocab_size: int,
    ) -> None:
        self.live: dict[tuple[bytes, str], Request] = {}  # by client and id
        self._scheduler = scheduler
        self._sides = sides
        self._grammars = grammars
        self._settings = settings
        self._boot_id = boot_id
        self._vocab_size = vocab_size
        self._sampled: list[Request] = []  # those with several samples, and some that had
        scheduler.nan_guard.report_failure = self._report_nan_failure

    def submit(self, client: bytes, submit: Submit) -> None:
        request = build_request(submit, client, self._grammars.eos_token_ids)
        failure = validate_request(submit, request, self._vocab_size, self._scheduler.config)
        failure = failure or self._overflow(submit, request)
        if self.live.setdefault((client, submit.request_id), request) is not request:
            failure = Failure(409, f"the request id {submit.request_id!r} is in use")
        elif len(request.samples) > 1:
            self._sampled.append(request)
        if failure is None and request.sampling.grammar is not None:
            self._grammars.constrain(request, partial(self._end, request))
        if submit.handoff is None:
            self._scheduler.add(request)
        elif side := self._sides.get(type(submit.handoff)):
            side.submit(request, submit.handoff)  # even if it must fail, so that the peer is told why
        else:
            mode, kind = self._settings.disaggregation_mode, type(submit.handoff).__name__.lower()
            failure = Failure(503, f"a worker with --disaggregation-mode {mode} cannot {kind} KV pages")
        if failure is not None:
            self._end(request, failure)

    def cancel(self, key: tuple[bytes, str], sample: int | None) -> None:
        if request := self.live.get(key):
            if sample is not None:
                self._scheduler.end_sample(request, sample)
            if sample is None or not request.samples:
                self._end(self.live.pop(key), None)

    def drop(self, client: bytes) -> None:
        """The failure reaches a client that was only frozen, which would otherwise wait for ever."""
        for key in [key for key in self.live if key[0] == client]:
            self._end(self.live.pop(key), Failure(503, "the worker lost touch with the request's sender"))

    def take_events(self) -> dict[bytes, list[TokenEvent]]:
        """Empties the scheduler's outbox, by client."""
        batches: dict[bytes, list[TokenEvent]] = defaultdict(list)
        for request, event in self._scheduler.outbox:
            batches[request.client].append(event)
            if not request.samples:
                key = request.client, request.request_id
                if key in self.live and self.live[key].samples is request.samples:
                    del self.live[key]
        self._scheduler.outbox.clear()
        return batches

    def count_queued(self) -> int:
        """Each sample counts. It runs for every arrival, so it does not walk the queue."""
        self._sampled = [request for request in self._sampled if len(request.samples) > 1]
        told = {(request.client, request.request_id) for request, _ in self._scheduler.outbox}
        ended = sum(key in self.live and not self.live[key].samples for key in told)
        samples = len(self.live) - ended + sum(len(request.samples) - 1 for request in self._sampled)
        return max(0, samples - len(self._scheduler.running))

    def _overflow(self, submit: Submit, request: Request) -> Failure | None:
        """An empty queue takes any one request, however many samples it has."""
        if submit.attempt or submit.batch_age_s is not None:  # it was admitted before
            return None
        queued, limit = self.count_queued(), self._settings.engine.max_queued_requests
        if queued and queued + len(request.samples) > limit:
            return Failure(429, f"this worker's queue is full, at {limit} requests; try again later")
        return None

    def _report_nan_failure(self, request: Request, failure: Failure) -> None:
        """The scheduler has already stopped the request. Its client and its hand-off peer now hear why."""
        self._scheduler.report_failure(request, replace(failure, source=self._boot_id))
        self._end(request, failure)

    def _end(self, request: Request, failure: Failure | None) -> None:
        failure = failure and replace(failure, source=self._boot_id)
        self._scheduler.abort(request, failure)
        for side in self._sides.values():
            side.cancel(request, failure)
