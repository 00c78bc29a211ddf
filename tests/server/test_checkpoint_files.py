"""Checkpoints of several files, uploaded or known by their headers, as a client in another language sees them."""

import json
import math
import os
import time
from collections import Counter

import numpy as np
import pytest
from grpc import StatusCode
from safetensors.numpy import load, save

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1 import recipe_pb2
from modelkiln_service.weights.saving import saved_tensors
from tests.server.harness import Compiled, digest_of, document, linear, refused, wait_for
from tests.support import planned

WEIGHT = np.arange(32, dtype="float32").reshape(4, 8)
BIAS = np.array([0.5, 1.5, 2.5, 3.5], "float32")
SHARDS = {"a.safetensors": save({"fc.weight": WEIGHT}), "b.safetensors": save({"fc.bias": BIAS})}
HALVES = {
    "a.safetensors": save({"top": WEIGHT[:2].T.copy(), "step": np.zeros(1, "uint16")}),
    "b.safetensors": save({"bottom": WEIGHT[2:].T.copy(), "fc.bias": BIAS}),
}
RULES = "- {from: [top, bottom], to: fc.weight, steps: [{concatenate: 1}, {permute: [1, 0]}]}\n"
TIED = document("""
modelkiln: 1
inputs: {x: {shape: [B], dtype: int64}}
nodes:
  - {id: embed, type: Embedding, params: {num_embeddings: 4, embedding_dim: 8}}
  - {id: head, type: Linear, params: {out_features: 4, bias: false}, tie: {weight: embed.weight}}
""")


def uploaded(server, shards, **fields):
    files = [pb.CheckpointFile(name=name, digest=server.upload(data).digest) for name, data in shards.items()]
    return pb.Checkpoint(files=files, **fields)


def by_header(shards, **fields):
    checkpoint = pb.Checkpoint(**fields)
    for name, data in shards.items():
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        checkpoint.files.add(name=name, size_bytes=len(data), header=header, path=f"/data/{name}", fingerprint="1")
    return checkpoint


def rules(text=RULES):
    return pb.Document(name="rules.yaml", content=text.encode())


def tensors(compiled):
    return load(bytes(compiled.files["model.safetensors"]))


def recipe(compiled):
    return recipe_pb2.Recipe.FromString(bytes(compiled.files["recipe.binpb"]))


def failures(server, source, checkpoint, format="recipe"):
    compiled = Compiled()
    with refused(StatusCode.FAILED_PRECONDITION):
        compiled.take(server.start_compile(source, checkpoint=checkpoint, formats=[format]))
    assert not compiled.files
    return [each.message for each in compiled.result.failures]


def test_uploaded_shards_are_read_through_the_requests_rules(server):
    checkpoint = uploaded(server, HALVES, ignore=["step"], key_rules=rules())
    compiled = server.compile(linear(), checkpoint=checkpoint, dtype="float16")
    np.testing.assert_equal(tensors(compiled), {"fc.weight": WEIGHT, "fc.bias": BIAS})
    recorded = json.loads(compiled.result.manifest_json)["checkpoint"]
    assert (recorded["ignore"], recorded["key_rules"]) == (["step"], RULES)
    assert [(file["name"], file["digest"]) for file in recorded["files"]] == [
        (name, digest_of(data)) for name, data in HALVES.items()
    ]
    pinned = server.compile(manifest_digest=compiled.result.manifest_digest)
    assert pinned.result.manifest == compiled.result.manifest


def test_read_tensors_makes_boxes_of_an_expression_over_two_files(server):
    checkpoint = uploaded(server, HALVES, ignore=["step"], key_rules=rules())
    digest = server.compile(linear(), checkpoint=checkpoint, formats=["recipe"]).result.manifest_digest
    replies = server.read_tensors(digest, ("fc.weight", (1, 4), (2, 8, 3)), ("fc.weight", (0, 1)), ("fc.bias",))
    expected = WEIGHT[1:4, 2::3].tobytes() + WEIGHT[:1].tobytes() + BIAS.tobytes()
    assert b"".join(reply.data for reply in replies) == expected


def test_read_tensors_resumes_within_a_large_transposed_tensor(server):
    stored = np.random.default_rng(0).random((1500, 1100), "float32")
    shards = {"a": save({"fc.weight": stored, "fc.bias": stored[0]})}
    checkpoint = uploaded(server, shards, key_rules=rules("[{from: fc.weight, steps: [{permute: [1, 0]}]}]"))
    digest = server.compile(linear(1500, 1100), checkpoint=checkpoint, formats=["recipe"]).result.manifest_digest
    boxes = [("fc.weight", (3, 1100), (1, 1500)), ("fc.weight", (0, 2)), ("fc.weight",)]
    expected = stored.T[3:, 1:].tobytes() + stored.T[:2].tobytes() + stored.T.tobytes()
    for offset in (0, 1_000_004):
        replies = server.read_tensors(digest, *boxes, offset_bytes=offset)
        assert digest_of(b"".join(reply.data for reply in replies)) == digest_of(expected[offset:])


