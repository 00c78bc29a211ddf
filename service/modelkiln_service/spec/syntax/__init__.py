"""YAML and JSON parsing: from bytes to plain data, with line numbers. Nothing here knows what a model is."""

import re
from typing import Any

from modelkiln_service.diagnostics import Origin, Source
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.syntax.binary import refuse_binary
from modelkiln_service.spec.syntax.encoding import decode
from modelkiln_service.spec.syntax.json_text import parse_json

_LOOKS_LIKE_JSON = re.compile(r'\s*(?:\{\s*["}/]|\[\s*\{\s*"|/[/*])')


def parse(document: Document, findings: Findings) -> tuple[Any, Origin]:
    """The document's data, and the origin of its root."""
    refuse_binary(document, findings)
    message = "the file has {size} bytes, and max_spec_bytes allows {allowed}"
    findings.check_size(len(document.content), Origin(Source(document.name)), message)
    text = decode(document, findings)
    if _LOOKS_LIKE_JSON.match(text):
        return parse_json(text, document.name, findings)

    from modelkiln_service.spec.syntax.yaml_text import parse_yaml  # JSON files need not wait for PyYAML's import

    return parse_yaml(text, document.name, findings)
