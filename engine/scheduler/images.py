"""Schedules the vision encoder: which images are preprocessed, which are encoded, and which outputs stay.

The scheduler calls `fit` for each prefill chunk of a request with images, and `describe` for each batch. An
image is preprocessed on a thread once its request has been admitted, so one that lies in a cached prefix
costs nothing. It is encoded when a chunk reaches it. A chunk ends before an image that is not ready.

The encoder has a budget in each step, counted in the prompt tokens that take as long. A larger image is
encoded in slices over several steps, one image at a time. The encoder shares `--chunked-prefill-size` with
the prefill chunks. Where streams have an ITL target, its budget follows the measured step times instead, and
a step has either a slice or prefill chunks.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from ...common.protocol.engine import EngineStats, Failure
from ...common.protocol.images import PromptImage
from ..kv_cache.allocator import KvAllocator
from ..request import Request, RequestStatus
from .batch import BatchKind, ScheduledBatch
from .config import ImageLimits, SchedulerConfig
from .output import EncoderSlice, ImageSpan, ImageStep, RunnerOutput
from .prefill_budget import PrefillBudget

# Images are preprocessed ahead of their turn while fewer than this many wait for the encoder, and a batch
# passes over at most this many requests that wait for an image. That bounds the decoded pixels in memory.
_MAX_WAITING = 8
# Less text than this before an image is not worth a step of its own while that image is preprocessed.
_MIN_TEXT_CHUNK = 256
_NEEDS_FILES = "the worker must compute this prompt again, and was not sent the files of its images"


class ImagePreprocessor(Protocol):
    """Turns image files into the encoder's inputs, elsewhere than on the event loop. No method blocks."""

    def start(self, image: PromptImage, num_tokens: int) -> int:
        """Starts on an image, and returns the ticket by which the encoder will take the result."""

    def poll(self, ticket: int) -> int | str | None:
        """Returns the FLOPs that encoding will take, or why the image has failed, or None for not yet."""

    def discard(self, ticket: int) -> None:
        """Drops a result that the encoder will not take."""


class _Scheduler(Protocol):
    """What this module needs of the `Scheduler` that owns it."""

    config: SchedulerConfig
    allocator: KvAllocator
    stats: EngineStats
    running: dict[Request, None]

    @property
    def steps_in_flight(self) -> tuple[ScheduledBatch, ...]: ...
    def abort(self, request: Request) -> None: ...
    def retract(self, request: Request) -> None: ...
    def report_failure(self, request: Request, failure: Failure) -> None: ...


@dataclass(eq=False)
class _Job:
    """An image from the start of its preprocessing until its last slice has been scheduled."""

    key: bytes
    ticket: int
    num_tokens: int
    requests: set[Request] = field(default_factory=set)  # those that need it
    cost: int = 0  # in tokens of the encoder's budget; 0 until the image has been preprocessed
    done: int = 0


