"""Decoding a file's bytes as UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import json
import re

from modelkiln_service.diagnostics import Code, Origin, Source
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings, at_offset

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MARKDOWN_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_REREAD = "\udc00"
"""Marks the first invalid byte. No codec yields a lone surrogate."""


def _reread_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Rereads from the start, since some Windows-1252, such as `ß“`, is also valid UTF-8."""
    assert isinstance(error, UnicodeDecodeError)
    return _REREAD + error.object.decode("cp1252", "replace"), len(error.object)


codecs.register_error(__name__, _reread_as_windows_1252)


def decode(document: Document, findings: Findings) -> str:
    """The text, with Unix line endings, and without a byte-order mark, an end-of-file mark or a Markdown fence."""
    encoding = json.detect_encoding(document.content)
    valid, is_reread, text = document.content.decode(encoding, errors=__name__).rpartition(_REREAD)
    if is_reread:
        _report_not_unicode(text, encoding, at_offset(document.name, valid, len(valid)), findings)
    text = text.lstrip("\ufeff").rstrip("\x00\x1a")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith("```") and (fences := list(_MARKDOWN_FENCE.finditer(text))):
        for fence in dict.fromkeys((fences[-1], fences[0])):  # Any between these two are in quoted text.
            text = text[: fence.start()] + text[fence.end() :]
    return text


def _report_not_unicode(text: str, encoding: str, place: Origin, findings: Findings) -> None:
    hint = "save it as UTF-8"
    if _CONTROL_CHARACTER.search(text) and encoding not in ("utf-16", "utf-32"):  # These two have a byte-order mark.
        file = Origin(Source(place.source.name))
        raise findings.fatal(file, Code.ENCODING, "the file is binary data, and a spec is YAML or JSON")
    if not encoding.startswith("utf-8") or "\ufffd" in text:
        raise findings.fatal(place, Code.ENCODING, "the file is not UTF-8, UTF-16 or UTF-32 text", hint=hint)
    findings.add(place, Code.GUESSED_SYNTAX, "the file is not UTF-8, and was read as Windows-1252", hint=hint)


def check_is_text(text: str, name: str, findings: Findings) -> None:
    """Run after a parser has failed, since control characters explain that better than the parser does."""
    if found := _CONTROL_CHARACTER.search(text):
        message = f"the file is not plain text: it has the control character U+{ord(found[0]):04X}"
        raise findings.fatal(at_offset(name, text, found.start()), Code.ENCODING, message)
