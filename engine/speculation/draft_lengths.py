"""Chooses how many tokens to draft, from the measured acceptance and step times. The `Speculator` calls it.

A step with drafts of n tokens is assumed to take 1 + n * cost plain steps, which are steps without drafts.
The n that gives the most tokens per unit of time wins, and it may be 0. For example, at a cost of 0.1 and an
acceptance of 80% at each position, three tokens give 2.95 tokens in 1.3 steps. At 5% no draft pays.

Every measurement fades with each step, so an estimate that is not renewed returns to a hopeful default. That
makes the engine try again after a while, and such trials take about 1% of its time.
"""

from dataclasses import dataclass

MAX_DRAFT_LENGTH = 15  # the decode attention kernels take spans of up to 16 tokens
MAX_DRAFTING_REQUESTS = 128  # a batch with more decode requests gets no drafts
MAX_DRAFT_MODEL_REQUESTS = 64  # for which a draft model has rows
MAX_VERIFIED_TOKENS = 256  # in a step with drafts; beyond that the GEMMs are bound by arithmetic

_FADING = 0.99  # what remains of a measurement's weight after one step
_DEFAULT_ACCEPTANCE, _DEFAULT_ACCEPTANCE_WEIGHT = 0.75, 1.0
_DEFAULT_COST, _DEFAULT_COST_WEIGHT = 0.08, 0.3
_MAX_COST = 2.0  # a stall of the host must not stop speculation for long
_PLAIN_STEP_LIFETIME = 128  # in steps; a timing goes stale, because contexts grow and requests come and go
_MAX_UNTIMED_STEPS = 16  # after this many steps with drafts and no plain step to compare, one step is plain

_ALLOWED_MISSES = 3
_MAX_PAUSE_TOKENS = 128


@dataclass(slots=True)
class _FadingMean:
    """A mean in which old samples lose weight, and a default keeps a constant one."""

    default: float
    default_weight: float
    _sum: float = 0.0
    _weight: float = 0.0

    @property
    def value(self) -> float:
        return (self._sum + self.default * self.default_weight) / (self._weight + self.default_weight)

    def add(self, sample: float) -> None:
        self._sum += sample
        self._weight += 1

    def fade(self) -> None:
        self._sum *= _FADING
        self._weight *= _FADING


class DraftLengths:
    """Chooses the draft length of each step. A batch size counts decode requests."""

    def __init__(self, max_length: int, is_adaptive: bool = True) -> None:
        """Unless `is_adaptive`, only the load limits a draft's length."""
        self.is_adaptive = is_adaptive
        # For each position of a draft, the chance that its token is accepted if the earlier ones are.
        self._acceptance = [
            _FadingMean(_DEFAULT_ACCEPTANCE, _DEFAULT_ACCEPTANCE_WEIGHT) for _ in range(max_length)
        ]
        self._cost = _FadingMean(_DEFAULT_COST, _DEFAULT_COST_WEIGHT)
        self._num_steps = self._num_untimed_steps = 0
        self._plain_step_s, self._plain_batch_size, self._plain_step_index = 0.0, 0, 0

    def choose(self, batch_size: int, num_drafting: int) -> int:
        """Returns the draft length for a step in which `num_drafting` of the requests could get a draft."""
        if not self.is_adaptive:
            return self._limit(batch_size, num_drafting)
        self._num_steps += 1
        for mean in (self._cost, *self._acceptance):
            mean.fade()
        if self._num_untimed_steps >= _MAX_UNTIMED_STEPS:
            self._num_untimed_steps = 0
            return 0
        best_length, best_speed, chance, tokens, cost = 0, 1.0, 1.0, 1.0, self._cost.value
        for length, acceptance in enumerate(self._acceptance[: self._limit(batch_size, num_drafting)], 1):
            chance *= acceptance.value
            tokens += chance * num_drafting / batch_size
            if (speed := tokens / (1 + length * cost)) > best_speed:
                best_length, best_speed = length, speed
        return best_length

    def record_draft(self, length: int, num_accepted: int) -> None:
        for position, acceptance in enumerate(self._acceptance[: min(length, num_accepted + 1)]):
            acceptance.add(position < num_accepted)

    def record_step(self, batch_size: int, length: int, duration_s: float) -> None:
        """Records the duration of a step without prefill, whose longest draft had `length` tokens."""
        is_comparable = (
            abs(batch_size - self._plain_batch_size) <= batch_size // 8
            and self._num_steps - self._plain_step_index <= _PLAIN_STEP_LIFETIME
        )
        if not length:
            self._plain_step_s = (self._plain_step_s + duration_s) / 2 if is_comparable else duration_s
            self._plain_batch_size, self._plain_step_index = batch_size, self._num_steps
            self._num_untimed_steps = 0
        elif is_comparable and self._plain_step_s:
            self._cost.add(min(max(duration_s / self._plain_step_s - 1, 0) / length, _MAX_COST))
        else:
            self._num_untimed_steps += 1

    def _limit(self, batch_size: int, num_drafting: int) -> int:
        """Returns the longest draft that the load allows."""
        if not 0 < num_drafting <= batch_size <= MAX_DRAFTING_REQUESTS:
            return 0
        return min(len(self._acceptance), (MAX_VERIFIED_TOKENS - batch_size) // num_drafting)


@dataclass(slots=True)
class RequestSpecState:
    """The state that speculation keeps for one request, in `Request.speculation`."""

    # Whether the device has what a draft starts from: the request's latest span has sampled a token that
    # counts, or the request has come from a hand-off or a fork.
    can_draft: bool = False
    # The true start of its latest span, if that span was speculative and its first token counts.
    last_start: int | None = None
    last_draft_length: int = 0  # in its latest span
    has_history: bool = False  # its row of the n-gram drafter's table has all of its tokens
    misses: int = 0  # consecutive drafts of which no token was accepted
    paused_until: int = 0  # the request gets no draft while it has fewer tokens than this

    def start_row(self, is_prefilled: bool) -> None:
        """Forgets what the device held for the request, which has just got a row."""
        self.can_draft, self.last_start = is_prefilled, None
        self.last_draft_length, self.has_history = 0, False

    def record_draft(self, num_accepted: int, num_tokens: int) -> None:
        """Records how a draft fared, and pauses the request's drafts if they keep failing.

        After four misses the request goes 8 tokens without a draft. Each further miss doubles that.
        """
        self.misses = 0 if num_accepted else self.misses + 1
        if self.misses > _ALLOWED_MISSES:
            self.paused_until = num_tokens + min(2**self.misses // 2, _MAX_PAUSE_TOKENS)
