"""The cluster key, and what derives from it: HMACs for HTTP, and CURVE key pairs for ZMQ.

While the key is rotated a process holds two. It proves both and accepts either, but a ZMQ server has only one
key pair, which derives from the first.
"""

import hmac
from dataclasses import dataclass, field
from typing import Annotated, Self

import msgspec
import zmq
from zmq.utils import z85

from ..errors import SetupError

KEY_VARIABLE = "TWOSTROKE_CLUSTER_KEY"
MIN_KEY_LENGTH = 16

PublicKey = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class PublicKeys(msgspec.Struct, frozen=True):
    """What a process says of its ZMQ servers, so that any client with one of its keys can dial them."""

    server: PublicKey
    clients: Annotated[list[PublicKey], msgspec.Meta(max_length=2)]


@dataclass(frozen=True)
class KeyPair:
    public: bytes
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Credentials:
    """All that a ZMQ client needs for one server."""

    server_key: bytes
    own: KeyPair


@dataclass(frozen=True)
class Trust:
    keys: tuple[bytes, ...] = field(default=(), repr=False)  # none authenticates nothing

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `KEY`, `KEY,KEY` or nothing. No error repeats a part of the text."""
        keys = [key.strip() for key in text.split(",")] if text.strip() else []
        if len(keys) > 2:
            raise SetupError(
                f"{KEY_VARIABLE} holds {len(keys)} comma-separated keys; give one, or two to rotate"
            )
        if any(len(key) < MIN_KEY_LENGTH for key in keys):
            raise SetupError(
                f"each key in {KEY_VARIABLE} needs at least {MIN_KEY_LENGTH} characters; "
                "make one with `openssl rand -hex 32`"
            )
        return cls(tuple(key.encode(errors="surrogateescape") for key in keys))

    def sign(self, *parts: bytes) -> list[str]:
        """One HMAC for each key."""
        return [_hmac(key, b"signature", *parts).hex() for key in self.keys]

    def verify(self, signatures: list[str], *parts: bytes) -> bool:
        given = [signature for signature in signatures if signature.isascii()]
        return any(hmac.compare_digest(ours, theirs) for ours in self.sign(*parts) for theirs in given)

    @property
    def server_pair(self) -> KeyPair:
        return _key_pair(self.keys[0], b"server")

    @property
    def public_keys(self) -> PublicKeys | None:
        if not self.keys:
            return None
        return PublicKeys(self.server_pair.public.hex(), [each.own.public.hex() for each in self.guesses()])

    def credentials_for(self, server: PublicKeys | None) -> Credentials | None:
        """Takes what an authenticated server said of itself. Without a key, no credentials are needed."""
        if not self.keys:
            return None
        for guess in self.guesses():
            if server is not None and guess.own.public.hex() in server.clients:
                return Credentials(bytes.fromhex(server.server), guess.own)
        raise SetupError(f"its sockets take no cluster key of this process; check {KEY_VARIABLE} on both")

    def guesses(self) -> list[Credentials]:
        """For a server that has said nothing: one for each of our keys that may be its first."""
        return [Credentials(_key_pair(key, b"server").public, _key_pair(key, b"client")) for key in self.keys]


NO_KEY = Trust()


def _hmac(key: bytes, *parts: bytes) -> bytes:
    """Lengths keep the parts apart, so that no signature is good for another purpose."""
    return hmac.digest(key, b"".join(len(part).to_bytes(8) + part for part in parts), "sha256")


def _key_pair(key: bytes, side: bytes) -> KeyPair:
    secret = _hmac(key, b"curve", side)
    return KeyPair(z85.decode(zmq.curve_public(z85.encode(secret))), secret)
