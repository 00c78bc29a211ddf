"""The refs that a formula names in its text, with no wire. Specs from files are written that way."""

import re
from collections.abc import Callable, Container, Iterator

_NAME = r"(?:\w|[^\x00-\x7f\s])++"
# A string, a number, a function or a keyword argument is passed over.
_TOKEN = re.compile(
    rf""" "[^"]*" | '[^']*'
      | [0-9][0-9_]*\.?[0-9_]*(?:[eE][-+]?[0-9]+)?
      | {_NAME}\s*(?:\(|=(?!=))
      | (?P<name>{_NAME})(?P<selector>(?:\s*\[\s*:\s*\])?(?:\s*\.\s*\w+)*)""",
    re.VERBOSE,
)


def mentions(text: str, hidden: Container[str]) -> Iterator[tuple[str, str]]:
    """Each name, with what follows it: nothing, `.port` or `[:]`. Params and sizes are among them."""
    for token in _TOKEN.finditer(text):
        if token["name"] and token["name"] not in hidden:
            yield token["name"], "".join(token["selector"].split())


def with_names_changed(text: str, change: Callable[[str], str]) -> str:
    """Only names that stand alone are changed: `lstm.h_n` is another value than `lstm`."""
    return _TOKEN.sub(
        lambda token: change(token["name"]) if token["name"] and not token["selector"] else token[0], text
    )
