"""The fuzz target of key rules. Any bytes must give a diagnostic, or a recipe that a rank can follow."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

from modelkiln.weights.batches import Part, batch_content, batches
from modelkiln.weights.boxes import Box
from modelkiln.weights.expressions import ELEMENT_BYTES, Expression, SourceFile, Stored
from modelkiln.weights.recipe import RecipeTensor, read_recipe, write_recipe
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import DType
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.key_rules import Conversion, read_key_rules_file
from modelkiln_service.weights.key_rules import apply_key_rules
from modelkiln_service.weights.saving import saved_tensors

STORED = {
    **{f"h.{expert}.{name}": ("float16", (2, 3)) for expert in range(3) for name in ("gate", "up")},
    "h.0.qkv": ("bfloat16", (6, 4)),
    "h.1.q": ("float8_e4m3fn", (6, 8)),
    "h.1.s": ("float32", (2, 2)),
    "h.2.w_blocks": ("uint8", (2, 2, 1, 16)),
    "h.2.w_scales": ("uint8", (2, 2, 1)),
    "head.empty": ("float64", (0, 2)),
    "head.step": ("int64", ()),
}
TABLE = {
    key: Expression(dtype, shape, Stored(SourceFile(key, "", 0), 0, dtype)) for key, (dtype, shape) in STORED.items()
}


def check_key_rules(content: bytes) -> bool:
    try:
        rules = read_key_rules_file(Document("fuzzed.yaml", content), Limits())
        tensors = apply_key_rules(rules, TABLE, {"model.h.0.a", "h.1.w"}).tensors
    except DiagnosticError as error:
        repr(error.diagnostics).encode()
        return False
    written = [RecipeTensor(key, (), "float32", each.shape, each) for key, each in tensors.items()]
    assert list(read_recipe(write_recipe(written, 0)).values()) == written
    for batch in batches((Part(Box.of(each.shape), each.dtype, each.filler(_reader)) for each in written), 40):
        batch_content(batch)
    model = [
        SimpleNamespace(name=key, dtype=DType(each.dtype), weight=each, size_bytes=0) for key, each in tensors.items()
    ]
    with suppress(DiagnosticError):
        saved_tensors([replace(each, read_only=False) for each in rules if isinstance(each, Conversion)], model)
    return True


def _reader(file: SourceFile):
    def read(start: int, stop: int) -> bytes:
        assert 0 <= start < stop <= TABLE[file.name].size * ELEMENT_BYTES[TABLE[file.name].dtype]
        return bytes(stop - start)

    return read
