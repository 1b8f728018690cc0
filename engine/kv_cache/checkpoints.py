"""Decides when a recurrent state is saved to the prefix cache, and which of those checkpoints stay there.

A *checkpoint* here is a copy of a request's recurrent state, not a model's weights.

The allocator owns a `Checkpoints` if the model has recurrent layers. A checkpoint takes as much memory as the
KV of thousands of tokens, so a request saves only these, each at a multiple of 128 tokens:

- One near the end of its prompt, for a next turn that repeats the prompt. It lies at least 32 tokens before
  the end, because a chat template may render the last few tokens differently in the next turn.
- One at a *branch point*, where its prompt leaves a prefix whose KV is cached but has no checkpoint. So the
  second request with a system prompt makes that prompt resumable.
- A *rolling* one every 256 output tokens, for a next turn that repeats the answer. Each replaces the last.

A request skips a checkpoint if its previous one, or the start of the prompt, is within 256 tokens of the end
of the prefix that the new one would serve. A prefill chunk has to end where a checkpoint is saved, so this
rule also spares a short prompt a second forward pass.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..request import Request
from ..scheduler.config import SchedulerConfig
from ..scheduler.output import SchedulerOutput, TokenSpan
from .page_pool import PagePool
from .prefix_lookup import PrefixLookup
from .request_pages import RecurrentState


class PendingCheckpoint(NamedTuple):
    """A copy of a request's state that a batch in flight makes. The batch owns `pages`."""

    request: Request
    num_tokens: int
    pages: list[int]
    is_rolling: bool


class Checkpoints:
    """Plans, saves and replaces checkpoints. A saved one has no owner, so the pool may evict it."""

    def __init__(self, config: SchedulerConfig, pool: PagePool, lookup: PrefixLookup) -> None:
        spec = config.kv_specs.state
        assert spec is not None
        # Called with a checkpoint's number of tokens, once it is known that no later one will replace it.
        self.on_kept: Callable[[Request, int], None] | None = None
        self._pool = pool
        self._lookup = lookup
        self._is_enabled = config.prefix_cache
        self._page_size = config.page_size
        self._interval = spec.checkpoint_interval * config.page_size
        self._min_tokens_spared = 2 * spec.checkpoint_tokens
        self._margin = spec.checkpoint_tokens // 4

    def plan(self, request: Request, state: RecurrentState, shared_tokens: int) -> None:
        """Chooses where a prefill saves checkpoints. `shared_tokens` is its longest prefix with cached KV."""
        if not self._is_enabled:
            return
        # Each candidate is a checkpoint's position, and the length of the prefix that it would serve.
        ends = () if request.embed else (request.output_start, len(request.tokens))
        candidates = [(self._round_down(end - self._margin), end) for end in ends]
        if len(request.tokens) == request.prompt_length:  # A retracted request would find its own KV.
            branch = self._round_down(min(shared_tokens, len(request.tokens) - self._margin))
            candidates.append((branch, branch + 1))
        last = state.last_checkpoint
        for position, end in sorted(candidates):
            if end - last > self._min_tokens_spared and position > last:
                state.planned.append(last := position)

    def schedule(
        self, request: Request, span: TokenSpan, output: SchedulerOutput
    ) -> PendingCheckpoint | None:
        """Adds to `output` the copies that save the state after `span`, if a checkpoint is due there.

        Call it when the batch has all its other pages. A checkpoint that does not fit is skipped.
        """
        state, end = request.kv.state, span.start + len(span.tokens)
        assert state is not None
        # The previous rolling checkpoint stays until the new one is far enough from the answer's end.
        if len(state.rolling) > 1 and span.start >= state.rolling[-1] + self._margin:
            self._pool.discard(self._names(request, state.rolling.pop(0)))
        if end % self._interval or not self._is_enabled:
            return None
        if is_planned := end in state.planned:
            state.planned.remove(end)
        elif span.sampling is None or end - state.last_checkpoint < self._min_tokens_spared:
            return None
        if state.kept and not is_planned:  # The prompt's checkpoint must not age out during a long answer.
            self._pool.touch(self._names(request, state.kept[-1]))
        if self._pool.available < len(state.pages):
            return None
        pages, state.last_checkpoint = self._pool.allocate(len(state.pages)), end
        output.checkpoint_copies += zip(state.pages, pages, strict=True)
        return PendingCheckpoint(request, end, pages, is_rolling=not is_planned)

    def next_rolling(self, request: Request, num_tokens: int) -> int:
        """Returns the first position from `num_tokens` on at which decode would save a checkpoint."""
        assert request.kv.state is not None
        if not self._is_enabled:
            return request.max_length
        earliest = max(num_tokens, request.kv.state.last_checkpoint + self._min_tokens_spared)
        return self._round_down(earliest + self._interval - 1)

    def publish(self, checkpoint: PendingCheckpoint) -> None:
        """Adds a checkpoint to the prefix cache, once its batch has ended and has passed the NaN guard."""
        request, num_tokens, pages, is_rolling = checkpoint
        if not request.finished:
            state, names = request.kv.state, self._names(request, num_tokens)
            assert state is not None
            # If another request has saved the same checkpoint, this one must not replace it later.
            if is_rolling and not self._pool.has(names[0]):
                state.rolling.append(num_tokens)
            else:
                self._keep(request, state, num_tokens)
            self._pool.add_to_cache(pages, names)
        self._pool.release(pages)

    def release_pages(self, request: Request, state: RecurrentState, num_groups: int) -> None:
        """Releases the KV pages of a request that ends, and makes its rolling checkpoints final.

        The order of the releases makes the pool evict each checkpoint after the KV pages that follow it, and
        before the KV pages that precede it, without which it is useless.
        """
        while state.rolling:
            self._keep(request, state, state.rolling.pop(0))
        stop = None
        for num_tokens in sorted(state.kept, reverse=True):
            start = num_tokens // self._page_size * num_groups
            self._pool.release(request.kv.pages(start, stop))
            self._pool.touch(self._names(request, num_tokens))
            stop = start
        self._pool.release(request.kv.pages(0, stop))

    def _keep(self, request: Request, state: RecurrentState, num_tokens: int) -> None:
        """Records a checkpoint that no later one will replace, so that the cache tiers may copy it."""
        state.kept.append(num_tokens)
        if self.on_kept is not None:
            self.on_kept(request, num_tokens)

    def _names(self, request: Request, num_tokens: int) -> list[bytes]:
        return self._lookup.checkpoint_names(request, num_tokens // self._page_size)

    def _round_down(self, num_tokens: int) -> int:
        return num_tokens // self._interval * self._interval
