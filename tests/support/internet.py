"""A small internet in a network namespace of its own. `servers.py` says what answers there."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.needs import need_program
from tests.support.real_agents import Model

PUBLIC, PRIVATE, LINK_LOCAL = "11.22.33.44", "10.9.0.1", "169.254.7.7"
CERTIFIED = (
    *("example.test", "*.example.test", "*.other.test", "localhost"),
    *("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com"),
)
_PEM = serialization.Encoding.PEM


def _write_certificates(folder):
    now, keys = datetime.now(UTC), [ec.generate_private_key(ec.SECP256R1()) for _ in "12"]
    names = [x509.Name.from_rfc4514_string(f"O={name}") for name in ("tests", "server")]
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(keys[0].public_key())
    signs = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    extensions = (
        [(x509.BasicConstraints(True, None), True), (signs, True)],
        [(x509.SubjectAlternativeName(map(x509.DNSName, CERTIFIED)), False), (issuer, False)],
    )
    made = []
    for key, name, its_own in zip(keys, names, extensions, strict=True):
        valid = now - timedelta(1), now + timedelta(1)
        builder = x509.CertificateBuilder(names[0], name, key.public_key(), len(made) + 1, *valid)
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        for extension, is_critical in (*its_own, (identifier, False)):
            builder = builder.add_extension(extension, is_critical)
        made.append(builder.sign(keys[0], hashes.SHA256()).public_bytes(_PEM))
    private = keys[1].private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "authority.pem").write_bytes(made[0])
    (folder / "server.pem").write_bytes(made[1] + private)


class Internet(Model):
    """With the scripted model, at its makers' names."""

    def __init__(self, folder):
        need_program("unshare"), need_program("nsenter")
        self.folder, self.authority = folder, folder / "authority.pem"
        folder.mkdir()
        _write_certificates(folder)
        script = Path(__file__).with_name("servers.py")
        self._process = subprocess.Popen(
            ["unshare", "-Ucnm", "--keep-caps", sys.executable, script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"serving\n"
        enter = f"nsenter -U -n -m --preserve-credentials -t{self._process.pid}"
        self.beside = ["sh", "-c", f'exec {enter} env -C "$PWD" "$@"', "sh"]

    def connect(self, daemon):
        """Put the daemon and its commands there, as those of a user who trusts its authority."""
        daemon.prefix = self.beside
        names = "SSL_CERT_FILE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT"
        daemon.env |= dict.fromkeys(names.split(), str(self.authority))

    def seen(self, kind):
        file = self.folder / "seen.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [row for row in map(json.loads, lines) if row["kind"] == kind]

    def fetch(self, url):
        """From outside any sandbox."""
        command = [*self.beside, "curl", "-q", "--noproxy", "*", "-sm", "20", url]
        return subprocess.run(command, capture_output=True, text=True).stdout
