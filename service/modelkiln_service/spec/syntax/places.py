"""Places in text that has no structure yet."""

from modelkiln_service.diagnostics import Origin, Source


def at_line(name: str, line: int) -> Origin:
    return Origin(Source(name, lambda path: line))


def at_offset(name: str, text: str, offset: int) -> Origin:
    return at_line(name, text.count("\n", 0, offset) + 1)
