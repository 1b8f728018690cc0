"""Limits the prefill tokens in a batch with decode requests, so that their ITL stays within the target.

The limit applies only to requests marked `is_itl_limited`, which are those that the router sends to a decode
worker for a local prefill. The target is `--gap-target-ms`.
"""

MIN_PREFILL_TOKENS = 16  # so that a prefill advances even if decoding alone misses the target
_AIM = 0.9  # the fraction of the target to aim for, because step times vary
_SMOOTHING = 1 / 4  # the latest step's weight in the moving average


class PrefillBudget:
    """Adapts `tokens`, the limit on a step's prefill tokens, to the measured step times.

    The new limit is the latest step's prefill tokens, scaled by the target over that step's duration.
    Part of a step's duration does not grow with its prefill tokens, so this nears the target from below.
    """

    def __init__(self, target_s: float) -> None:
        self.tokens = MIN_PREFILL_TOKENS
        self._aim_s = _AIM * target_s
        # The mean duration of steps with minimal prefill. It counts as slow until it has been measured.
        self._decode_step_s = target_s

    @property
    def is_decode_saturated(self) -> bool:
        """Whether decoding alone uses over 45% of the ITL target.

        An ITL-limited prefill would then take at least twice as long. Routers read it as `Status.pressed`.
        """
        return self._decode_step_s > self._aim_s / 2

    def record_step(self, num_prefill_tokens: int, is_itl_limited: bool, duration_s: float) -> None:
        if num_prefill_tokens <= MIN_PREFILL_TOKENS:
            self._decode_step_s += _SMOOTHING * (duration_s - self._decode_step_s)
        if not is_itl_limited:
            return
        fitting = int(num_prefill_tokens * self._aim_s / max(duration_s, 1e-6))
        if duration_s > self._aim_s:
            self.tokens = max(MIN_PREFILL_TOKENS, min(self.tokens, fitting))
        else:
            self.tokens = max(self.tokens, fitting)
