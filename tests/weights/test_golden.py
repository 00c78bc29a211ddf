"""Released weights never change. If one of these fails, mend the code and leave the digests as they are."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from modelkiln_service.weights.layout import layout
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import stream
from tests.support import planned

SPEC = """
modelkiln: 1
inputs:
  tokens: {shape: [B, T], dtype: int64}
nodes:
  - {id: embed, type: Embedding, params: {num_embeddings: 9001, embedding_dim: 32, padding_idx: 3}}
  - {id: encoder, type: TransformerEncoderLayer, params: {nhead: 2, dim_feedforward: 33, batch_first: true}}
  - {id: lstm, type: LSTM, params: {hidden_size: 7, batch_first: true}}
  - {id: a, type: Linear, params: {out_features: 999}, init: {weight: {name: truncated_normal, std: 0.02}, bias: 0.1}}
  - {id: b, type: Linear, params: {out_features: 301}, init: {weight: kaiming_normal, bias: uniform}}
  - {id: c, type: Linear, params: {out_features: 32}, init: {weight: {name: truncated_normal, mean: -1, a: 4, b: 9}}}
  - {id: head, type: Linear, params: {out_features: 9001}, tie: {weight: embed.weight}}
  - {expr: "transpose(head, 1, 2)"}
  - {id: norm, type: BatchNorm1d}
"""
SEED = 0xFEDCBA9876543210
GOLDEN = {
    "float32": "07cc6bc8e196004ddf69381032603307b3a46e42bd86b110772ca116f662c89c",
    "bfloat16": "008f61ece8c27a3581099ca0014bed966e3a628730102284768b4e4b25dcf103",
    "float16": "1c699c09d333eb2627e085c09ffb02a19079e537a8bb3b9b66e45be56b639d7a",
    "float64": "ff67423f3154fcdee1e3db45521c9d78cf7a7e225333ce728d9c20573f87fbc8",
}


def first_header(header):
    """The digests are of files written by 0.1.0, whose header lacked one key and was otherwise the same."""
    text = header[8:].rstrip().replace(b'"format":"pt",', b"", 1)
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def digest(dtype, threads=1):
    plan = planned(SPEC, dtype=dtype)
    file = layout(plan)
    chunks = stream((slot.tensor for slot in file.slots), Sources(plan, SEED), threads)
    return hashlib.sha256(b"".join([first_header(file.header), *chunks])).hexdigest()


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("dtype", GOLDEN)
def test_the_file_has_its_golden_digest(dtype, threads):
    assert digest(dtype, threads) == GOLDEN[dtype]


def test_so_it_has_in_another_process_without_vector_or_aes_instructions():
    plainest = {
        "ATEN_CPU_CAPABILITY": "default",
        "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
        "OPENSSL_ia32cap": "0",
        "OPENSSL_armcap": "0",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2",
        "PYTHONHASHSEED": "1",
    }
    program = "from tests.weights.test_golden import *; print(json.dumps({name: digest(name) for name in GOLDEN}))"
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | plainest, cwd=root)
    assert json.loads(output) == GOLDEN
