"""The cluster key, a shared secret by which routers and workers authenticate each other.

HTTP calls are signed with HMACs of it (`signed_http.py`), and ZMQ sockets use CURVE key pairs that derive
from it (`zmq_curve.py`). During a key rotation a process holds two keys. It signs with both and accepts
either, but a ZMQ server has only one key pair, which derives from the first.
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
    """The CURVE public keys that a process publishes, so that a peer with one of its keys can connect."""

    server: PublicKey  # the key of its ZMQ servers
    clients: Annotated[list[PublicKey], msgspec.Meta(max_length=2)]  # the client keys that they accept


@dataclass(frozen=True)
class KeyPair:
    """A CURVE key pair, as raw bytes."""

    public: bytes
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Credentials:
    """What a ZMQ client needs to connect to one server: the server's public key, and its own key pair."""

    server_key: bytes
    own: KeyPair


@dataclass(frozen=True)
class ClusterKeys:
    """The cluster keys of this process: none, one, or two during a rotation."""

    keys: tuple[bytes, ...] = field(default=(), repr=False)  # without a key, nothing is authenticated

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `KEY`, `KEY,KEY` or an empty text. Errors never quote the text, which is secret."""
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
        """Returns one HMAC of the parts for each key."""
        return [_hmac(key, b"signature", *parts).hex() for key in self.keys]

    def verify(self, signatures: list[str], *parts: bytes) -> bool:
        """Returns whether any of the signatures matches any of our keys."""
        given = [signature for signature in signatures if signature.isascii()]
        return any(hmac.compare_digest(ours, theirs) for ours in self.sign(*parts) for theirs in given)

    @property
    def server_pair(self) -> KeyPair:
        return _key_pair(self.keys[0], b"server")

    @property
    def public_keys(self) -> PublicKeys | None:
        if not self.keys:
            return None
        return PublicKeys(
            self.server_pair.public.hex(), [each.own.public.hex() for each in self.candidate_credentials()]
        )

    def credentials_for(self, server: PublicKeys | None) -> Credentials | None:
        """Returns the credentials for a server that published these keys, or None if we have no cluster key.

        The public keys must come from an authenticated reply.
        """
        if not self.keys:
            return None
        for candidate in self.candidate_credentials():
            if server is not None and candidate.own.public.hex() in server.clients:
                return Credentials(bytes.fromhex(server.server), candidate.own)
        raise SetupError(
            f"its sockets accept none of this process's cluster keys; check {KEY_VARIABLE} on both"
        )

    def candidate_credentials(self) -> list[Credentials]:
        """Returns the credentials to try on a server that has published no keys: one for each of ours."""
        return [Credentials(_key_pair(key, b"server").public, _key_pair(key, b"client")) for key in self.keys]


NO_KEY = ClusterKeys()


def _hmac(key: bytes, *parts: bytes) -> bytes:
    """Returns an HMAC of the parts. Each is prefixed with its length, so different lists never collide."""
    return hmac.digest(key, b"".join(len(part).to_bytes(8) + part for part in parts), "sha256")


def _key_pair(key: bytes, side: bytes) -> KeyPair:
    secret = _hmac(key, b"curve", side)
    return KeyPair(z85.decode(zmq.curve_public(z85.encode(secret))), secret)
