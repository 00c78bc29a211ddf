"""The refs that a formula names in its text, with no wire. Specs from files are written that way."""

import re
from collections.abc import Callable, Container, Iterator

# A string, a number, a function or a keyword argument is passed over.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|\d[\w.]*|\w+\s*(?:\(|=(?!=))|(?P<name>\w+)(?P<selector>(?:\[:\])?(?:\.\w+)*)""")


def mentions(text: str, hidden: Container[str]) -> Iterator[tuple[str, str]]:
    """Each name, with what follows it: nothing, `.port` or `[:]`. Params and sizes are among them."""
    tokens = _TOKEN.finditer(text)
    return ((token["name"], token["selector"]) for token in tokens if token["name"] and token["name"] not in hidden)


def with_names_changed(text: str, change: Callable[[str], str]) -> str:
    """Only names that stand alone are changed: `lstm.h_n` is another value than `lstm`."""
    return _TOKEN.sub(
        lambda token: change(token["name"]) if token["name"] and not token["selector"] else token[0], text
    )
