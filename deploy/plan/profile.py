"""The cost model of one worker, and the JSON file that holds it.

`plan` and the Ray autoscaler read a profile, and `plan --measure` writes one. The field names are the file
format, version 1.
"""

import json
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...common.errors import SetupError

VERSION = 1

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Cost = Annotated[float, Meta(ge=0, le=1e9)]
Slowdown = Annotated[float, Meta(ge=1, le=100)]
# Each point is a step's number of tokens and its time in milliseconds, without attention.
Curve = Annotated[list[tuple[Size, Annotated[float, Meta(ge=0.01, le=1e9)]]], Meta(min_length=2)]


class Sharing(Struct, frozen=True, forbid_unknown_fields=True):
    """The factors by which each role's steps slow down while the other role uses the same device."""

    prefill: Slowdown
    # Each step draws one of these. A short step waits for a whole number of time slices, so ITL has a tail.
    decode: Annotated[list[Slowdown], Meta(min_length=1)]
    prefill_wait_ms: Cost = 0.0  # A prefill step of any length also waits this long for its time slices.


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A worker's step times, its per-request overhead and its scheduler's limits."""

    version: int = VERSION
    model: str = ""
    prompt_steps: Curve
    decode_steps: Curve
    prompt_attention_ns: Cost  # per query-key pair
    decode_attention_ns: Cost  # per context token of each request
    # The TTFT beyond the engine's steps: HTTP, hashing and, if a cluster was measured, the hand-off.
    overhead_ms: Cost = 0.0
    overhead_ns_per_token: Cost = 0.0
    handoff_ms: Cost = 0.0  # the part of `overhead_ms` that a request without a hand-off saves
    sharing: Sharing | None = None  # set if the measured pair shared one device
    kv_bytes_per_token: Size
    page_size: Annotated[int, Meta(ge=1, le=256)] = 16
    max_total_tokens: Size
    max_running_requests: Annotated[int, Meta(ge=1, le=4096)] = 256
    chunked_prefill_size: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 8192
    num_reserved_decode_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 512
    local_prefill_tokens: Annotated[int, Meta(ge=0)] | None = None  # None is the router's default

    def __post_init__(self) -> None:
        for name in ("prompt_steps", "decode_steps"):
            if any(left[0] >= right[0] for left, right in pairwise(getattr(self, name))):
                raise ValueError(f"the sizes in `{name}` must rise")
        if self.chunked_prefill_size == 0:
            raise ValueError("`chunked_prefill_size` must be positive, or -1")
        if self.handoff_ms > self.overhead_ms:
            raise ValueError("`handoff_ms` is a part of `overhead_ms`, and cannot be more")

    def step_s(
        self, batch_size: float = 0, context: float = 0, tokens: float = 0, query_key_pairs: float = 0
    ) -> float:
        """Returns the time of a step that decodes `batch_size` requests and prefills `tokens` prompt tokens.

        `context` is the sum of the decode requests' context lengths. `query_key_pairs` is the number of
        attention scores that the prefill computes for each head.
        """
        base_ms = max(
            interpolate(self.decode_steps, batch_size) if batch_size else 0.0,
            interpolate(self.prompt_steps, tokens + batch_size) if tokens else 0.0,
        )
        return (
            base_ms / 1e3
            + (context * self.decode_attention_ns + query_key_pairs * self.prompt_attention_ns) / 1e9
        )

    def prefill_s(self, tokens: float) -> float:
        """Returns the time to prefill one prompt on an otherwise idle device."""
        return self.step_s(tokens=tokens, query_key_pairs=tokens * tokens / 2)

    def overhead_s(self, prompt_tokens: float, has_handoff: bool = True) -> float:
        """Returns the part of a request's TTFT that is spent outside the engine's steps."""
        fixed_ms = self.overhead_ms if has_handoff else self.overhead_ms - self.handoff_ms
        return fixed_ms / 1e3 + prompt_tokens * self.overhead_ns_per_token / 1e9


def interpolate(curve: list[tuple[int, float]], size: float) -> float:
    """Interpolates linearly. The curve is flat before its first point, and never falls after its last."""
    if size <= curve[0][0]:
        return curve[0][1]
    index = min(bisect_left(curve, (size,)), len(curve) - 1)
    (left, low), (right, high) = curve[index - 1], curve[index]
    value = low + (high - low) * (size - left) / (right - left)
    return max(value, high) if size > right else value


def read_profile(path: str | Path) -> Profile:
    """Reads and validates a profile. Raises `SetupError` with the cause if it cannot."""
    try:
        found = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise SetupError(
            f"cannot read the profile {path}: {error.strerror}; `twostroke plan --measure URL` writes one"
        ) from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the profile {path} is not JSON: {error}") from None
    if not isinstance(found, dict) or "version" not in found:
        raise SetupError(f"{path} is not a profile, which is a JSON object with a `version`")
    if found["version"] != VERSION:
        raise SetupError(
            f"the profile {path} has version {found['version']!r}, and this release reads {VERSION}; "
            "measure it again"
        )
    try:
        return msgspec.convert(found, Profile)
    except msgspec.ValidationError as error:
        raise SetupError(f"the profile {path} is not valid: {error}") from None


def profile_text(profile: Profile) -> str:
    """Formats a profile as JSON, with one line for each field."""
    fields = (f'  "{name}": {json.dumps(value)}' for name, value in msgspec.to_builtins(profile).items())
    return "{\n" + ",\n".join(fields) + "\n}\n"
