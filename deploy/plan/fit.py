"""Turns what a client has timed into a profile. Times are in seconds."""

from itertools import accumulate, pairwise
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from ...common.protocol.worker_info import WorkerInfo
from .profile import Profile, Sharing

_LEAST_STEP_MS = 0.01
_SLOWDOWNS = 10
_SHARED_SPEED = 1.5  # the two roles' speeds add up to 2 on a device each, and to about 1 on one


class Burst(Struct):
    """Prompts that were sent together."""

    length: int
    times_s: list[float]  # of their first tokens, in order


class Batch(Struct):
    rows: int
    context: int  # on average
    gaps_s: list[float]  # of one

    @property
    def step_s(self) -> float:
        """Tokens may reach a client in bunches, so the median would not do."""
        return fmean(self.gaps_s)


class Contention(Struct):
    first_tokens_s: list[float]  # of the burst's prompts one by one, while a stream runs
    batches: list[Batch]  # during a burst
    shorter: Burst | None = None  # one by one too


class Timings(Struct):
    info: WorkerInfo
    first_tokens_s: dict[int, list[float]]  # by the length of the prompt
    burst: Burst
    batches: list[Batch]  # of short contexts, smallest first
    long_batch: Batch  # as large as one of those
    contention: Contention | None
    local_prefill_tokens: int | None = None  # of the router
    handoffs_s: list[
        float
    ] = []  # how much longer the shortest prompt that it splits takes than one token less


def fit(timings: Timings) -> Profile:
    info, burst, long_batch = timings.info, timings.burst, timings.long_batch
    handoff_s = max(0.0, median(timings.handoffs_s or [0.0]))
    firsts_s = {  # as if all had been split
        length: median(times) + handoff_s * (length <= (timings.local_prefill_tokens or 0))
        for length, times in timings.first_tokens_s.items()
    }
    short = next(batch for batch in timings.batches if batch.rows == long_batch.rows)
    context_s = max(0.0, long_batch.step_s - short.step_s) / (
        short.rows * (long_batch.context - short.context)
    )
    decode_s = {each.rows: each.step_s - context_s * each.rows * each.context for each in timings.batches}

    # The quickest prompt takes the device as long as a decode step. In a burst, overheads overlap with steps.
    fixed_s = max(0.0, min(firsts_s.values()) - decode_s[1])
    device_s = (burst.times_s[-1] - firsts_s[burst.length]) / (len(burst.times_s) - 1)
    token_s = max(0.0, firsts_s[burst.length] - fixed_s - max(device_s, decode_s[1])) / burst.length
    prompt_s = {length: time - fixed_s - token_s * length for length, time in firsts_s.items()}

    # Attention is what makes each token of a longer prompt dearer.
    longest = max(prompt_s)
    half = max(length for length in prompt_s if length <= longest / 2)
    pair_s = max(0.0, 2 * (prompt_s[longest] / longest - prompt_s[half] / half) / (longest - half))
    pair_s = min(pair_s, max(0.0, prompt_s[longest]) * 2 / longest**2)

    profile = Profile(
        model=info.served_model_name,
        prompt_steps=_curve({length: time - pair_s * length**2 / 2 for length, time in prompt_s.items()}),
        decode_steps=_curve(decode_s),
        prompt_attention_ns=round(pair_s * 1e9, 4),
        decode_attention_ns=round(context_s * 1e9, 2),
        overhead_ms=round(fixed_s * 1e3, 3),
        overhead_ns_per_token=round(token_s * 1e9, 1),
        handoff_ms=round(min(handoff_s, fixed_s) * 1e3, 3),
        kv_bytes_per_token=max(1, info.kv_groups * info.kv_page_bytes // info.page_size),
        page_size=info.page_size,
        max_total_tokens=info.max_total_num_tokens,
        max_running_requests=info.max_running_requests,
        chunked_prefill_size=info.chunked_prefill_size or 8192,
        num_reserved_decode_tokens=info.num_reserved_decode_tokens,
        local_prefill_tokens=timings.local_prefill_tokens,
    )
    return replace(profile, sharing=_sharing(timings, profile))


def _curve(times_s: dict[int, float]) -> list[tuple[int, float]]:
    """More work never takes less time, so where it seems to, noise has lengthened the smaller step."""
    falling = accumulate(reversed(times_s.values()), min)
    times_ms = reversed([max(_LEAST_STEP_MS, round(time * 1000, 3)) for time in falling])
    return list(zip(times_s, times_ms, strict=True))


def _sharing(timings: Timings, profile: Profile) -> Sharing | None:
    if (both := timings.contention) is None:
        return None
    ratios = sorted(
        gap_s / profile.step_s(batch.rows, batch.rows * batch.context)
        for batch in both.batches
        for gap_s in _while_contended(batch.gaps_s, profile.overhead_s(0) + profile.prompt_s(1))
    )
    edges = sorted({len(ratios) * part // _SLOWDOWNS for part in range(_SLOWDOWNS + 1)})
    decode = [_slowdown(fmean(ratios[first:end])) for first, end in pairwise(edges)] or [1.0]

    def delay_and_work_s(length: int, times_s: list[float]) -> tuple[float, float]:
        return median(times_s) - median(timings.first_tokens_s[length]), profile.prompt_s(length)

    (delay_s, work_s), wait_s = delay_and_work_s(timings.burst.length, both.first_tokens_s), 0.0
    if both.shorter:  # the part of the delay that does not grow with the work
        short_delay_s, short_s = delay_and_work_s(both.shorter.length, both.shorter.times_s)
        if short_s < work_s / 2:
            wait_s = max(0.0, min(delay_s, (short_delay_s * work_s - delay_s * short_s) / (work_s - short_s)))
    prefill = _slowdown(1 + (delay_s - wait_s) / work_s)
    is_shared = 1 / prefill + 1 / fmean(decode) < _SHARED_SPEED
    return Sharing(prefill, decode, round(wait_s * 1e3, 3)) if is_shared else None


def _while_contended(gaps_s: list[float], lag_s: float) -> list[float]:
    """The device is free up to `lag_s` before the client sees a burst end, so the last gaps are short."""
    later_s = accumulate(reversed(gaps_s[1:]), initial=0.0)
    return [
        gap_s for gap_s, after_s in zip(reversed(gaps_s), later_s, strict=False) if after_s >= lag_s
    ] or gaps_s


def _slowdown(ratio: float) -> float:
    return round(min(100.0, max(1.0, ratio)), 3)
