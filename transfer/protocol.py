"""The hand-off's control messages. Decode dials prefill, and both directions use that one link.

How both sides account for a hand-off that did not complete.
"""

import logging
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ..common.kv_layout import Fingerprint
from ..common.net.address import Address
from ..common.protocol.engine import Count, EngineStats, Failure, Id, Int63, Logprobs, PackedLogprobs

# The protocol versions that this release speaks. Two workers pair if they share one, so a release that adds a
# version must also speak a version of the release before it. Release 0.1.0 speaks 2 and 3.
PROTOCOL_VERSIONS = (3,)


class Room(NamedTuple):
    """Names one try at one hand-off."""

    number: Int63
    attempt: Count


class Identity(Struct, frozen=True):
    """What must fit before a byte moves."""

    protocol_versions: tuple[int, ...]
    backend: str
    fingerprint: Fingerprint


def describe_mismatch(prefill: Identity, decode: Identity) -> str | None:
    """Why two workers cannot exchange pages, with both values."""
    if not set(prefill.protocol_versions) & set(decode.protocol_versions):
        return (
            "the workers share no hand-off protocol version: the prefill worker speaks "
            f"{list(prefill.protocol_versions)} and the decode worker {list(decode.protocol_versions)}; "
            "upgrade the older worker"
        )
    on_decode = decode.fingerprint.parts()
    pairs = {name: (value, on_decode[name]) for name, value in prefill.fingerprint.parts().items()}
    pairs["transfer backend"] = prefill.backend, decode.backend
    found = [f"{name} is {a} on prefill and {b} on decode" for name, (a, b) in pairs.items() if a != b]
    return "the workers do not match: " + "; ".join(found) if found else None


class Endpoint(Struct, frozen=True):
    """How to write into a pool. Only the transport that made it reads `details`."""

    pool_bytes: Int63
    address: Address | None = None
    details: Annotated[bytes, Meta(max_length=65_536)] = b""


class Witness(Struct, frozen=True):
    """Where to ask whether one rank's process has ended."""

    address: Address
    boot_id: Id


class Target(Struct, frozen=True):
    """One rank of a decode worker."""

    endpoint: Endpoint
    witness: Witness

    @property
    def addresses(self) -> list[Address]:
        return [address for address in (self.endpoint.address, self.witness.address) if address]

    def with_addresses(self, change: Callable[[Address], Address]) -> "Target":
        address = self.endpoint.address and change(self.endpoint.address)
        witness = Witness(change(self.witness.address), self.witness.boot_id)
        return Target(msgspec.structs.replace(self.endpoint, address=address), witness)


class Hello(Struct, frozen=True, tag=True):
    """Decode's heartbeat. It says everything each time, so a peer that forgot us needs no handshake."""

    identity: Identity
    targets: Annotated[list[Target], Meta(min_length=1, max_length=64)]  # by rank
    rooms: list[Room]  # all that wait for this prefill worker, queued ones too
    stages: Annotated[int, Meta(ge=1)] = 1  # that its ranks form


class Heartbeat(Struct, frozen=True, tag=True):
    """Prefill's heartbeat: those rooms of the last `Hello` for which it has a request."""

    rooms: list[Room]


class Refused(Struct, frozen=True, tag=True):
    """Prefill's answer to a `Hello` from a worker that cannot be its peer."""

    reason: str


class Slots(Struct, frozen=True):
    """Pages that decode lacks, from one position to the prompt's end."""

    group: Count  # of layers whose KV shares pages
    position: Count  # the first one's index within the prompt
    pages: list[Count]  # in decode's pool

    def place_of(self, position: int) -> int:
        """A number that no other page of the prompt has, for checksums. The next position has the next."""
        return self.group * 2**24 + position


class Reserve(Struct, frozen=True, tag=True):
    room: Room
    prompt_hash: Id
    ticket: Int63  # a secret that lets writes into these slots
    slots: list[Slots]  # one for each group
    checksum: bool = False
    adapter: Id | None = None  # its digest, which the prompt's hash covers too

    @property
    def pages(self) -> list[int]:
        return [page for slots in self.slots for page in slots.pages]


class Accepted(Struct, frozen=True, tag=True):
    """Acknowledges a repeated `Reserve`. Most are answered by `Done` before they repeat."""

    room: Room


class Done(Struct, frozen=True, tag=True):
    """Every write has landed."""

    room: Room
    ticket: Int63
    first_tokens: list[Count]  # one for each sample
    cached_tokens: Count
    checksums: list[int] | None = None  # of what was sent to each rank of decode, if either side wants them
    logprobs: list[Logprobs] = []  # of the first tokens, if the request asks for them
    prompt_logprobs: list[PackedLogprobs] = []


class Abort(Struct, frozen=True, tag=True):
    """The hand-off is off. It is no fence: writes may still land."""

    room: Room
    failure: Failure | None  # None is a cancel


class Closed(Struct, frozen=True, tag=True):
    """Acknowledges `Done` or `Abort`. From prefill it is also a fence: no write can land any more."""

    room: Room
    failure: Failure | None = None


Body = Hello | Heartbeat | Refused | Reserve | Accepted | Done | Abort | Closed


class Envelope(Struct, frozen=True):
    """Both boot ids, so that a process restarted on the same port neither hears nor speaks for the last."""

    sender: Id
    receiver: Id
    body: Body


decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


log = logging.getLogger(__name__)

CANCELLED = Failure(503, "the hand-off was cancelled by the other side")


def record_failure(stats: EngineStats, room: Room, rid: str, failure: Failure) -> None:
    """A request that was refused, for its size or for a full queue, is no fault of the hand-off."""
    if failure.status >= 500:
        stats.kv_transfers_failed_total += 1
        fields = {"fields": {"request_id": rid}} if rid else None
        log.warning("the hand-off in room %d failed: %r", room.number, failure.message, extra=fields)