class ImageScheduler:
    """Keeps the accounts of the encoder and its cache, whose tensors `ImageEncoder` holds."""

    def __init__(self, scheduler: _Scheduler, limits: ImageLimits, preprocessor: ImagePreprocessor) -> None:
        # `OpenRequests` in intake.py replaces this, so that a request's hand-off peer is told too.
        self.report_failure: Callable[[Request, Failure], None] = scheduler.report_failure
        self._scheduler, self._limits, self._preprocessor = scheduler, limits, preprocessor
        self._itl_budget = PrefillBudget(scheduler.config.itl_target_s)
        self._jobs: dict[bytes, _Job] = {}
        self._unfinished: _Job | None = None  # the job whose slices have begun
        self._cached: OrderedDict[bytes, int] = (
            OrderedDict()
        )  # each output's tokens, least recently used first
        self._unused: set[bytes] = set()  # the outputs that no request has finished reading yet
        self._evicted: list[bytes] = []  # the next batch tells the encoder of these
        self._rope_offsets = [0] * scheduler.config.max_running  # by row, as the runner has them
        self._row_owners = [-1] * scheduler.config.max_running  # the serial numbers of the rows' requests

    def drop_unneeded_jobs(self) -> None:
        """Forgets the images of requests that have ended or been retracted. Call it before each batch."""
        for job in list(self._jobs.values()):
            job.requests = {request for request in job.requests if request.status is RequestStatus.RUNNING}
            if job.requests:
                continue
            del self._jobs[job.key]
            if job is self._unfinished:
                self._unfinished = None
                self._evicted.append(job.key)
            else:
                self._preprocessor.discard(job.ticket)

    def fit(self, batch: ScheduledBatch, request: Request, end: int, spent: int) -> int | None:
        """Returns where the request's chunk must end instead of `end`, and schedules the encoder for it.

        A chunk that ends where it starts is left out. None means that the batch takes no further chunks.
        `spent` is the number of prefill tokens that it has so far.
        """
        start, config = request.num_scheduled_tokens, self._scheduler.config
        images = request.images[bisect_right(request.images, start, key=attrgetter("end")) :]
        # The failure of another sample may have ended this request, earlier in the same batch.
        if request.finished or not self._start_preprocessing(request, images):
            return start
        if end <= start:
            return None
        for image in images:
            if image.offset >= end:
                break
            if (key := _key(request, image)) in self._cached:
                continue
            if (job := self._jobs.get(key)) is None or not job.cost:
                batch.num_waiting_for_images += 1
                end = start if image.offset - start < _MIN_TEXT_CHUNK else image.offset
                break
            if self._has_itl_target(batch):
                if image.offset > start:
                    return image.offset
                self._encode_within_itl_target(batch, job, is_first=not spent)
                return None
            # The tokens before the image go first, or their own images might be evicted unread.
            budget = config.chunk_tokens - spent
            if not self._encode(batch, job, budget - max(0, image.offset - start)):
                return image.offset if image.offset > start else None
            if config.chunked_prefill and (end := min(end, start + budget - batch.encoder_tokens)) == start:
                return None
        if end == start:
            return None if batch.num_waiting_for_images >= _MAX_WAITING else start
        return self._keep_blocks_whole(request, start, end) if self._limits.max_block_tokens else end

    def describe(self, batch: ScheduledBatch) -> None:
        """Tells the runner where the batch's image tokens are. Call it after the last `add`."""
        for span, request in batch.spans():
            in_prompt = span.start < request.prompt_length
            if in_prompt or self._row_owners[span.row] != request.serial:
                self._row_owners[span.row] = request.serial
                self._describe_span(batch, request, span.start, span.start + len(span.tokens))
        has_work = batch.requests or batch.output.images
        if self._evicted and has_work and batch.kind is not BatchKind.DECODE:
            # An image that this batch encodes anew may be among them, so the encoder evicts first.
            _step_of(batch).evicted, self._evicted = self._evicted, []
        if batch.encoder_tokens:
            self._evict_least_recently_used()

    def update_from_output(self, batch: ScheduledBatch, output: RunnerOutput, duration_s: float) -> None:
        """Fails the requests whose images the tower has failed on, before any of their pages is cached."""
        step = _step_of(batch)
        for span in step.spans:
            if (error := output.image_errors.get(span.key)) is not None:
                self._evict(span.key)
                request = next(request for each, request in batch.spans() if each.row == span.row)
                image = next(image for image in request.images if span.start < image.end)
                self._fail(request, Failure(400, f"{image.name}: {error}"))
        if batch.has_itl_limited_slice:
            # With pdmux a tower may make the host wait for its slice, and a decode step then follows that.
            duration_s *= 2 if batch.kind is BatchKind.PREFILL else 1
            # Such a wait is at an image's end, and comes before the step's clock starts.
            if step.slices[-1].total_flops is not None or duration_s > self._scheduler.config.itl_target_s:
                self._itl_budget.record_step(batch.encoder_tokens, True, duration_s)

    def flush(self) -> None:
        """Empties the cache of outputs."""
        for key in list(self._cached):
            self._evict(key)

    def _start_preprocessing(self, request: Request, images: tuple[PromptImage, ...]) -> bool:
        """Starts on the request's next images, and collects results. Returns False if the request failed."""
        is_next = True
        for image in images:
            key, error = _key(request, image), None
            if key in self._cached:
                if self._cached[key] != self._count_tokens(request, image.offset, image.end):
                    error = "an earlier prompt had another number of tokens for the same image"
            elif key in self._jobs or is_next or len(self._jobs) < _MAX_WAITING:
                if image.data is None and key not in self._jobs:
                    self._fail(request, Failure(503, _NEEDS_FILES, needs_images=True))
                    return False
                error, is_next = self._poll(request, image, key), False
            else:
                break
            if error is not None:
                self._fail(request, Failure(400, f"{image.name}: {error}"))
                return False
        return True

    def _poll(self, request: Request, image: PromptImage, key: bytes) -> str | None:
        """Joins or starts the image's job, and returns its error if it has failed."""
        job = self._jobs.get(key)
        if job is None or request not in job.requests:
            num_tokens = self._count_tokens(request, image.offset, image.end)
            if job is None:
                job = self._jobs[key] = _Job(key, self._preprocessor.start(image, num_tokens), num_tokens)
            elif job.num_tokens != num_tokens:
                return "another prompt has another number of tokens for the same image"
            job.requests.add(request)
        if not job.cost and (result := self._preprocessor.poll(job.ticket)) is not None:
            if isinstance(result, str):
                return result
            job.cost = 1 + result // self._limits.token_flops
        return None

    def _has_itl_target(self, batch: ScheduledBatch) -> bool:
        if batch.kind is BatchKind.PREFILL:
            return any(request.will_decode_next for request in self._scheduler.running)
        return batch.is_itl_limited

    def _encode_within_itl_target(self, batch: ScheduledBatch, job: _Job, is_first: bool) -> None:
        # A tower that makes the host wait must not find a long prefill step before it on its stream.
        is_behind_prefill = any(step.kind is BatchKind.PREFILL for step in self._scheduler.steps_in_flight)
        if is_first and not is_behind_prefill:
            self._encode(batch, job, min(self._itl_budget.tokens, self._scheduler.config.chunk_tokens))
            batch.has_itl_limited_slice = bool(batch.encoder_tokens)

    def _encode(self, batch: ScheduledBatch, job: _Job, budget: int) -> bool:
        """Schedules slices within the batch's `budget`, and returns whether they complete the job."""
        while job.key not in self._cached and batch.encoder_tokens < budget:
            current = self._unfinished = self._unfinished or job
            count = min(current.cost - current.done, budget - batch.encoder_tokens)
            current.done, batch.encoder_tokens = current.done + count, batch.encoder_tokens + count
            total_flops = None if current.done == current.cost else current.done * self._limits.token_flops
            _step_of(batch).slices.append(EncoderSlice(current.key, current.ticket, total_flops))
            if total_flops is None:
                del self._jobs[current.key]
                self._cached[current.key], self._unfinished = current.num_tokens, None
                self._unused.add(current.key)
                self._scheduler.stats.images_encoded_total += 1
        return job.key in self._cached

    def _keep_blocks_whole(self, request: Request, start: int, end: int) -> int | None:
        """Moves a chunk's end out of a run of image tokens that all see each other.

        If the chunk holds nothing else, it takes the whole run, even beyond the step's budget.
        """
        index = bisect_right(request.images, end, key=attrgetter("end"))
        if index == len(request.images) or (image := request.images[index]).offset >= end:
            return end
        first, token = max(start, image.offset), self._limits.token_id
        before, after = request.tokens[first:end][::-1], request.tokens[end : image.end]
        num_before, num_after = (_count_leading(token, tokens) for tokens in (before, after))
        if not (num_before and num_after):
            return end
        if end - num_before > start:
            return end - num_before
        scheduler = self._scheduler
        if end + num_after <= scheduler.allocator.max_tokens(request, len(scheduler.running) - 1):
            return end + num_after
        if not request.steps_in_flight:  # Two requests that held pages and waited for more could deadlock.
            scheduler.retract(request)
        return None

    def _describe_span(self, batch: ScheduledBatch, request: Request, start: int, end: int) -> None:
        rope_offset = 0  # M-RoPE gives an image as many positions as its longer side has tokens
        for image in request.images:
            if image.offset >= end:
                break
            if start < image.end:
                key, first = _key(request, image), max(start, image.offset)
                first_feature = self._count_tokens(request, image.offset, first)
                length, columns = min(end, image.end) - first, image.grid[1]
                span = ImageSpan(request.row, first, length, key, first_feature, rope_offset, columns)
                _step_of(batch).spans.append(span)
                self._cached.move_to_end(key)
                if image.end <= end:
                    self._scheduler.stats.encoder_cache_hits_total += key not in self._unused
                    self._unused.discard(key)
            if self._limits.has_mrope:
                rope_offset += max(image.grid) - image.length
        if rope_offset != self._rope_offsets[request.row]:
            self._rope_offsets[request.row] = _step_of(batch).rope_offsets[request.row] = rope_offset

    def _evict_least_recently_used(self) -> None:
        """Shrinks the cache to its size. The newest output stays, since its request may yet need it."""
        excess = sum(self._cached.values()) - self._limits.cache_tokens
        for key, num_tokens in list(self._cached.items())[:-1]:
            if excess > 0:
                excess -= num_tokens
                self._evict(key)

    def _evict(self, key: bytes) -> None:
        if self._cached.pop(key, None) is not None:
            self._unused.discard(key)
            self._evicted.append(key)

    def _fail(self, request: Request, failure: Failure) -> None:
        if not request.finished:
            self._scheduler.abort(request)
            self.report_failure(request, failure)

    def _count_tokens(self, request: Request, start: int, end: int) -> int:
        return request.tokens[start:end].count(self._limits.token_id)


