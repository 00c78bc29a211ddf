import grpc
import pytest
import trustme
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub
from modelkiln_service.server.config.settings import SettingsError
from modelkiln_service.server.rpc.auth import tls_credentials
from tests.server.harness import refused, wait_for


def server_info(channel, token=None):
    metadata = [("authorization", token)] if token else []
    return ModelCompilerStub(channel).GetServerInfo(pb.GetServerInfoRequest(), metadata=metadata, timeout=60)


def issue(authority, folder):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")


def test_every_call_but_health_needs_a_token_from_the_file_as_it_now_is(start, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_bytes(b"\xef\xbb\xbffirst-secret\r\n# comment\r\n\r\n  second-secret  \r\n")
    server = start(f"--tokens-file={tokens}", "--log-level=debug")

    assert server.health() == "SERVING"
    for method in pb.DESCRIPTOR.services_by_name["ModelCompiler"].methods:
        with refused(StatusCode.UNAUTHENTICATED):
            list(server.channel.stream_stream(f"/modelkiln.v1.ModelCompiler/{method.name}")(iter([b""])))
    with refused(StatusCode.UNAUTHENTICATED):
        ProtoReflectionDescriptorDatabase(server.channel).get_services()
    for wrong in ["Bearer wrong-secret", "Bearer ", "Bearer # comment", "first-secret", "Basic first-secret"]:
        with refused(StatusCode.UNAUTHENTICATED):
            server_info(server.channel, wrong)
    assert server_info(server.channel, "Bearer first-secret") == server_info(server.channel, "bearer second-secret")

    tokens.write_text("third-secret\n")
    assert server_info(server.channel, "Bearer third-secret").formats
    with refused(StatusCode.UNAUTHENTICATED):
        server_info(server.channel, "Bearer first-secret")
    assert server.metric("requests_total", method="GetServerInfo", code="UNAUTHENTICATED") == 7
    wait_for(lambda: server.logged("reloaded"))
    assert "-secret" not in server.log_file.read_text()


def test_mutual_tls_with_certificates_that_change(start, tmp_path):
    first, second, clients = trustme.CA(), trustme.CA(), trustme.CA()
    issue(first, tmp_path)
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    server = start(
        f"--tls-cert={tmp_path}/cert.pem",
        f"--tls-key={tmp_path}/key.pem",
        f"--tls-client-ca={tmp_path}/clients.pem",
        "--health-listen=127.0.0.1:0",
    )

    def connect(trusting, signed_by=None):
        ours = signed_by and signed_by.issue_cert("client")
        identity = (ours.private_key_pem.bytes(), ours.cert_chain_pems[0].bytes()) if ours else ()
        return server.connect(grpc.ssl_channel_credentials(trusting.cert_pem.bytes(), *identity))

    assert server_info(connect(first, clients)).formats
    for stranger in (server.channel, connect(first), connect(first, second)):
        with refused(StatusCode.UNAVAILABLE):
            server_info(stranger)
    probes = server.connect(address=server.started["health_address"])
    assert server.health(channel=probes) == "SERVING"
    with refused(StatusCode.UNIMPLEMENTED):
        server_info(probes)

    second.issue_cert("127.0.0.1").cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    assert server_info(connect(first, clients)).formats, "a certificate without its key must not be taken up"
    issue(second, tmp_path)
    assert server_info(connect(second, clients)).formats


def test_unusable_certificates_are_named(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    with pytest.raises(SettingsError, match=r"cannot read .*key\.pem: No such file"):
        tls_credentials(cert, key, None)
    issue(trustme.CA(), tmp_path)
    with pytest.raises(SettingsError, match="holds no PEM certificate"):
        tls_credentials(cert, key, key)
    with pytest.raises(SettingsError, match="are not a PEM certificate and its unencrypted key"):
        tls_credentials(key, cert, None)
