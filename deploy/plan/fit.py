"""Fits a `Profile` to the times that `probe.py` has measured from the client's side.

Measured times are in seconds. `benchmarks/plan.py` saves `Timings` as JSON, so its field names must stay.
"""

from itertools import accumulate, pairwise
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from ...common.protocol.worker_info import WorkerInfo
from .profile import Profile, Sharing

_MIN_STEP_MS = 0.01
_NUM_SLOWDOWNS = 10
# The two roles' relative speeds add up to 2 on separate devices, and to about 1 on a shared one.
_SHARED_SPEED = 1.5


class Burst(Struct):
    """The TTFTs of several prompts of one length."""

    length: int
    times_s: list[float]  # in rising order for a burst that was sent at once


class Batch(Struct):
    """The ITLs of one request in a decode batch of a known size."""

    rows: int  # the batch size
    context: int  # the mean context length
    gaps_s: list[float]  # the ITLs

    @property
    def step_s(self) -> float:
        """The mean ITL. The median would be wrong, because tokens may reach the client in bunches."""
        return fmean(self.gaps_s)


class Contention(Struct):
    """Times taken while the prefill worker and the decode worker were both busy."""

    first_tokens_s: list[float]  # TTFTs of single prompts of the burst's length, while a request decodes
    batches: list[Batch]  # decode batches during a burst of prompts
    shorter: Burst | None = None  # like `first_tokens_s`, for shorter prompts


class Timings(Struct):
    """Everything that the probe has measured."""

    info: WorkerInfo
    first_tokens_s: dict[int, list[float]]  # TTFTs on an idle server, by prompt length
    burst: Burst
    batches: list[Batch]  # with short contexts, the smallest batch first
    long_batch: Batch  # with long contexts, and the size of one of `batches`
    contention: Contention | None
    local_prefill_tokens: int | None = None  # the router's flag, if a router was measured
    # The extra TTFT of the shortest prompt that the router hands off, over a prompt of one token fewer.
    handoffs_s: list[float] = []


def fit(timings: Timings) -> Profile:
    """Separates the measured times into step times, attention costs and per-request overhead."""
    info, burst, long_batch = timings.info, timings.burst, timings.long_batch
    handoff_s = max(0.0, median(timings.handoffs_s or [0.0]))
    ttfts_s = {  # as if every prompt had been handed off
        length: median(times) + handoff_s * (length <= (timings.local_prefill_tokens or 0))
        for length, times in timings.first_tokens_s.items()
    }
    short = next(batch for batch in timings.batches if batch.rows == long_batch.rows)
    context_s = max(0.0, long_batch.step_s - short.step_s) / (
        short.rows * (long_batch.context - short.context)
    )
    decode_s = {each.rows: each.step_s - context_s * each.rows * each.context for each in timings.batches}

    # The shortest prefill takes the device as long as a decode step, so the rest of its TTFT is overhead.
    # In a burst the overheads overlap with steps, so the spacing of first tokens is the device's time alone.
    fixed_s = max(0.0, min(ttfts_s.values()) - decode_s[1])
    device_s = (burst.times_s[-1] - ttfts_s[burst.length]) / (len(burst.times_s) - 1)
    token_s = max(0.0, ttfts_s[burst.length] - fixed_s - max(device_s, decode_s[1])) / burst.length
    prefill_s = {length: time - fixed_s - token_s * length for length, time in ttfts_s.items()}

    # The time per token grows with the prompt's length only because of attention.
    longest = max(prefill_s)
    half = max(length for length in prefill_s if length <= longest / 2)
    query_key_pair_s = max(
        0.0, 2 * (prefill_s[longest] / longest - prefill_s[half] / half) / (longest - half)
    )
    query_key_pair_s = min(query_key_pair_s, max(0.0, prefill_s[longest]) * 2 / longest**2)

    profile = Profile(
        model=info.served_model_name,
        prompt_steps=_curve(
            {length: time - query_key_pair_s * length**2 / 2 for length, time in prefill_s.items()}
        ),
        decode_steps=_curve(decode_s),
        prompt_attention_ns=round(query_key_pair_s * 1e9, 4),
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
    """Converts step times by size into a curve in milliseconds that never falls.

    More work never takes less time. Where it seems to, noise has lengthened the smaller step, so that one is
    lowered.
    """
    falling = accumulate(reversed(times_s.values()), min)
    times_ms = reversed([max(_MIN_STEP_MS, round(time * 1000, 3)) for time in falling])
    return list(zip(times_s, times_ms, strict=True))


def _sharing(timings: Timings, profile: Profile) -> Sharing | None:
    """Returns how the two roles slow each other down, or None if they do not share a device."""
    if (contention := timings.contention) is None:
        return None
    ratios = sorted(
        itl_s / profile.step_s(batch.rows, batch.rows * batch.context)
        for batch in contention.batches
        for itl_s in _while_contended(batch.gaps_s, profile.overhead_s(0) + profile.prefill_s(1))
    )
    edges = sorted({len(ratios) * part // _NUM_SLOWDOWNS for part in range(_NUM_SLOWDOWNS + 1)})
    decode = [_slowdown(fmean(ratios[first:end])) for first, end in pairwise(edges)] or [1.0]

    def delay_and_work_s(length: int, times_s: list[float]) -> tuple[float, float]:
        return median(times_s) - median(timings.first_tokens_s[length]), profile.prefill_s(length)

    (delay_s, work_s), wait_s = delay_and_work_s(timings.burst.length, contention.first_tokens_s), 0.0
    if contention.shorter:  # Two lengths show which part of the delay does not grow with the work.
        short_delay_s, short_s = delay_and_work_s(contention.shorter.length, contention.shorter.times_s)
        if short_s < work_s / 2:
            wait_s = max(0.0, min(delay_s, (short_delay_s * work_s - delay_s * short_s) / (work_s - short_s)))
    prefill = _slowdown(1 + (delay_s - wait_s) / work_s)
    is_shared = 1 / prefill + 1 / fmean(decode) < _SHARED_SPEED
    return Sharing(prefill, decode, round(wait_s * 1e3, 3)) if is_shared else None


def _while_contended(itls_s: list[float], lag_s: float) -> list[float]:
    """Drops the last ITLs of a burst, which were measured after the contention had ended.

    The device is free up to `lag_s` before the client sees the burst end.
    """
    later_s = accumulate(reversed(itls_s[1:]), initial=0.0)
    return [
        itl_s for itl_s, after_s in zip(reversed(itls_s), later_s, strict=False) if after_s >= lag_s
    ] or itls_s


def _slowdown(ratio: float) -> float:
    return round(min(100.0, max(1.0, ratio)), 3)