def test_headers_give_a_recipe_that_points_into_the_files(server):
    received = server.metric("received_bytes_total")
    compiled = server.compile(linear(), checkpoint=by_header(SHARDS), formats=["recipe", "python", "safetensors"])
    written, expected = recipe(compiled), {"fc.weight": WEIGHT, "fc.bias": BIAS}
    for tensor in written.tensors:
        file = written.files[tensor.stored.file]
        assert (file.digest, file.size_bytes) == ("", len(SHARDS[file.name]))
        assert SHARDS[file.name][tensor.stored.offset_bytes :] == expected.pop(tensor.name).tobytes()
    assert not expected
    assert server.metric("received_bytes_total") == received
    assert [file.path for file in compiled.result.manifest.checkpoint.files] == [f"/data/{name}" for name in SHARDS]
    (failure,) = compiled.result.failures
    assert failure.message.startswith("safetensors needs the checkpoint's bytes")
    with refused(StatusCode.FAILED_PRECONDITION) as caught:
        server.read_tensors(compiled.result.manifest_digest, ("fc.bias",))
    assert caught.value.details().startswith("b.safetensors was not uploaded")


def test_files_that_moved_share_a_recipe_and_not_a_manifest(server):
    here, there = by_header(SHARDS), by_header(SHARDS)
    there.files[0].path = "/elsewhere"
    first, second = (server.compile(linear(), checkpoint=each, formats=["recipe"]).result for each in (here, there))
    assert second.cache_hit
    assert (first.manifest.checkpoint.files[0].path, second.manifest.checkpoint.files[0].path) == (
        "/data/a.safetensors",
        "/elsewhere",
    )


def test_the_cache_tells_apart_rules_of_the_request_and_of_the_spec(server):
    spec = linear().document.content.decode()
    for factor in (2, 3):
        rule = f"[{{from: fc.bias, steps: [{{scale: {factor}}}]}}]"
        for source, text in ((linear(), rule), (document(f"{spec}key_rules: {rule}"), "")):
            compiled = server.compile(source, checkpoint=uploaded(server, SHARDS, key_rules=rules(text)))
            np.testing.assert_equal(tensors(compiled)["fc.bias"], BIAS * factor)


def test_what_is_ignored_and_needed_is_an_error(server):
    checkpoint = by_header(SHARDS, ignore=["*.bias"])
    assert failures(server, linear(), checkpoint) == ["the checkpoint lacks 1 tensor: fc.bias"]


def test_a_pattern_that_ignores_nothing_gets_a_warning(server):
    compiled = server.compile(linear(), checkpoint=by_header(SHARDS, ignore=["bias"]), formats=["recipe"])
    (warning,) = compiled.result.manifest.warnings
    assert (warning.code, warning.message) == ("unused-pattern", "no key of the checkpoint matches --ignore 'bias'")
    assert warning.hint.endswith("'*bias' matches fc.bias")


def test_a_mistake_in_the_rules_is_reported_at_its_line(server):
    call = server.start_compile(linear(), checkpoint=by_header(SHARDS, key_rules=rules(RULES + "- {form: a}")))
    (diagnostic,) = next(call).report.diagnostics
    assert (diagnostic.file, diagnostic.line) == ("rules.yaml", 2)
    with refused(StatusCode.INVALID_ARGUMENT):
        next(call)


def test_a_key_in_two_shards_is_an_error_unless_it_is_ignored(server):
    shards = SHARDS | {name: save({"step": np.zeros(1), name: np.zeros(1)}) for name in "cd"}
    assert failures(server, linear(), by_header(shards)) == ["c and d both hold 1 tensor: step"]
    server.compile(linear(), checkpoint=by_header(shards, ignore=["step", "[cd]"]), formats=["recipe"])


def test_a_truncated_shard_is_named(server):
    whole = len(SHARDS["b.safetensors"])
    checkpoint = by_header(SHARDS | {"b.safetensors": SHARDS["b.safetensors"][:-1]})
    assert failures(server, linear(), checkpoint) == [
        f"b.safetensors is not a safetensors file: its header describes {whole} bytes, and it has {whole - 1}"
    ]


def test_a_shard_that_the_server_lacks_is_named(server):
    checkpoint = uploaded(server, SHARDS)
    checkpoint.files[1].digest = digest = digest_of(b"never uploaded")
    for format in ("recipe", "safetensors"):
        with refused(StatusCode.NOT_FOUND, f"this server has no checkpoint {digest} (b.safetensors): upload it"):
            server.compile(linear(), checkpoint=checkpoint, formats=[format])


