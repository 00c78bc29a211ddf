"""Trial TLS handshakes on loopback, which tell whether this gRPC can use a certificate's keys.

gRPC accepts keys with which it then fails every handshake, and its releases may differ in which, so no list is kept.
Each key is tried in a stand-in certificate, so that host names and absent authorities play no part. The trial is a
process of its own because a reload runs on one of gRPC's threads, while the others may be waiting for it.
"""

from __future__ import annotations

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID

_HOST = "trial.invalid"
_HANDSHAKE_SECONDS = 20
_PEM = serialization.Encoding.PEM
_SAFE_KEYS = "use RSA, P-256 or P-384"


def chain_problem(chain_pem: bytes, key_pem: bytes) -> str | None:
    """Why no client would accept this chain, as the rest of a sentence that starts with its file's name."""
    leaf, *issuers = chain = x509.load_pem_x509_certificates(chain_pem)
    if leaf.not_valid_after_utc < datetime.now(UTC):
        return f"expired on {leaf.not_valid_after_utc:%Y-%m-%d at %H:%M} UTC"
    for usages in (each.value for each in leaf.extensions if isinstance(each.value, x509.ExtendedKeyUsage)):
        if ExtendedKeyUsageOID.SERVER_AUTH not in usages:
            return "is not for a server: its extended key usage lacks serverAuth"
    if not _connects(key_pem, _ordinary_key()):
        is_pss = leaf.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSASSA_PSS
        kind = "RSA-PSS" if is_pss else _kind(leaf.public_key())
        return f"has a key of type {kind}, with which gRPC fails every handshake: {_SAFE_KEYS}"
    signers: list[Any] = [each.public_key() for each in issuers]
    # The root is seldom in the file, but this signature names its type.
    if chain[-1].signature_algorithm_oid == x509.SignatureAlgorithmOID.ED448:
        signers.append(ed448.Ed448PrivateKey.generate().public_key())
    if unusable := [signer for signer in signers if not _verifies(signer)]:
        return f"is signed by a key of type {_kind(unusable[0])}, which gRPC cannot verify: {_SAFE_KEYS}"
    return None


def authorities_problem(authorities_pem: bytes) -> str | None:
    """Likewise for the clients' authorities, of which one that works is enough."""
    signers = [each.public_key() for each in x509.load_pem_x509_certificates(authorities_pem)]
    if any(map(_verifies, signers)):
        return None
    return f"has a key of type {_kind(signers[0])}, which gRPC cannot verify: {_SAFE_KEYS}"


def _verifies(signer: object) -> bool:
    """An authority's private key is not here, so a new one of the same type signs."""
    stand_in: Any
    match signer:
        case ec.EllipticCurvePublicKey():
            stand_in = ec.generate_private_key(signer.curve)
        case ed25519.Ed25519PublicKey():
            stand_in = ed25519.Ed25519PrivateKey.generate()
        case ed448.Ed448PublicKey():
            stand_in = ed448.Ed448PrivateKey.generate()
        case _:  # RSA, which takes seconds to generate.
            return True
    return _connects(_key_pem(_ordinary_key()), stand_in)


def _connects(key_pem: bytes, authority_key: Any) -> bool:
    public_key = serialization.load_pem_private_key(key_pem, None, unsafe_skip_rsa_key_validation=True).public_key()
    root = _certificate("authority", authority_key.public_key(), authority_key, x509.BasicConstraints(True, None))
    leaf = _certificate(_HOST, public_key, authority_key, x509.SubjectAlternativeName([x509.DNSName(_HOST)]))
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    try:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key_pem, leaf)]))
    except RuntimeError:
        return False
    server.start()
    options = [("grpc.ssl_target_name_override", _HOST), ("grpc.enable_http_proxy", 0)]
    try:
        with grpc.secure_channel(f"127.0.0.1:{port}", grpc.ssl_channel_credentials(root), options) as channel:
            method: Any = channel.unary_unary("/trial/Nothing")
            return method.future(b"", timeout=_HANDSHAKE_SECONDS).code() is not grpc.StatusCode.UNAVAILABLE
    finally:
        server.stop(None)


def _certificate(subject: str, public_key: Any, authority_key: Any, extension: x509.ExtensionType) -> bytes:
    now, day = datetime.now(UTC), timedelta(days=1)
    issuer, name = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", subject))
    builder = x509.CertificateBuilder(issuer, name, public_key, x509.random_serial_number(), now - day, now + day)
    digest = hashes.SHA256() if isinstance(authority_key, ec.EllipticCurvePrivateKey) else None
    return builder.add_extension(extension, critical=False).sign(authority_key, digest).public_bytes(_PEM)


def _ordinary_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _kind(key: object) -> str:
    return (
        key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else type(key).__name__.removesuffix("PublicKey")
    )


def main() -> None:
    """Reads three PEM files' contents, and writes the problem of the chain and that of the authorities."""
    chain, key, authorities = pickle.load(sys.stdin.buffer)
    if not _connects(_key_pem(_ordinary_key()), _ordinary_key()):
        sys.exit("no handshake on loopback succeeds, whatever the key")
    pickle.dump((chain_problem(chain, key), authorities and authorities_problem(authorities)), sys.stdout.buffer)


if __name__ == "__main__":
    main()
