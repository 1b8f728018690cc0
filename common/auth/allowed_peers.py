"""Decides which IP addresses a router or worker may connect to (`--allowed-peers`).

Requests and peers supply addresses, such as `bootstrap_host`, so each one is checked before it is dialled.
That prevents server-side request forgery.
"""

import ipaddress
from typing import Self

import msgspec

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_MAPPED_PREFIX_BITS = 96
_BROADCAST = ipaddress.ip_network("255.255.255.255")


class AllowedPeers(msgspec.Struct, frozen=True):
    """An allow list of networks. Link-local addresses are refused unless a link-local entry lists them."""

    networks: tuple[str, ...] = ()  # if empty, every unicast address but a link-local one is allowed

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a comma-separated list of IP addresses and CIDR networks."""
        networks = []
        for entry in text.split(","):
            try:
                network = _network(entry.strip())
            except ValueError:
                raise ValueError(
                    f"{entry!r} is neither an IP address nor a network such as 10.0.0.0/8"
                ) from None
            if _is_not_unicast(network):
                raise ValueError(f"{entry!r} is multicast or unspecified, and can never be a peer")
            networks.append(str(network))
        return cls(tuple(networks))

    def __str__(self) -> str:
        return ",".join(self.networks)

    def refusal(self, ip: str) -> str | None:
        """Returns why the IP address may not be dialled, or None if it may.

        Callers resolve a name first and then dial the address that passed, since DNS may change its answer.
        """
        try:
            peer = _network(str(ipaddress.ip_address(ip)))
        except ValueError:
            return f"{ip!r} is not an IP address"
        if _is_not_unicast(peer):
            return f"{ip} is a multicast, broadcast or unspecified address, which is never dialled"
        listed = [network for network in map(_network, self.networks) if peer.network_address in network]
        # Cloud metadata services are link-local, and a list such as 0.0.0.0/0 does not mean to include them.
        if peer.is_link_local and not any(network.is_link_local for network in listed):
            return f"{ip} is a link-local address, which is dialled only if --allowed-peers lists it"
        if self.networks and not listed:
            return f"{ip} is not among --allowed-peers {self}"
        return None


ANY_PEER = AllowedPeers()


def _network(text: str) -> _Network:
    """Parses a network. An IPv4-mapped IPv6 one is converted to IPv4, because that is how it is dialled."""
    network = ipaddress.ip_network(text)
    if network.version == 6 and (mapped := network.network_address.ipv4_mapped) is not None:
        return ipaddress.IPv4Network((mapped, network.prefixlen - _MAPPED_PREFIX_BITS))
    return network


def _is_not_unicast(network: _Network) -> bool:
    return network.is_multicast or network.is_unspecified or network == _BROADCAST
