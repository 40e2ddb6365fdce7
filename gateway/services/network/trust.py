"""Whom each side trusts: the daemon the user's authorities, and a sandbox the proxy's as well."""

import os
import re
import ssl
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from gateway.core.grants import Grant
from gateway.core.settings import Settings
from gateway.system import toolchains
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import place_inside

if TYPE_CHECKING:
    from gateway.services.network.certificates import CertificateAuthority

# No one of these is read by every program.
VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE"),
)
MAX_BUNDLE_BYTES = 4 << 20
_SYSTEM_BUNDLES = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_BUNDLE = "ca-bundle.pem"  # Among the grant's files.
_THEN_OURS = b"# The authority of gatewayd's proxy:\n"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_DAY = 86400


class Issuer:
    """The daemon's certificate authority, which is loaded when a key is first hidden."""

    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        self._authority: CertificateAuthority | None = None
        self._own_thread = trio.CapacityLimiter(1)
        self._contexts: dict[str, tuple[int, ssl.SSLContext]] = {}  # With the day it was made.

    def _loaded(self) -> "CertificateAuthority":
        from gateway.services.network.certificates import CertificateAuthority

        self._authority = self._authority or CertificateAuthority(self._key_file)
        return self._authority

    async def certificate_for(self, hosts: Collection[str]) -> bytes:
        return await trio.to_thread.run_sync(
            lambda: self._loaded().certificate_for(hosts), limiter=self._own_thread
        )

    async def context_for(self, host: str) -> ssl.SSLContext:
        today = int(time.time() // _DAY)
        if host not in self._contexts or self._contexts[host][0] != today:
            context = await trio.to_thread.run_sync(
                lambda: self._loaded().context_for(host), limiter=self._own_thread
            )
            self._contexts[host] = today, context
        return self._contexts[host][1]


class Trust:
    """One grant's authorities: the system's, and those that the user's variables name."""

    def __init__(self, settings: Settings, grant: Grant, issuer: Issuer) -> None:
        self._settings, self._grant, self.issuer = settings, grant, issuer
        self._named: list[str] = []  # The user's files.
        self.left_out: list[str] = []  # Those to which an agent could add.
        self._covered: Collection[str] = ()
        self._verifying: ssl.SSLContext | None = None
        self._loading = trio.Lock()

    def take_in(self, environ: Mapping[str, str]) -> None:
        files = dict.fromkeys(environ[n] for n in VARIABLES if environ.get(n, "").startswith("/"))
        self.left_out = [file for file in files if self._settings.writable.holding(file)]
        self._named = [file for file in files if file not in self.left_out]

    @property
    def variables(self) -> dict[str, str]:
        return dict.fromkeys(VARIABLES, str(self._grant.directory.path / _BUNDLE))

    @property
    def mounts(self) -> list[Mount]:
        """The bundle over the system's, for a program that reads no variable, such as wget."""
        bundle = str(self._grant.directory.path / _BUNDLE)
        places = {place_inside(file) for file in _SYSTEM_BUNDLES if os.path.isfile(file)}
        return [Mount("read", place, bundle) for place in sorted(places)]

    async def cover(self, hosts: Collection[str]) -> None:
        """Write the sandbox's bundle, in which the proxy may speak for `hosts`."""
        if hosts != self._covered:
            roots = await trio.to_thread.run_sync(self._roots)
            ours = await self.issuer.certificate_for(hosts)
            self._grant.files.write(_BUNDLE, roots + _THEN_OURS + ours)
            self._covered, self._verifying = hosts, None

    async def verifying(self) -> ssl.SSLContext:
        """With which the daemon checks a host."""
        async with self._loading:
            if not self._verifying:
                self._verifying = await trio.to_thread.run_sync(lambda: _context(self._roots()))
            return self._verifying

    def _roots(self) -> bytes:
        """With those of its earlier launches, which a restarted daemon knows only from the file."""
        texts = []
        with suppress(OSError):
            texts.append(self._grant.files.read(_BUNDLE).partition(_THEN_OURS)[0])
        system = next(([file] for file in _SYSTEM_BUNDLES if os.path.isfile(file)), [])
        for file in (*self._named, *system):
            with suppress(OSError):
                texts.append(toolchains.read_real_file(os.path.realpath(file), MAX_BUNDLE_BYTES))
        found = _CERTIFICATE.findall(b"\n".join(texts).replace(b"\r", b""))
        return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))


@lru_cache(maxsize=4)
def _context(roots: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for certificate in _CERTIFICATE.findall(roots):
        with suppress(ssl.SSLError):  # One that is damaged must not take the others along.
            context.load_verify_locations(cadata=certificate.decode())
    return context
