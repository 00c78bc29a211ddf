"""ReadTensors, as a client in another language sees it."""

import json
import zlib

import grpc
import pytest
from grpc import StatusCode
from safetensors.numpy import load

from modelkiln.v1 import compiler_pb2 as pb

NODES = [
    {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 4001, "embedding_dim": 1003}},
    {"id": "norm", "type": "BatchNorm1d"},
    {"id": "head", "type": "Linear", "params": {"out_features": 4001}, "tie": {"weight": "embed.weight"}},
]
SPEC = {"modelkiln": 1, "inputs": {"x": {"shape": ["B"], "dtype": "int64"}}, "nodes": NODES}
SOURCE = pb.ModelSource(document=pb.Document(content=json.dumps(SPEC).encode()))


def compiled(server, *formats):
    return server.compile(SOURCE, formats=formats, dtype="float16", omit_chunks=True).result


@pytest.fixture(scope="module")
def stored(server):
    return load(bytes(server.compile(SOURCE, dtype="float16").files["model.safetensors"]))


@pytest.fixture(scope="module", params=["recipe", "safetensors"])
def digest(server, request):
    return compiled(server, request.param).manifest_digest


def test_boxes_come_end_to_end_with_checksums_and_resume_at_any_element(server, digest, stored):
    boxes = [
        ("head.bias", (1, 4)),
        ("norm.num_batches_tracked",),
        ("head.bias", (9, 9)),
        ("head.weight", (0, 4001, 2), (5, 999)),
    ]
    parts = stored["head.bias"][1:4], stored["norm.num_batches_tracked"], stored["embed.weight"][::2, 5:999]
    expected = b"".join(part.tobytes() for part in parts)
    for offset in (0, 2, 6, 14, 1_000_002, len(expected)):
        position = offset
        for reply in server.read_tensors(digest, *boxes, offset_bytes=offset):
            assert (reply.offset_bytes, reply.checksum) == (position, zlib.crc32(reply.data))
            assert len(reply.data) <= 2 << 20
            assert reply.data == expected[position : (position := position + len(reply.data))]
        assert position == len(expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_rank_of_a_thousand_gets_its_share_and_little_more(server, digest, stored, axis):
    box = [(0, 4001), (500, 501)] if axis else [(2000, 2004)]
    replies = server.read_tensors(digest, ("embed.weight", *box), ("head.bias", (2000, 2004)))
    share_bytes = stored["embed.weight"][tuple(slice(*each) for each in box)].nbytes + 8
    assert share_bytes < sum(reply.ByteSize() for reply in replies) < 1.01 * share_bytes


@pytest.mark.parametrize(
    ("boxes", "offset", "code", "message"),
    [
        ([("tail.bias",)], 0, StatusCode.NOT_FOUND, "that build has no tensor named 'tail.bias'"),
        (
            [("head.bias", (0, 4002))],
            0,
            StatusCode.OUT_OF_RANGE,
            "0 to 4002 is not on axis 0 of head.bias, whose shape is [4001]",
        ),
        (
            [("head.bias", (5, 4))],
            0,
            StatusCode.OUT_OF_RANGE,
            "5 to 4 is not on axis 0 of head.bias, whose shape is [4001]",
        ),
        (
            [("head.bias", (0, 1), (0, 1))],
            0,
            StatusCode.INVALID_ARGUMENT,
            "there are 2 ranges for the axes of head.bias, whose shape is [4001]",
        ),
        ([("head.bias",)], 3, StatusCode.INVALID_ARGUMENT, "offset_bytes is 3, which splits an element of head.bias"),
        ([("head.bias",)], 8004, StatusCode.OUT_OF_RANGE, "offset_bytes is 2 past the end of the boxes"),
        (
            [("head.bias",)] * 10_001,
            0,
            StatusCode.INVALID_ARGUMENT,
            "the request has 10,001 boxes, and one call takes 10,000",
        ),
    ],
)
def test_a_wrong_request_is_told_why(server, digest, boxes, offset, code, message):
    with pytest.raises(grpc.RpcError) as raised:
        server.read_tensors(digest, *boxes, offset_bytes=offset)
    assert (raised.value.code(), raised.value.details()) == (code, message)


def test_the_largest_step_takes_one_position(server, digest, stored):
    (reply,) = server.read_tensors(digest, ("embed.weight", (7, 4001, 2**64 - 1), (3, 1003, 2**64 - 1)))
    assert reply.data == stored["embed.weight"][7, 3].tobytes()


def test_the_digest_must_be_that_of_a_build_with_weights(server):
    result = compiled(server, "python")
    codes = {
        result.manifest_digest: StatusCode.FAILED_PRECONDITION,
        result.manifest.files[0].digest: StatusCode.INVALID_ARGUMENT,
        "sha256:" + "0" * 64: StatusCode.NOT_FOUND,
        "": StatusCode.INVALID_ARGUMENT,
    }
    for digest, code in codes.items():
        with pytest.raises(grpc.RpcError) as raised:
            server.read_tensors(digest, ("head.bias",))
        assert raised.value.code() == code
