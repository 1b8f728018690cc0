"""Reads SGLang's `bootstrap_host`, `bootstrap_port` and `bootstrap_room` fields into hand-offs.

A proxy such as `--mini-lb` or SGLang's router posts the same body to a prefill and a decode worker. These
fields tell the prefill worker to export the prompt's KV, and the decode worker where to import it from.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Protocol, cast

from msgspec import Meta

from ...net.address import Address, bare_host
from ...protocol.engine import Export, Import, Int63, Role
from ..errors import ApiError
from .prompt import per_prompt

ROLE_HEADER = "X-Twostroke-Role"
# Is sent with `/health`, so that a proxy without the API key can route by name.
MODEL_HEADER = "X-Twostroke-Model"
_NO_TRANSFER_HOST = "2.2.2.2"  # SGLang's placeholder in warm-up and health requests, which have no hand-off

_Host = Annotated[str, Meta(min_length=1, max_length=255)]
_Port = Annotated[int, Meta(ge=1, le=65535)]
Hosts = _Host | list[_Host] | None
Ports = _Port | list[_Port | None] | None
Rooms = Int63 | list[Int63] | None


class HandoffFields(Protocol):
    """A request body that has the three bootstrap fields."""

    bootstrap_host: Hosts
    bootstrap_port: Ports
    bootstrap_room: Rooms


def handoff_role(role: Role | None, headers: Mapping[str, str]) -> Role | None:
    """Returns the role that this worker plays for a request.

    A worker that has switched roles can play either, so our proxy names one in a header. Without the header,
    the worker plays the role that it started with.
    """
    if (named := headers.get(ROLE_HEADER)) is None or role not in ("prefill", "decode"):
        return role
    if named not in ("prefill", "decode"):
        raise ApiError(400, f"{ROLE_HEADER} must be prefill or decode, not {named[:20]!r}")
    return cast(Role, named)


def handoffs(
    body: HandoffFields, role: Role | None, default_port: int, prompts: int, choices: int
) -> list[Export | Import | None]:
    """Returns one hand-off for each prompt, which all its samples share.

    A single `bootstrap_room` is counted up for each prompt, so that both workers derive the same numbers.
    """
    hosts, ports, rooms = body.bootstrap_host, body.bootstrap_port, body.bootstrap_room
    if hosts is None and ports is None and rooms is None:
        return [None] * prompts
    if role not in ("prefill", "decode"):
        param = "bootstrap_host" if hosts else "bootstrap_port" if rooms is None else "bootstrap_room"
        server = "a router, which pairs its workers itself" if role is None else "a worker without a role"
        raise ApiError(400, f"`{param}` is not supported by {server}", param)
    if isinstance(rooms, int):
        rooms = [(rooms + index) % 2**63 for index in range(prompts)]

    def expand(given: Any, param: str) -> list[Any]:
        if isinstance(given, list) and len(given) == choices:  # SGLang's router sends one for each sample
            return given[:prompts]
        return per_prompt(given, prompts, f"bootstrap_{param}")

    fields = zip(expand(hosts, "host"), expand(ports, "port"), expand(rooms, "room"), strict=True)
    result = [_handoff(role, host, port or default_port, room) for host, port, room in fields]
    used_rooms = [handoff.room for handoff in result if handoff]
    if len(set(used_rooms)) < len(used_rooms):
        raise ApiError(400, "`bootstrap_room` gives two prompts the same room", "bootstrap_room")
    return result


def first_handoff(body: object, role: Role | None, default_port: int) -> Export | Import | None:
    """Returns the first hand-off of a body that this worker has refused, if the body names a valid one.

    Failing that one hand-off is enough, because one failed prompt ends the other worker's whole request.
    """
    rooms = getattr(body, "bootstrap_room", None)
    if rooms is None or rooms == []:
        return None
    try:
        return handoffs(
            cast(HandoffFields, body), role, default_port, 1, len(rooms) if isinstance(rooms, list) else 1
        )[0]
    except ApiError:  # the other worker refuses these fields too
        return None


def _handoff(role: Role, host: str | None, port: int, room: int | None) -> Export | Import | None:
    if host == _NO_TRANSFER_HOST:
        return None
    if room is None:
        raise ApiError(400, "`bootstrap_room` is required with the other bootstrap fields", "bootstrap_room")
    if host is None:
        if role == "prefill":
            return Export(room)
        raise ApiError(400, "`bootstrap_host` is required with `bootstrap_room`", "bootstrap_host")
    try:  # both workers check the host, so that neither waits for a peer that has refused
        address = Address.parse(str(Address(bare_host(host), port)))
    except ValueError:
        message = f"`bootstrap_host` must be a host name or an IP address, not {host!r}"
        raise ApiError(400, message, "bootstrap_host") from None
    return Export(room) if role == "prefill" else Import(room, address)
