"""A certificate with which no client could connect is refused."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub
from modelkiln_service.server.config.settings import SettingsError
from modelkiln_service.server.rpc.auth import tls_credentials
from modelkiln_service.server.rpc.tls_trial import authorities_problem, chain_problem

KEYS = {
    "rsa1024": lambda: rsa.generate_private_key(65537, 1024),
    "rsa2048": lambda: rsa.generate_private_key(65537, 2048),
    "secp256r1": lambda: ec.generate_private_key(ec.SECP256R1()),
    "secp384r1": lambda: ec.generate_private_key(ec.SECP384R1()),
    "secp521r1": lambda: ec.generate_private_key(ec.SECP521R1()),
    "secp256k1": lambda: ec.generate_private_key(ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
}


class Identity:
    def __init__(self, kind="secp256r1", issuer=None, name="localhost", days=1, usage=None):
        self.key, self.name = KEYS[kind](), x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = issuer or self, datetime.now(UTC)
        validity = now - timedelta(2), now + timedelta(days)
        builder = x509.CertificateBuilder(issuer.name, self.name, self.key.public_key(), 1, *validity)
        builder = builder.add_extension(x509.BasicConstraints(name != "localhost", None), critical=True)
        if usage:
            builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        digest = None if type(issuer.key).__name__.startswith("Ed") else hashes.SHA256()
        pem = serialization.Encoding.PEM
        self.pem = builder.sign(issuer.key, digest).public_bytes(pem)
        self.key_pem = self.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    def write(self, folder):
        (folder / "cert.pem").write_bytes(self.pem)
        (folder / "key.pem").write_bytes(self.key_pem)
        return folder / "cert.pem", folder / "key.pem"


def connects(root, leaf, *intermediates):
    """The judge: a handshake with the real chain, so that these tests hold for a gRPC that takes more keys."""
    server = grpc.server(None)
    chain = b"".join(each.pem for each in (leaf, *intermediates))
    try:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(leaf.key_pem, chain)]))
    except RuntimeError:
        return False
    server.start()
    options = [("grpc.ssl_target_name_override", "localhost"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", grpc.ssl_channel_credentials(root.pem), options) as channel:
        code = channel.unary_unary("/a/B").future(b"", timeout=60).code()
    server.stop(None).wait()
    return code is grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("kind", KEYS)
def test_a_key_is_refused_wherever_a_real_handshake_fails(kind):
    root = Identity(name="root")
    leaf, middle = Identity(kind, root), Identity(kind, root, "intermediate")
    below = Identity(issuer=middle)
    assert (chain_problem(leaf.pem, leaf.key_pem) is None) == connects(root, leaf)
    verifies = connects(root, below, middle)
    assert (chain_problem(below.pem + middle.pem, below.key_pem) is None) == verifies
    assert (authorities_problem(middle.pem) is None) == verifies
    assert authorities_problem(middle.pem + root.pem) is None


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"kind": "Ed448"}, "has a key of type Ed448, with which gRPC fails every handshake: use RSA, P-256 or P-384"),
        ({"issuer": Identity("Ed448", name="root")}, "is signed by a key of type Ed448, which gRPC cannot verify: .*"),
        ({"kind": "rsa1024"}, "is too weak: use 2048 bits of RSA or more, and SHA-256"),
        ({"days": -1}, r"expired on \S+ at \S+ UTC"),
        (
            {"usage": x509.ExtendedKeyUsageOID.CLIENT_AUTH},
            "is not for a server: its extended key usage lacks serverAuth",
        ),
    ],
)
def test_the_refusal_is_one_line(options, problem, tmp_path):
    with pytest.raises(SettingsError, match=rf"^{tmp_path}/cert\.pem {problem}$"):
        tls_credentials(*Identity(**options).write(tmp_path), None)


def test_a_reload_keeps_the_last_good_certificate(start, tmp_path):
    root = Identity(name="root")
    cert, key = Identity(issuer=root).write(tmp_path)
    server = start(f"--tls-cert={cert}", f"--tls-key={key}")
    Identity("Ed448", root).write(tmp_path)
    options = [("grpc.ssl_target_name_override", "localhost"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(server.address, grpc.ssl_channel_credentials(root.pem), options) as channel:
        assert ModelCompilerStub(channel).ListComponents(pb.ListComponentsRequest(), timeout=60).components
    (warning,) = server.logged("could not reload; what was loaded before stays in force")
    assert "Ed448" in warning["error"]
