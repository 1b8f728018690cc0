"""How many prompt tokens a step can take on beside its streams, and still end within the gap target."""

LEAST_TOKENS = 16  # so that a prompt gets on even where the streams alone miss the target
_AIM = 0.9  # of the target, since steps vary
_NEWEST = 1 / 4  # a step's weight in the running mean


class PrefillBudget:
    """Scales the last step's tokens by the time that it had to spare.

    Part of a step's time does not grow with its prompt tokens, so this nears the target from below.
    """

    def __init__(self, target_s: float) -> None:
        self.tokens = LEAST_TOKENS
        self._aim_s = _AIM * target_s
        self._least_step_s = target_s  # with the least prompt tokens or none; slow until it is seen not to be

    @property
    def is_pressed(self) -> bool:
        """A paced prompt would get under half of each step, and so take over twice as long as by itself."""
        return self._least_step_s > self._aim_s / 2

    def note_step(self, prompt_tokens: int, is_paced: bool, duration_s: float) -> None:
        if prompt_tokens <= LEAST_TOKENS:
            self._least_step_s += _NEWEST * (duration_s - self._least_step_s)
        if not is_paced:
            return
        fitting = int(prompt_tokens * self._aim_s / max(duration_s, 1e-6))
        if duration_s > self._aim_s:
            self.tokens = max(LEAST_TOKENS, min(self.tokens, fitting))
        else:
            self.tokens = max(self.tokens, fitting)
