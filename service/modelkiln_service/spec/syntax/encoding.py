"""From bytes to text, however an editor or a shell saved it."""

import json
import re

from modelkiln_service.diagnostics import Code, Origin, Source
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.syntax.places import at_line, at_offset

_BINARY_FORMATS = {
    b"\x1f\x8b": "a gzip archive",
    b"PK\x03\x04": "a zip archive, such as a saved torch model",
    b"%PDF": "a PDF",
    b"\x89PNG": "an image",
    b"\x89HDF": "an HDF5 file",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SEPARATING_SPACE = re.compile(r"(?:^|[:,-])[ \t\xa0]+", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


def decode(document: Document, findings: Findings) -> str:
    text = _decode_bytes(document, findings).lstrip("\ufeff").rstrip("\x00\x1a")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\xa0" in text:  # Text copied from a web page is laid out with no-break spaces.
        text = _SEPARATING_SPACE.sub(lambda found: found[0].replace("\xa0", " "), text)
    if text.lstrip().startswith("```"):
        text = _MARKDOWN_FENCE.sub("", text)
    return text


def _decode_bytes(document: Document, findings: Findings) -> str:
    name, content = document.name, document.content
    for magic, kind in _BINARY_FORMATS.items():
        if content.startswith(magic):
            raise findings.fatal(Origin(Source(name)), Code.ENCODING, f"the file is {kind}, and a spec is YAML or JSON")
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        place = at_line(name, content.count(b"\n", 0, error.start) + 1)
    hint = "save it as UTF-8"
    text = content.decode("cp1252", errors="replace")
    if not encoding.startswith("utf-8") or "\ufffd" in text or _CONTROL_CHARACTER.search(text):
        raise findings.fatal(place, Code.ENCODING, "the file is not UTF-8, UTF-16 or UTF-32 text", hint=hint)
    findings.add(place, Code.GUESSED_SYNTAX, "the file is not UTF-8, and was read as Windows-1252", hint=hint)
    return text.removeprefix("ï»¿")


def check_is_text(text: str, name: str, findings: Findings) -> None:
    """Run after a parser has failed, since control characters explain that better than the parser does."""
    if found := _CONTROL_CHARACTER.search(text):
        message = f"the file is not plain text: it has the control character U+{ord(found[0]):04X}"
        raise findings.fatal(at_offset(name, text, found.start()), Code.ENCODING, message)