def test_tied_copies_are_compared_here_or_left_to_the_reader(server):
    equal, unequal = (
        {"a": save({"head.weight": head}), "b": save({"embed.weight": WEIGHT})} for head in (WEIGHT, WEIGHT + 1)
    )
    assert failures(server, TIED, uploaded(server, unequal)) == [
        "embed.weight and head.weight are one tensor in the model, and differ in the checkpoint"
    ]
    for checkpoint, copies in ((uploaded(server, equal), []), (by_header(unequal), ["head.weight"])):
        (tensor,) = recipe(server.compile(TIED, checkpoint=checkpoint, formats=["recipe"])).tensors
        assert [copy.key for copy in tensor.copies] == copies


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"digest": digest_of(b""), "files": [{"name": "a"}]}, StatusCode.INVALID_ARGUMENT, "both a digest and files"),
        ({"files": [{"name": "a"}] * 2}, StatusCode.INVALID_ARGUMENT, "2 files named 'a'"),
        ({"files": [{"header": b"x"}]}, StatusCode.INVALID_ARGUMENT, "needs a printable name"),
        ({"files": [{"name": "a", "size_bytes": 9}]}, StatusCode.INVALID_ARGUMENT, "neither a digest nor a header"),
        ({"partial": True}, StatusCode.INVALID_ARGUMENT, "neither a digest nor files"),
        ({"files": [{"name": "a", "digest": "../a"}]}, StatusCode.INVALID_ARGUMENT, "is not a digest"),
        ({"files": [{"name": "a"}] * 4097}, StatusCode.RESOURCE_EXHAUSTED, "max_checkpoint_files is 4,096"),
        ({"files": [{"name": "a", "header": bytes(33 << 20)}]}, StatusCode.RESOURCE_EXHAUSTED, "max_header_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_checkpoint_is_refused(server, fields, code, words):
    with refused(code) as caught:
        server.compile(linear(), checkpoint=pb.Checkpoint(**fields))
    assert words in caught.value.details()


@pytest.mark.integration
def test_a_recipe_leases_every_uploaded_shard(start):
    server = start("--lease-seconds=3600")
    checkpoint = uploaded(server, SHARDS)
    blobs = [server.blob(file.digest) for file in checkpoint.files]
    for blob in blobs:
        os.utime(blob, (1, 1))
    server.compile(linear(), checkpoint=checkpoint, formats=["recipe"], omit_chunks=True)
    assert all(blob.stat().st_mtime > time.time() for blob in blobs)


@pytest.mark.integration
def test_a_shard_is_sent_whole_before_the_last_is_written(server):
    nodes = [{"id": "fc", "type": "Linear", "params": {"out_features": 2048}, "repeat": 120}]
    spec = json.dumps({"modelkiln": 1, "inputs": {"x": ["B", 2048]}, "nodes": nodes})
    call = server.start_compile(document(spec), formats=["sharded_safetensors"], max_shard_bytes=20 << 20)
    sizes, received = {}, Counter()
    for event in call:
        if event.HasField("file"):
            assert not event.file.digest
            sizes[event.file.name] = event.file.size_bytes
        received[event.chunk.name] += len(event.chunk.data)
        if sum(size > 1 << 20 and received[name] == size for name, size in sizes.items()) == 2:
            break
    assert 2 <= len(server.staged_files()) < 120
    call.cancel()
    wait_for(lambda: not server.staged_files())


@pytest.mark.integration
def test_the_headers_of_deepseek_v3_fit_the_default_limits(server):
    config = {
        "model_type": "deepseek_v3",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    plan, stored, checkpoint = planned(config), [], pb.Checkpoint()
    for tensor in saved_tensors(plan.key_rules, plan.tensors):
        if is_quantised := "_proj" in tensor.name:
            stored.append((f"{tensor.name}_scale_inv", "F32", 4, [-(-size // 128) for size in tensor.shape]))
        stored.append((tensor.name, *(("F8_E4M3", 1) if is_quantised else ("BF16", 2)), tensor.shape))
    for number in range(163):
        entries, end = {}, 0
        for name, dtype, width, shape in stored[number::163]:
            entries[name] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + width * math.prod(shape)],
            }
        header = len(text := json.dumps(entries).encode()).to_bytes(8, "little") + text
        checkpoint.files.add(name=str(number), size_bytes=len(header) + end, header=header)
    assert checkpoint.ByteSize() > 12_000_000
    source = document(json.dumps(config), "config.json")
    compiled = server.compile(source, checkpoint=checkpoint, formats=["recipe"], dtype="bfloat16")
    assert not compiled.result.manifest.warnings
    written = recipe(compiled)
    assert len(written.files) == 163
    assert {each.WhichOneof("source") for each in written.tensors} == {"stored", "expression"}
