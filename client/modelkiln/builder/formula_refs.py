"""Finding and renaming the refs in a formula's text, so that formulas follow an edit of the nodes that they name."""

import re
from collections.abc import Callable, Container, Iterator

from modelkiln.syntax import NAME, NUMBER, STRING

# The first alternatives skip strings, numbers, function names and keyword arguments.
_TOKEN = re.compile(
    rf"{STRING}|{NUMBER}|{NAME}\s*(?:\(|=(?!=))|(?P<name>{NAME})(?P<selector>(?:\s*\[\s*:\s*\])?(?:\s*\.\s*\w+)*)"
)


def find_refs(text: str, shadowed: Container[str]) -> Iterator[tuple[str, str]]:
    """Each name with its selector, which is empty, `.port` or `[:]`. Params and sizes are included."""
    for token in _TOKEN.finditer(text):
        if token["name"] and token["name"] not in shadowed:
            yield token["name"], "".join(token["selector"].split())


def rename_refs(text: str, rename: Callable[[str], str]) -> str:
    """Renames only names with no selector: `lstm.h_n` is a different value from `lstm`."""
    return _TOKEN.sub(lambda each: rename(each["name"]) if each["name"] and not each["selector"] else each[0], text)
