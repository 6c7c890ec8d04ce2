"""Keys and X.509 certificates, all as PEM. P-256, since gRPC takes no Ed25519."""

import hashlib
import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_PEM = serialization.Encoding.PEM
_LIFETIME = timedelta(days=3650)  # the roster, not the certificate, says who is still welcome
_CLOCK_SKEW = timedelta(days=2)


def new_key() -> bytes:
    return _key_text(ec.generate_private_key(ec.SECP256R1()))


def key_from_token(token: str) -> bytes:
    """Lets the holder of a token shake hands under mutual TLS before it has a certificate of its own."""
    number = int.from_bytes(hashlib.sha256(b"fedloom ticket " + token.encode()).digest()[:31]) + 1
    return _key_text(ec.derive_private_key(number, ec.SECP256R1()))


def public_key(key: bytes) -> bytes:
    return _public_text(_private(key).public_key())


def certified_key(certificate: bytes) -> bytes:
    """The public key that a certificate vouches for."""
    key = x509.load_pem_x509_certificate(certificate).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return _public_text(key)


def issued_to(certificate: bytes) -> str:
    return str(next(iter(x509.load_pem_x509_certificate(certificate).subject)).value)


def fingerprint(public: bytes) -> str:
    """Of a public key."""
    encoded = _public(public).public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def new_authority(key: bytes) -> bytes:
    private = _private(key)
    name = _name(f"fedloom authority {fingerprint(public_key(key))[:16]}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    draft = _draft(name, name, private.public_key()).add_extension(usage, critical=True)
    return _signed(draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True), private)


def certify(authority: bytes, authority_key: bytes, public: bytes, name: str, hosts: Sequence[str] = ()) -> bytes:
    """With `hosts`, a server's certificate; without, one that is good only for dialling."""
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
    draft = _draft(_name(name), x509.load_pem_x509_certificate(authority).subject, _public(public))
    draft = draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if hosts:
        draft = draft.add_extension(x509.SubjectAlternativeName([_host(host) for host in hosts]), critical=False)
    return _signed(draft, _private(authority_key))


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    draft = x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFETIME
    )
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _signed(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> bytes:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return draft.add_extension(issuer, critical=False).sign(key, hashes.SHA256()).public_bytes(_PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, password=None)
    if not isinstance(loaded, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return loaded


def _public(public: bytes) -> ec.EllipticCurvePublicKey:
    loaded = serialization.load_pem_public_key(public)
    if not (isinstance(loaded, ec.EllipticCurvePublicKey) and isinstance(loaded.curve, ec.SECP256R1)):
        raise ValueError("not a P-256 key")
    return loaded


def _key_text(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _public_text(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
