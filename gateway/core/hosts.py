"""Host names, ports and addresses, and the rules that name them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal, NamedTuple

from gateway.core.errors import invalid_params

USUAL_PORTS = (80, 443)
LOCALHOST = "localhost"
MAX_HOST_RULES = 1024  # In one list.
_MAX_NAME_CHARACTERS = 253
_NAME = re.compile(r"(?!-)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# The C library would read a name that ends so, such as 0x7f.1, as an address.
_ENDS_IN_NUMBER = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)$")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:\[\]]*))(?::([0-9]{1,5}))?")
_SAME_AS_LOCALHOST = (LOCALHOST, "127.0.0.1", "::1")
_THIS_NETWORK = ip_network("0.0.0.0/8")
_NAT64 = ip_network("64:ff9b::/96")

Address = IPv4Address | IPv6Address
AddressKind = Literal["public", "private", "local"]


def address_in(host: str) -> Address | None:
    """The IP address that `host` spells, or None if it is a name."""
    if ":" in host or host[-1:].isdigit():
        with suppress(ValueError):
            return ip_address(host)
    return None


def kind_of(address: Address) -> AddressKind:
    """Whether an address is public, private or local.

    `local` is this machine and its link, where a cloud keeps its metadata service.
    """
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    is_this_machine = address.is_loopback or address.is_unspecified or address in _THIS_NETWORK
    if is_this_machine or address.is_link_local or address.is_multicast:
        return "local"
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    return "public" if address.is_global and not is_site_local else "private"


@lru_cache(maxsize=256)
def host_named(text: str) -> str:
    """The one spelling of a name or an address: ASCII, in lower case, without a final dot."""
    if len(text) <= _MAX_NAME_CHARACTERS + 1:
        if (address := address_in(text)) and "%" not in text:
            return str(getattr(address, "ipv4_mapped", None) or address)
        with suppress(UnicodeError):
            name = text.encode("idna").decode().lower().removesuffix(".")
            is_short = len(name) <= _MAX_NAME_CHARACTERS
            if is_short and _NAME.fullmatch(name) and not _ENDS_IN_NUMBER.search(name):
                return name
    raise invalid_params(f"{text[:_MAX_NAME_CHARACTERS]!a} is neither a host's name nor an address")


def _split(text: str) -> tuple[str, int | None]:
    parts = _HOST_AND_PORT.fullmatch(text)
    if not parts or "/" in text or (parts[3] and not 0 < int(parts[3]) < 65536):
        raise invalid_params(
            f"{text[:_MAX_NAME_CHARACTERS]!a} is not HOST or HOST:PORT, such as example.com, "
            "localhost:5432 or [2001:db8::1]:443"
        )
    return parts[1] or parts[2], int(parts[3]) if parts[3] else None


def _joined(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def is_same_host(one: str, other: str) -> bool:
    return one == other or (one in _SAME_AS_LOCALHOST and other in _SAME_AS_LOCALHOST)


class Destination(NamedTuple):
    """The host and port to which a program wants to connect."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, usual_port: int = 443) -> "Destination":
        host, port = _split(text)
        return cls(host_named(host), port or usual_port)

    def __str__(self) -> str:
        return _joined(self.host, self.port)

    @property
    def rule(self) -> "HostRule":
        """The simplest rule that allows this destination."""
        is_usual = self.port in USUAL_PORTS and not is_same_host(self.host, LOCALHOST)
        return HostRule(self.host, None if is_usual else self.port)


class HostRule(NamedTuple):
    """A rule that allows `HOST` or `*.DOMAIN`, with or without `:PORT`; after `!`, it refuses."""

    host: str
    port: int | None = None  # None allows the usual ports, and refuses all.
    is_wildcard: bool = False
    refuses: bool = False

    @staticmethod
    @lru_cache(maxsize=4 * MAX_HOST_RULES)
    def parse(text: str) -> "HostRule":
        pattern, port = _split(text.removeprefix("!"))
        is_wildcard = pattern.startswith("*.")
        if "*" in pattern.removeprefix("*."):
            raise invalid_params(f"{text[:_MAX_NAME_CHARACTERS]!a}: a wildcard is `*.DOMAIN`")
        host = host_named(pattern.removeprefix("*."))
        if is_wildcard and address_in(host):
            raise invalid_params(f"{text!a}: a wildcard needs a domain, and not an address")
        return HostRule(host, port, is_wildcard, text.startswith("!"))

    def __str__(self) -> str:
        start = ("!" if self.refuses else "") + ("*." if self.is_wildcard else "")
        return start + _joined(self.host, self.port)

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else USUAL_PORTS

    def matches(self, destination: Destination) -> bool:
        if destination.port not in self.ports and (self.port or not self.refuses):
            return False
        if self.is_wildcard:
            return destination.host.endswith(f".{self.host}")
        return is_same_host(destination.host, self.host)


def parsed(rules: Iterable[str]) -> tuple[HostRule, ...]:
    found = tuple(map(HostRule.parse, rules))
    if len(found) > MAX_HOST_RULES:
        raise invalid_params(f"a list has at most {MAX_HOST_RULES} host rules")
    return found


def appended(earlier: Iterable[str], later: Iterable[str]) -> tuple[str, ...]:
    """Both lists of rules, each rule only at its last place, since the last match decides."""
    return tuple(reversed(dict.fromkeys(reversed([*earlier, *later]))))
