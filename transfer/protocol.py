"""The control messages of the hand-off, which the exporter and the importer exchange over `control.py`.

The decode worker connects to the prefill worker, and both directions use that connection. A successful
hand-off is `Reserve`, the KV writes, `Done` and `Closed`. A failed one ends with `Abort` and `Closed`. A
message may be lost or repeated, so each is resent until it is acknowledged.

The class names and field names are on the wire, and must not change.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ..common.kv_layout import Fingerprint
from ..common.net.address import Address
from ..common.protocol.engine import Count, Failure, Id, Int63, Logprobs, PackedLogprobs

# The protocol versions that this release speaks. Two workers pair if they share one, so a release that adds a
# version must also speak a version of the release before it. Release 0.1.0 speaks 2 and 3.
PROTOCOL_VERSIONS = (3,)


class Room(NamedTuple):
    """Identifies one attempt at one hand-off. The router gives both workers the same room."""

    number: Int63
    attempt: Count


class Identity(Struct, frozen=True):
    """The properties on which two workers must agree before they exchange KV pages."""

    protocol_versions: tuple[int, ...]
    backend: str
    fingerprint: Fingerprint


def describe_mismatch(prefill: Identity, decode: Identity) -> str | None:
    """Returns why two workers cannot exchange pages, with the values of both, or None if they can."""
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
    """How to write into one rank's KV pool. Only the transport that created it reads `details`."""

    pool_bytes: Int63
    address: Address | None = None
    details: Annotated[bytes, Meta(max_length=65_536)] = b""


class Witness(Struct, frozen=True):
    """One rank's liveness endpoint. It serves `GET /boot_id`, from which a peer learns of the rank's exit."""

    address: Address
    boot_id: Id


class Target(Struct, frozen=True):
    """One rank of a decode worker, as a prefill worker needs to know it."""

    endpoint: Endpoint
    witness: Witness

    @property
    def addresses(self) -> list[Address]:
        return [address for address in (self.endpoint.address, self.witness.address) if address]

    def with_addresses(self, convert: Callable[[Address], Address]) -> "Target":
        """Returns a copy with `convert` applied to each address."""
        address = self.endpoint.address and convert(self.endpoint.address)
        witness = Witness(convert(self.witness.address), self.witness.boot_id)
        return Target(msgspec.structs.replace(self.endpoint, address=address), witness)


class Hello(Struct, frozen=True, tag=True):
    """The decode worker's heartbeat. Each one is complete, so a peer that has dropped it can pair again."""

    identity: Identity
    targets: Annotated[list[Target], Meta(min_length=1, max_length=64)]  # by rank
    rooms: list[Room]  # every room that waits for this prefill worker, including queued ones
    stages: Annotated[int, Meta(ge=1)] = 1  # the number of pipeline stages


class Heartbeat(Struct, frozen=True, tag=True):
    """The prefill worker's heartbeat. It lists the rooms of the last `Hello` whose request has arrived."""

    rooms: list[Room]


class Refused(Struct, frozen=True, tag=True):
    """The prefill worker's answer to a `Hello` from a worker that it cannot pair with."""

    reason: str


class Slots(Struct, frozen=True):
    """The pages of one layer group that the decode worker lacks, from one position to the prompt's end."""

    group: Count  # the layer group
    position: Count  # the index of the first page within the prompt
    pages: list[Count]  # page numbers in the decode worker's pool

    def place_of(self, position: int) -> int:
        """Returns a number that is unique to this page within the prompt, for checksums.

        Consecutive positions get consecutive numbers.
        """
        return self.group * 2**24 + position


class Reserve(Struct, frozen=True, tag=True):
    """The decode worker has reserved these pages for the prompt, so the prefill may start."""

    room: Room
    prompt_hash: Id
    ticket: Int63  # a random number that permits writes into these pages, like an RDMA rkey
    slots: list[Slots]  # one for each layer group
    checksum: bool = False
    adapter: Id | None = None  # the LoRA adapter's digest, which `prompt_hash` covers too

    @property
    def pages(self) -> list[int]:
        return [page for slots in self.slots for page in slots.pages]


class Accepted(Struct, frozen=True, tag=True):
    """Acknowledges a repeated `Reserve`. Usually `Done` arrives before `Reserve` has to be repeated."""

    room: Room


class Done(Struct, frozen=True, tag=True):
    """Every write has landed. It is a fence, and carries the result of the prefill."""

    room: Room
    ticket: Int63
    first_tokens: list[Count]  # one for each sample
    cached_tokens: Count
    checksums: list[int] | None = None  # one for each decode rank, if either worker asked for them
    logprobs: list[Logprobs] = []  # of the first tokens, if the request asks for them
    prompt_logprobs: list[PackedLogprobs] = []
    draft_state: bytes = b""  # with a draft head, its input at the prompt's last position


class Abort(Struct, frozen=True, tag=True):
    """Either worker has given the hand-off up. It is not a fence, because writes may still land."""

    room: Room
    failure: Failure | None  # None if the request was cancelled


class Closed(Struct, frozen=True, tag=True):
    """Acknowledges `Done` or `Abort`. From the prefill worker it is also a fence: no write can still land."""

    room: Room
    failure: Failure | None = None


Body = Hello | Heartbeat | Refused | Reserve | Accepted | Done | Abort | Closed


class Envelope(Struct, frozen=True):
    """Wraps a message with both boot ids, so that messages to or from an earlier process are dropped."""

    sender: Id
    receiver: Id
    body: Body


decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
