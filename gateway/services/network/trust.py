"""The TLS certificate authorities that each side trusts.

The daemon trusts the user's authorities. A sandbox trusts those, and the proxy's as well.
"""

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

# The variables that name a CA bundle. No one of them is read by every program.
BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "CODEX_CA_CERTIFICATE",
)
MAX_BUNDLE_BYTES = 4 << 20
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_BUNDLE = "ca-bundle.pem"  # Among the grant's files.
_PROXY_CA_HEADING = b"# The authority of gatewayd's proxy:\n"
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
        self.left_out: list[str] = []  # The user's files that an agent could write to.
        self._covered: Collection[str] = ()
        self._client_context: ssl.SSLContext | None = None
        self._load_lock = trio.Lock()

    def find_user_bundles(self, environ: Mapping[str, str]) -> None:
        files = dict.fromkeys(
            environ[n] for n in BUNDLE_VARIABLES if environ.get(n, "").startswith("/")
        )
        self.left_out = [file for file in files if self._settings.writable.holding(file)]
        self._named = [file for file in files if file not in self.left_out]

    @property
    def variables(self) -> dict[str, str]:
        return dict.fromkeys(BUNDLE_VARIABLES, str(self._grant.directory.path / _BUNDLE))

    @property
    def mounts(self) -> list[Mount]:
        """Mounts of the bundle over the system's, for a program that reads no variable (wget)."""
        bundle = str(self._grant.directory.path / _BUNDLE)
        places = {place_inside(file) for file in _SYSTEM_BUNDLES if os.path.isfile(file)}
        return [Mount("read", place, bundle) for place in sorted(places)]

    async def write_bundle(self, hosts: Collection[str]) -> None:
        """Write the sandbox's CA bundle, in which the proxy may speak for `hosts`."""
        if hosts != self._covered:
            roots = await trio.to_thread.run_sync(self._roots)
            ours = await self.issuer.certificate_for(hosts)
            self._grant.files.write(_BUNDLE, roots + _PROXY_CA_HEADING + ours)
            self._covered, self._client_context = hosts, None

    async def client_context(self) -> ssl.SSLContext:
        """The TLS client context with which the daemon verifies a host."""
        async with self._load_lock:
            if not self._client_context:
                self._client_context = await trio.to_thread.run_sync(
                    lambda: _context(self._roots())
                )
            return self._client_context

    def _roots(self) -> bytes:
        """The trusted root certificates, in PEM.

        They include those of the grant's earlier launches, which a restarted daemon knows only from
        the bundle.
        """
        texts = []
        with suppress(OSError):
            texts.append(self._grant.files.read(_BUNDLE).partition(_PROXY_CA_HEADING)[0])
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
