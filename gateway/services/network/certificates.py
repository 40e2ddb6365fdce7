"""The certificate authority with which the proxy stands in for the hosts of hidden keys.

One key signs for all grants, but each grant trusts it by a certificate of its own, which is good
for that grant's hosts alone. This module is loaded on first use: its library takes 10 MiB.
"""

import os
import ssl
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gateway.core.hosts import address_in
from gateway.system import libc
from gateway.system.private_files import write_private_file

_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 30


def _named(text: str) -> x509.Name:
    """An X.509 name without a common name, which some clients test against name constraints."""
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, text)])


def _pem_of(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _load_or_make(file: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
        found = serialization.load_pem_private_key(file.read_bytes(), None)
        if isinstance(found, ec.EllipticCurvePrivateKey):
            return found
    key = ec.generate_private_key(ec.SECP256R1())
    write_private_file(file, _pem_of(key))
    return key


class CertificateAuthority:
    """The proxy's signing key, and the certificates made with it.

    The key outlasts a restart, because a program reads what it trusts only once.
    """

    def __init__(self, key_file: Path) -> None:
        self._key = _load_or_make(key_file)
        self._name = _named("gatewayd proxy")

    def certificate_for(self, hosts: Collection[str]) -> bytes:
        """The authority's own certificate, in PEM.

        It can vouch for `hosts`, and for no other name or address.
        """
        names: list[x509.GeneralName] = [x509.DNSName(h) for h in hosts if not address_in(h)]
        addresses = [x509.IPAddress(ip_network(host)) for host in hosts if address_in(host)]
        # A type of name that is not mentioned would be unconstrained.
        all_addresses = [x509.IPAddress(ip_network(every)) for every in ("0.0.0.0/0", "::/0")]
        constraints = x509.NameConstraints(
            [*(names or [x509.DNSName("invalid")]), *addresses],
            None if addresses else all_addresses,
        )
        signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            self._draft(self._name, self._key, _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
            .add_extension(constraints, critical=True)
        )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def context_for(self, host: str) -> ssl.SSLContext:
        """A TLS server context with which to answer as `host`. Its key never reaches a disk."""
        key, address = ec.generate_private_key(ec.SECP256R1()), address_in(host)
        name = x509.IPAddress(address) if address else x509.DNSName(host)
        builder = (
            self._draft(_named("gatewayd"), key, _SERVER_DAYS)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        )
        certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(libc.memfd_create(b"gatewayd"), "wb") as file:
            os.write(file.fileno(), certificate + _pem_of(key))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
    ) -> x509.CertificateBuilder:
        """An unsigned certificate with both key identifiers, which Python 3.13 insists on."""
        now, public = datetime.now(UTC), key.public_key()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
        )
