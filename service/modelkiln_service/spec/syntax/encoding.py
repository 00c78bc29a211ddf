"""From bytes to text, however an editor or a shell saved it."""

import json
import re

from modelkiln_service.diagnostics import Code, Origin, Source
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.syntax.places import at_line, at_offset

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MARKDOWN_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


def decode(document: Document, findings: Findings) -> str:
    text = _decode_bytes(document, findings).lstrip("\ufeff").rstrip("\x00\x1a")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith("```") and (fences := list(_MARKDOWN_FENCE.finditer(text))):
        for fence in dict.fromkeys((fences[-1], fences[0])):  # Any between these two are in quoted text.
            text = text[: fence.start()] + text[fence.end() :]
    return text


def _decode_bytes(document: Document, findings: Findings) -> str:
    name, content = document.name, document.content
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        place = at_line(name, content.count(b"\n", 0, error.start) + 1)
    hint = "save it as UTF-8"
    text = content.decode("cp1252", errors="replace")
    has_byte_order_mark = encoding in ("utf-16", "utf-32")
    if _CONTROL_CHARACTER.search(text) and not has_byte_order_mark:
        raise findings.fatal(Origin(Source(name)), Code.ENCODING, "the file is binary data, and a spec is YAML or JSON")
    if not encoding.startswith("utf-8") or "\ufffd" in text:
        raise findings.fatal(place, Code.ENCODING, "the file is not UTF-8, UTF-16 or UTF-32 text", hint=hint)
    findings.add(place, Code.GUESSED_SYNTAX, "the file is not UTF-8, and was read as Windows-1252", hint=hint)
    return text.removeprefix("ï»¿")


def check_is_text(text: str, name: str, findings: Findings) -> None:
    """Run after a parser has failed, since control characters explain that better than the parser does."""
    if found := _CONTROL_CHARACTER.search(text):
        message = f"the file is not plain text: it has the control character U+{ord(found[0]):04X}"
        raise findings.fatal(at_offset(name, text, found.start()), Code.ENCODING, message)
