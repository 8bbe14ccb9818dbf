"""Hosts and ports."""

import asyncio
import ipaddress
import re
import socket
from dataclasses import dataclass

import psutil

from infercore.cluster.errors import LinkError
from infercore.contract import ConfigError

DEFAULT_PORT = 7411
MAX_ADDRESSES = 32
"""Of one node."""

_FORM = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True, order=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, any_port: bool = False) -> "Address":
        """Read `HOST:PORT`, `[IPV6]:PORT`, or a host alone. With `any_port`, the port may be 0."""
        match = _FORM.fullmatch(text.strip())
        if match is None or not (not any_port) <= (port := int(match[3] or DEFAULT_PORT)) < 2**16:
            raise ConfigError(f"{text!r:.100} is not an address. Write it like 192.168.1.20:{DEFAULT_PORT}.")
        return cls(match[1] or match[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if self.ip is None else self.ip.is_loopback

    async def resolve(self) -> list["Address"]:
        """Ask the system, which unlike gRPC's own resolver knows names such as `laptop.local`."""
        if self.ip is not None:
            return [self]
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise LinkError(f"The name {self.host} is not known.") from None
        return list(dict.fromkeys(Address(str(entry[4][0]), self.port) for entry in found))


def own_hosts() -> list[str]:
    """The addresses of this machine's working interfaces, other than loopback and IPv6's link-local ones."""
    states = psutil.net_if_stats()
    hosts = []
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and interface in states and states[interface].isup:
                ip = ipaddress.ip_address(entry.address.partition("%")[0])
                if not ip.is_loopback and not (ip.version == 6 and ip.is_link_local):
                    hosts.append(ip)
    return [str(ip) for ip in sorted(set(hosts), key=lambda ip: (ip.version, ip))][:MAX_ADDRESSES]


def reachable_at(listening: Address) -> list[Address]:
    """The addresses at which others might find a server that listens at an IP address."""
    if listening.ip is not None and listening.ip.is_unspecified:
        return [Address(host, listening.port) for host in own_hosts() or ["127.0.0.1"]]
    return [listening]