def _key(request: Request, image: PromptImage) -> bytes:
    """Names an output in the cache. With the seed, a tenant cannot tell by its TTFT what another has sent."""
    return image.hash + request.hash_seed


def _step_of(batch: ScheduledBatch) -> ImageStep:
    batch.output.images = batch.output.images or ImageStep()
    return batch.output.images


def _count_leading(token: int, tokens: list[int]) -> int:
    return next((index for index, other in enumerate(tokens) if other != token), len(tokens))


def check_images(request: Request, limits: ImageLimits | None) -> str | None:
    """Returns why this worker cannot serve the request's images, or None if it can."""
    if limits is None:
        return "this worker serves only text, and the request has images"
    if request.adapter in limits.text_only_adapters:
        return (
            "the LoRA adapter has weights for the vision tower, which are not applied, so it serves only "
            "text; merge it into the model's weights to use it with images"
        )
    previous_end = 0
    for image in request.images:
        tokens, (rows, columns) = request.tokens[image.offset : image.end], image.grid
        count = tokens.count(limits.token_id)
        if image.offset < previous_end or image.end > request.output_start or not count:
            return f"{image.name}: its tokens are not where the request says that they are"
        if count > limits.max_tokens:
            return f"{image.name}: it takes {count} tokens, and this worker's limit is {limits.max_tokens}"
        if limits.has_mrope and not rows * columns == count == image.length:
            return f"{image.name}: its {count} tokens do not form a grid of {rows} by {columns}"
        if limits.max_block_tokens and _longest_run(limits.token_id, tokens) > limits.max_block_tokens:
            return f"{image.name}: the model takes at most {limits.max_block_tokens} tokens for one image"
        previous_end = image.end
    return None


def _longest_run(token: int, tokens: list[int]) -> int:
    return max(len(list(run)) for each, run in groupby(tokens) if each == token)
