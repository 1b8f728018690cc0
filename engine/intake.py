"""Turns `Submit` messages into requests, validates them, and tracks them until their last event.

`EngineLoop` calls `OpenRequests`, which gives each request to the scheduler, or to a `KvConnector` (the
`Exporter` or the `Importer`) if it has a hand-off.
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
from .scheduler.images import check_images
from .scheduler.scheduler import Scheduler


def build_request(submit: Submit, client: bytes, eos_token_ids: frozenset[int]) -> Request:
    """Builds the engine's request. An export or an embedding stops after one token."""
    sampling, sample, resumed = submit.sampling, 0, 0
    if submit.resume:
        sample, resumed = submit.resume.sample, submit.resume.output_length
        scoring = sampling.scoring and replace(sampling.scoring, prompt_from=None)
        sampling = replace(sampling_of(sampling, sample), scoring=scoring)
    if isinstance(submit.handoff, Export) or submit.embed:
        sampling = replace(sampling, max_new_tokens=resumed + 1)
    # A complete match of the grammar allows only EOS, so EOS must stop the request.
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
        is_itl_limited=submit.paced,
        hash_seed=submit.hash_seed,
        adapter=submit.adapter,
        images=submit.images,
    )


def validate_request(
    submit: Submit, request: Request, vocab_size: int, config: SchedulerConfig
) -> Failure | None:
    """Returns the failure to report if this worker cannot serve the request, and otherwise None."""
    if submit.omits_shared_fields:
        return Failure(
            503,
            "the worker lost touch with the request's sender, and no longer has the sampling parameters that "
            "the request shares with its batch; send the request again",
        )
    reason = _check_token_ids(submit, vocab_size) or _check_limits(request, vocab_size, config.context_length)
    if request.images:
        reason = reason or check_images(request, config.images)
    if submit.adapter is not None and submit.adapter not in config.adapters:
        reason = (
            f"this worker has no adapter with the digest {submit.adapter!r}; "
            "start every worker with the same --lora-paths"
        )
    sampling, has_grammar = submit.sampling, submit.sampling.grammar is not None
    if submit.embed and (submit.handoff or sampling.samples > 1 or sampling.scoring or has_grammar):
        reason = "an embedding takes no hand-off, samples, logprobs or grammar"
    if not (config.has_lm_head or submit.embed or submit.is_probe):
        reason = (
            "this model cannot generate or score tokens, because its checkpoint has no LM head "
            "(lm_head.weight) and does not tie it to the embedding; use /v1/embeddings"
        )
    if (resume := submit.resume) and (
        submit.embed
        or resume.sample >= sampling.samples
        or resume.output_length >= min(len(submit.prompt), sampling.max_new_tokens)
    ):
        reason = f"the request has no sample {resume.sample} to resume after {resume.output_length} tokens"
    return Failure(400, reason) if reason else None


def _check_token_ids(submit: Submit, vocab_size: int) -> str | None:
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


def _check_limits(request: Request, vocab_size: int, limit: int) -> str | None:
    sampling, prompt = request.sampling, request.output_start
    wanted = 0 if request.embed else sampling.max_new_tokens
    if prompt + wanted > limit:
        cause = "the prompt is too long: " if prompt >= limit else ""  # agents compact on these words
        return f"{cause}{prompt} prompt and {wanted} new tokens exceed this worker's limit of {limit}"
    if sampling.min_new_tokens and len(sampling.stop_token_ids) == vocab_size:
        return f"all {vocab_size} tokens are stop tokens, so min_new_tokens leaves none to sample"
    if sampling.scoring is not None:
        scored, per_token = request.prompt_length - request.next_scored, sampling.scoring.values
        if scored * per_token > MAX_PROMPT_LOGPROBS:
            return (
                f"{per_token} logprobs for each of {scored} prompt tokens exceed the limit of "
                f"{MAX_PROMPT_LOGPROBS}; ask for fewer, or start later in the prompt"
            )
    return None


