"""A binary file that is passed as a spec is called what it is."""

import bz2
import io
import lzma
import pickle
import random
import struct
import tarfile

import numpy
import onnx
import pytest
import safetensors.numpy
import torch

from tests.spec.helpers import refused


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def archive(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("model.yaml"))


GRAPH = onnx.helper.make_graph([], "graph", [], [])
FILES = [
    ("an ONNX model", lambda: onnx.helper.make_model(GRAPH).SerializeToString()),
    ("an ONNX model", lambda: onnx.helper.make_model(GRAPH, producer_name="pytorch").SerializeToString()),
    ("a safetensors checkpoint", lambda: safetensors.numpy.save({"w": numpy.ones(3)})),
    ("a zip archive, such as a torch .pt or .pt2 file", lambda: saved(lambda to: torch.save(torch.ones(3), to))),
    ("a Python pickle, such as an old torch checkpoint", lambda: pickle.dumps({"w": 1.0})),
    ("a NumPy array", lambda: saved(lambda to: numpy.save(to, numpy.ones(3)))),
    ("a GGUF model", lambda: b"GGUF" + struct.pack("<IQQ", 3, 0, 0)),
    ("a compressed archive", lambda: lzma.compress(b"a")),
    ("a compressed archive", lambda: bz2.compress(b"a")),
    ("a tar archive", lambda: saved(archive)),
    ("binary data", lambda: random.Random(0).randbytes(500)),
    ("binary data", lambda: numpy.linspace(0, 1, 50, dtype="float32").tobytes()),
]


@pytest.mark.parametrize(("kind", "make"), FILES, ids=[kind for kind, _ in FILES])
def test_a_binary_file_is_named(kind, make):
    (found,) = refused(make())
    assert found.startswith(f"0: encoding: the file is {kind}, and a spec is YAML or JSON")
    assert "UTF-8" not in found


def test_its_kind_is_said_before_its_size():
    assert refused(safetensors.numpy.save({"w": numpy.ones(30)}), max_spec_bytes=100) == [
        "0: encoding: the file is a safetensors checkpoint, and a spec is YAML or JSON"
        " (pass a spec, and this file with --weights)"
    ]


def test_text_in_another_encoding_is_still_to_be_saved_as_utf_8():
    (found,) = refused("doc: 小さな、モデル".encode("shift_jis"))
    assert found.endswith("(save it as UTF-8)")
