"""Detection, by magic number, of binary files that are passed in place of a spec."""

import re

from modelkiln_service.diagnostics import Code, Origin, Source
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings

_BUILT = "a built model cannot be read back: pass the spec that describes it"
_WEIGHTS = "pass a spec, and the weights as a safetensors file with --weights"
_PACKED = "unpack it first"
_FORMATS = (
    (rb"PK\x03\x04", "a zip archive, such as a torch .pt or .pt2 file", _BUILT),
    # Protobuf: the field ir_version, and then another of ModelProto's.
    (rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _BUILT),
    (rb"....TFL3", "a TensorFlow Lite model", _BUILT),
    (rb'....\x00{4}\{\s*["}]', "a safetensors checkpoint", "pass a spec, and this file with --weights"),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old torch checkpoint", _WEIGHTS),
    (rb"GGUF.\x00", "a GGUF model", _WEIGHTS),
    (rb"\x93NUMPY", "a NumPy array", _WEIGHTS),
    (rb"\x89HDF", "an HDF5 file", _WEIGHTS),
    (rb"\x1f\x8b", "a gzip archive", _PACKED),
    (rb"BZh[1-9]1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed archive", _PACKED),
    (rb".{257}ustar(?:\x00|  \x00)", "a tar archive", _PACKED),
    (rb"%PDF", "a PDF", ""),
    (rb"\x89PNG|\xff\xd8\xff", "an image", ""),
)


def refuse_binary(document: Document, findings: Findings) -> None:
    for start, kind, hint in _FORMATS:
        if re.match(start, document.content, re.DOTALL):
            message = f"the file is {kind}, and a spec is YAML or JSON"
            raise findings.fatal(Origin(Source(document.name)), Code.ENCODING, message, hint=hint)
