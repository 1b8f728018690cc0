"""Decides which addresses and host names images may be fetched from. `fetching.py` asks before it connects.

A URL comes from a client, and must not let that client reach what only the server can: its own ports, the
cluster's network, or a cloud's metadata service.
"""

import ipaddress
from collections.abc import Iterable

from yarl import URL

_IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
# Python counts these as global: IETF's protocol addresses in its older releases, and Azure's host service.
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "168.63.129.16/32")))


class AddressPolicy:
    """Allows public addresses and the listed networks. If `domains` has any, the host must be among them."""

    def __init__(self, domains: Iterable[str], networks: Iterable[str]) -> None:
        self._domains = frozenset(_canonical_host(URL.build(host=each.strip("[]"))) for each in domains)
        self._networks = tuple(map(ipaddress.ip_network, networks))

    def allows_host(self, url: URL) -> bool:
        return not self._domains or _canonical_host(url) in self._domains

    def allows_address(self, ip: str) -> bool:
        """Returns whether a socket may connect to this address. Anything but an IP address is refused."""
        try:
            address = _final_destination(ipaddress.ip_address(ip))
        except ValueError:
            return False
        if address.is_multicast or address.is_unspecified:
            return False
        listed = [network for network in self._networks if address in network]
        # Metadata services are link-local, and a list such as 0.0.0.0/0 does not mean to include them.
        if address.is_link_local:
            return any(network.is_link_local for network in listed)
        return bool(listed) or _is_public(address)


def _final_destination(address: _IpAddress) -> _IpAddress:
    """Returns the IPv4 address that an IPv4-mapped, 6to4 or NAT64 address leads to, or else the address."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: _IpAddress) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def _canonical_host(url: URL) -> str:
    return (url.raw_host or "").removesuffix(".")
