"""Diagnostics for malformed YAML: libyaml's complaint, with the likeliest line and a hint."""

import re
from dataclasses import dataclass
from typing import Literal

import yaml

from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.spec.findings import Findings, at_line
from modelkiln_service.spec.respelling import as_substitution

_TEMPLATE = re.compile(r"((?<!expr)[:,\[] ?(?=\$\{[^{}]{1,80}\} ?[,\]}]))?(\$\{[^{}]{1,80}\})")
"""`${w}`, after the mark that it follows if it is a whole value."""
_TEMPLATE_HINT = "in an expr, write the name alone; elsewhere put the whole value in '$(...)', with bare names"
_FORMULA = re.compile(r"\$\(|\bexpr:|\[:\]")
QUOTE_HINT = "inside {...} and [...], a formula or ref that has commas, colons or brackets needs quotes"
_COLON_BEFORE_INDICATOR = re.compile(r":[,?\[\]{}]")
_CLOSED_QUOTES = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+'""", re.DOTALL)


@dataclass(eq=False)
class MalformedYaml(Exception):
    error: yaml.YAMLError
    parsed: str
    """The text that libyaml was given, which the error's marks index."""
    in_flow: bool
    """Whether the innermost open collection is a {...} or a [...]."""

    @property
    def line(self) -> int:
        mark = self.error.problem_mark if isinstance(self.error, yaml.MarkedYAMLError) else None
        return mark.line + 1 if mark else 0

    def explain(self, text: str, name: str, findings: Findings) -> DiagnosticError:
        """`text` is the file as it was written, before any repair of its white space."""
        error = self.error
        if not isinstance(error, yaml.MarkedYAMLError):
            place = at_line(name, text.encode().count(b"\n", 0, getattr(error, "position", 0)) + 1)
            return findings.fatal(place, Code.ENCODING, "the file has a character that YAML does not allow")
        construct = self._construct(error)
        if construct == "too deep":
            return findings.too_deep(at_line(name, self.line), "lists and mappings")
        written = text.rstrip().split("\n")
        line, context = min(self.line, len(written)), error.context or ""
        if error.context_mark and (opening_line := error.context_mark.line + 1) < line:
            if construct == "block":
                context += f" that starts on line {opening_line}"
            else:  # What was left open is the mistake, rather than whatever came after it.
                context, line = f"{context}; it is still open on line {line}", opening_line
        hint = ""
        if construct == "flow" and (template := _TEMPLATE.search(written[line - 1])):
            value = template[2]
            hint = f"write '{as_substitution(value)}' in place of {value}" if template[1] else _TEMPLATE_HINT
        elif construct in ("flow", "plain") and _FORMULA.search(written[line - 1]):
            hint = QUOTE_HINT
        elif construct not in ("flow", "quoted"):
            hint = "check the indentation, and quote text that has ': ' in it or starts with @, * or %"
        message = f"the YAML is malformed: {error.problem} {context}".rstrip()
        return findings.fatal(at_line(name, line), Code.SYNTAX, message, hint=hint)

    def _construct(self, error: yaml.MarkedYAMLError) -> Literal["flow", "block", "quoted", "plain", "too deep", ""]:
        """What libyaml was reading. It says so only in prose, so this goes by the text at its marks."""
        if not (error.context_mark and error.problem_mark):
            return ""
        text, start, end = self.parsed, error.context_mark.index, error.problem_mark.index
        if isinstance(error, yaml.parser.ParserError):
            return "flow" if self.in_flow and not text.startswith(("!", "&"), start) else "block"
        if start == end:  # Newer scanners refuse a bracket that nests too deep, and look ahead, so they stop first.
            return "too deep" if text.startswith(("[", "{"), start) else ""
        if text.startswith(("|", ">"), start):
            return "block"
        if text.startswith(("'", '"'), start):
            return "" if _CLOSED_QUOTES.match(text, start, end) else "quoted"
        return "plain" if _COLON_BEFORE_INDICATOR.match(text, end) else ""
