import pytest

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server.rpc.file_streaming import artifact_piece, chunk_event, result_event


@pytest.mark.parametrize("offset", [0, 1, 1 << 40])
@pytest.mark.parametrize("size", [1, 105, 127, 128, 16_383, 16_384, (2 << 20) - 1, 2 << 20])
def test_messages_framed_by_hand_are_protobufs_own(offset, size):
    data = bytes(range(256)) * (size // 256) + bytes(size % 256)
    chunk = pb.FileChunk(name="model.safetensors", offset_bytes=offset, data=data)
    assert chunk_event(chunk.name, offset, data) == pb.CompileResponse(chunk=chunk).SerializeToString()
    assert artifact_piece(offset, data) == pb.ReadArtifactResponse(offset_bytes=offset, data=data).SerializeToString()


def test_a_result_framed_by_hand_is_protobufs_own():
    rest = pb.CompileResult(manifest_digest="sha256:0", cache_hit=True, unshared=True)
    whole = pb.CompileResult(manifest={"spec_json": "{}" * 100}, manifest_json=b"[]" * 20_000)
    framed = result_event(whole.manifest.SerializeToString(), whole.manifest_json, rest)
    whole.MergeFrom(rest)
    assert framed == pb.CompileResponse(result=whole).SerializeToString()
