"""The diagnostics collector for readers, with error recovery, so that one pass reports every mistake."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Origin, Severity, Source
from modelkiln_service.limits import Limits
from modelkiln_service.spec.model import Node

MAX_ERRORS = 200
"""A file with more is hardly a spec, and a hint for each would be slow. Warnings stop here too."""

_NON_BLOCKING = frozenset({Code.UNKNOWN_KEY, Code.DUPLICATE_KEY})


def at_line(name: str, line: int) -> Origin:
    """A place in text that has not been parsed."""
    return Origin(Source(name, lambda path: line))


def at_offset(name: str, text: str, offset: int) -> Origin:
    return at_line(name, text.count("\n", 0, offset) + 1)


class SpecTooLargeError(DiagnosticError):
    """A spec passes max_spec_bytes, as it is written or once its aliases or blocks are expanded."""


class Findings:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.diagnostics: list[Diagnostic] = []
        self.blocking = 0
        """How many errors leave the spec not worth analysing."""
        self.errors = 0
        self._seen: defaultdict[str, set[Hashable]] = defaultdict(set)

    def add(self, origin: Origin, code: Code, message: str, **details: Any) -> None:
        is_error = code.severity is Severity.ERROR
        if is_error or len(self.diagnostics) < MAX_ERRORS:
            self.diagnostics.append(Diagnostic.at(origin, code, message, **details))
        self.errors += is_error
        self.blocking += is_error and code not in _NON_BLOCKING
        if self.errors >= MAX_ERRORS:
            rest = Diagnostic(Code.LEFT_OUT, f"reading stopped after {MAX_ERRORS} errors", file=origin.source.name)
            raise DiagnosticError(*self.diagnostics, rest)

    def is_first(self, topic: str, subject: Hashable, at_most: int = 1000) -> bool:
        """Deduplicates warnings: true once for each subject, and for `at_most` subjects of a topic."""
        seen = self._seen[topic]
        if subject in seen or len(seen) >= at_most:
            return False
        seen.add(subject)
        return True

    def recover(self, blocking_before: int) -> bool:
        """Whether there are new errors, which stop blocking: the caller leaves a placeholder, and analysis goes on."""
        failed, self.blocking = self.blocking > blocking_before, blocking_before
        return failed

    def or_placeholder(self, node: Node, blocking_before: int) -> Node:
        """The node, or a placeholder if reading it met errors."""
        return Node(id=node.id, inputs=(), origin=node.origin) if self.recover(blocking_before) else node

    def fatal(self, origin: Origin, code: Code, message: str, **details: Any) -> DiagnosticError:
        """The error to raise where reading cannot go on."""
        return DiagnosticError(*self.diagnostics, Diagnostic.at(origin, code, message, **details))

    def duplicate_key(self, origin: Origin, key: str, first_line: int) -> None:
        hint = f"it is first given on line {first_line}"
        self.add(origin, Code.DUPLICATE_KEY, f"the key {key} is given twice", hint=hint)

    def too_deep(self, origin: Origin, what: str) -> DiagnosticError:
        message = f"{what} nest deeper than max_nesting allows ({self.limits.max_nesting})"
        return self.fatal(origin, Code.LIMIT_EXCEEDED, message)

    def check_size(self, size_bytes: int, origin: Origin, message: str) -> None:
        """`message` is a template, with the fields `size` and `allowed`."""
        if size_bytes > (allowed := self.limits.max_spec_bytes):
            message = message.format(size=f"{size_bytes:,}", allowed=f"{allowed:,}")
            raise SpecTooLargeError(*self.fatal(origin, Code.LIMIT_EXCEEDED, message).diagnostics)

    def check_node_count(self, count: int, origin: Origin) -> None:
        if count > self.limits.max_nodes:
            message = f"there are {count:,} nodes, and max_nodes allows {self.limits.max_nodes:,}"
            raise self.fatal(origin, Code.LIMIT_EXCEEDED, message)

    def finish(self) -> tuple[Diagnostic, ...]:
        """The diagnostics, by file and line. Raises them if any is blocking."""
        found = tuple(sorted(dict.fromkeys(self.diagnostics), key=lambda each: (each.file, each.line)))
        if self.blocking:
            raise DiagnosticError(*found)
        return found
