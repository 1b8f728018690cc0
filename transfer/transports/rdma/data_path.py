"""Chooses the data path of Mooncake or NIXL (RDMA, NVLink or TCP), and the address that it advertises."""

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ....common.errors import SetupError
from ....common.net.address import is_loopback, is_wildcard, resolve
from ..interface import TransportOptions
from .nics import Nic


@dataclass(frozen=True)
class DataPath:
    """How one rank's transfer engine reaches its peers. `nics` is empty unless the path is RDMA."""

    kind: Literal["rdma", "nvlink", "tcp"]
    nics: tuple[Nic, ...]
    ip: str  # the address that peers connect to

    @property
    def nic_names(self) -> tuple[str, ...]:
        return tuple(nic.name for nic in self.nics)


def choose_data_path(options: TransportOptions, on_gpu: bool, nics: Sequence[Nic]) -> DataPath:
    """Chooses RDMA if there are NICs, otherwise NVLink for a GPU worker on loopback, otherwise TCP."""
    ip = _advertised_ip(options)
    if nics:
        return DataPath("rdma", tuple(nics), ip)
    if options.require_rdma:
        raise SetupError(
            "--require-rdma is set, but this host has no usable RDMA NIC; twostroke doctor tells why"
        )
    # NVLink cannot reach another host, and only a worker on loopback is sure to have no peer on one.
    return DataPath("nvlink" if on_gpu and is_loopback(ip) else "tcp", (), ip)


def interfaces() -> dict[str, str]:
    """Returns the interface of each IP address of this host that is up and not link-local."""
    states = psutil.net_if_stats()
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and not ipaddress.ip_address(entry.address).is_link_local
    }


def _advertised_ip(options: TransportOptions) -> str:
    """Returns the IP address that Mooncake or NIXL tells its peers, which cannot be a wildcard.

    If both flags are wildcards, it takes the address on the default route, or else the only external address.
    """
    for host in (options.advertised_host, options.host):
        if not is_wildcard(host):
            return resolve(host)
    dual_stack = ":" in options.host
    external = {ip: name for ip, name in interfaces().items() if not is_loopback(ip)}
    for ipv6 in (True, False) if dual_stack else (False,):
        found = [ip for ip in external if (":" in ip) == ipv6]
        routed = [ip for ip in found if external[ip] in _default_interfaces(ipv6)]
        if routed or len(found) == 1:
            return (routed or found)[0]
        if found:
            raise SetupError(f"this host is at {' or '.join(found)}; choose one with --advertise-host")
    return "::1" if dual_stack else "127.0.0.1"


def _default_interfaces(ipv6: bool) -> set[str]:
    """Returns the interfaces that have a default route."""
    table = Path("/proc/thread-self/net", "ipv6_route" if ipv6 else "route")
    rows = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    mask, interface = (1, -1) if ipv6 else (7, 0)
    return {row[interface] for row in rows if not row[mask].strip("0")}
