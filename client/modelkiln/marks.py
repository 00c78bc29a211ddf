"""Marks: attributes by which a module remembers its key in the model that it was made in.

Cutting a ModuleList renumbers its layers, so a stage's own keys do not say which weights are its. A mark is
`<layout>:<key>`. It is plain text, so that it survives copying, pickling and scripting.
"""

import hashlib
from collections.abc import Iterable

MARK = "_modelkiln_key"


def layout_of(keys: Iterable[str]) -> str:
    """A short digest of a model's state-dict keys. A mark means nothing to a build with another layout."""
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:12]
