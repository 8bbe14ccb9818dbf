"""The cluster's secret, and the mutual TLS that follows from it."""

import base64
import hashlib
import hmac
import os
import secrets
from datetime import datetime, timezone
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from infercore.contract import ConfigError

VARIABLE = "INFERCORE_CLUSTER_TOKEN"
HOW_TO_GET_ONE = f"Run 'infercore token' once, and set {VARIABLE} to what it prints on every machine."
MEMBER_NAME = "member.infercore.invalid"
"""Every member's certificate has this name. Holding the secret is all that one proves."""

_PREFIX = "ic1-"  # the 1 is the version of the token's format, and of all that is derived from it
_SECRET_BYTES, _CHECK_BYTES = 32, 3
# Always valid, so that a machine with a wrong clock can join. A new token is what revokes.
_VALID = datetime(1970, 1, 1, tzinfo=timezone.utc), datetime(9999, 12, 31, tzinfo=timezone.utc)


def new_token() -> str:
    return _spell(secrets.token_bytes(_SECRET_BYTES))


class Trust:
    """Everyone with the token derives the same authority, and issues a certificate to itself."""

    def __init__(self, token: str) -> None:
        token = token.strip()
        try:
            self._secret = base64.b32decode(token.removeprefix(_PREFIX), casefold=True)[:_SECRET_BYTES]
        except ValueError:
            self._secret = b""
        # A password would not do: anyone who sees a handshake could try guesses at leisure.
        if len(self._secret) != _SECRET_BYTES or _spell(self._secret) != token:
            raise ConfigError(f"{VARIABLE} is not a whole token from 'infercore token'. Copy it again.")

    @property
    def cluster_id(self) -> str:
        """Public, and the same for all members."""
        return self._derive("cluster id")[:8].hex()

    @cached_property
    def pems(self) -> tuple[bytes, bytes, bytes]:
        """The authority's certificate, and this process's own key and certificate."""
        curve, pem = ec.SECP256R1(), serialization.Encoding.PEM
        authority = ec.derive_private_key(1 + int.from_bytes(self._derive("authority")[:31], "big"), curve)
        own = ec.generate_private_key(curve)

        def issue(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
            builder = x509.CertificateBuilder(
                _named(self.cluster_id), _named(name), key.public_key(), x509.random_serial_number(), *_VALID
            ).add_extension(x509.BasicConstraints(key is authority, None), critical=True)
            for extension in extensions:
                builder = builder.add_extension(extension, critical=False)
            return builder.sign(authority, hashes.SHA256()).public_bytes(pem)

        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        return (
            issue(self.cluster_id, authority),
            own.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
            issue(MEMBER_NAME, own, x509.SubjectAlternativeName([x509.DNSName(MEMBER_NAME)]), uses),
        )

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, f"infercore 1 {purpose}".encode(), "sha256")


def from_environment() -> Trust | None:
    token = os.environ.get(VARIABLE)
    return None if token is None else Trust(token)


def require_token(trust: Trust | None) -> Trust:
    if trust is None:
        raise ConfigError(f"Working with other machines needs a token. {HOW_TO_GET_ONE}")
    return trust


def _spell(secret: bytes) -> str:
    return _PREFIX + base64.b32encode(secret + hashlib.sha256(secret).digest()[:_CHECK_BYTES]).decode().lower()


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