class OpenRequests:
    """The requests that clients have submitted to this engine, and that have not finished."""

    def __init__(
        self,
        scheduler: Scheduler,
        connectors: Mapping[type, KvConnector],
        grammars: Grammars,
        settings: WorkerSettings,
        boot_id: str,
        vocab_size: int,
    ) -> None:
        self.live: dict[tuple[bytes, str], Request] = {}  # by client and request id
        self._scheduler = scheduler
        self._connectors = connectors
        self._grammars = grammars
        self._settings = settings
        self._boot_id = boot_id
        self._vocab_size = vocab_size
        self._multi_sample: list[Request] = []  # those with several samples; pruned by `count_queued`
        scheduler.nan_guard.report_failure = self._on_stopped
        if scheduler.images:
            scheduler.images.report_failure = self._on_stopped

    def submit(self, client: bytes, submit: Submit) -> None:
        request = build_request(submit, client, self._grammars.eos_token_ids)
        failure = validate_request(submit, request, self._vocab_size, self._scheduler.config)
        failure = failure or self._check_queue_limit(submit, request)
        if self.live.setdefault((client, submit.request_id), request) is not request:
            failure = Failure(409, f"the request id {submit.request_id!r} is in use")
        elif len(request.samples) > 1:
            self._multi_sample.append(request)
        if failure is None and request.sampling.grammar is not None:
            self._grammars.constrain(request, partial(self._end, request))
        if submit.handoff is None:
            self._scheduler.add(request)
        elif connector := self._connectors.get(type(submit.handoff)):
            connector.submit(request, submit.handoff)  # even if it is invalid, so the peer learns why
        else:
            mode, kind = self._settings.disaggregation_mode, type(submit.handoff).__name__.lower()
            failure = Failure(503, f"a worker with --disaggregation-mode {mode} cannot {kind} KV pages")
        if failure is not None:
            self._end(request, failure)

    def cancel(self, key: tuple[bytes, str], sample: int | None) -> None:
        """Cancels one sample of a request, or the whole request if `sample` is None."""
        if request := self.live.get(key):
            if sample is not None:
                self._scheduler.end_sample(request, sample)
            if sample is None or not request.samples:
                self._end(self.live.pop(key), None)

    def drop_client(self, client: bytes) -> None:
        """Fails each of a client's requests with a 503, which it will read if it was only paused."""
        for key in [key for key in self.live if key[0] == client]:
            self._end(self.live.pop(key), Failure(503, "the worker lost touch with the request's sender"))

    def pop_events(self) -> dict[bytes, list[TokenEvent]]:
        """Empties the scheduler's outbox, and returns its events by client."""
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
        """Counts the samples that are not running. It runs for every arrival, so it walks no queue."""
        self._multi_sample = [request for request in self._multi_sample if len(request.samples) > 1]
        in_outbox = {(request.client, request.request_id) for request, _ in self._scheduler.outbox}
        ended = sum(key in self.live and not self.live[key].samples for key in in_outbox)
        samples = len(self.live) - ended + sum(len(request.samples) - 1 for request in self._multi_sample)
        return max(0, samples - len(self._scheduler.running))

    def _check_queue_limit(self, submit: Submit, request: Request) -> Failure | None:
        """Applies `--max-queued-requests`. An empty queue accepts a request with any number of samples."""
        if submit.attempt or submit.batch_age_s is not None:  # the request or its batch was admitted earlier
            return None
        queued, limit = self.count_queued(), self._settings.engine.max_queued_requests
        if queued and queued + len(request.samples) > limit:
            return Failure(429, f"this worker's queue is full, at {limit} requests; try again later")
        return None

    def _on_stopped(self, request: Request, failure: Failure) -> None:
        """Tells the client and the hand-off peer why the scheduler has stopped the request."""
        self._scheduler.report_failure(request, replace(failure, source=self._boot_id))
        self._end(request, failure)

    def _end(self, request: Request, failure: Failure | None) -> None:
        failure = failure and replace(failure, source=self._boot_id)
        self._scheduler.abort(request, failure)
        for connector in self._connectors.values():
            connector.cancel(request, failure)
