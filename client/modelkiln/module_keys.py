"""The attribute in which a submodule records its original state-dict key, for `Client.fill`.

Slicing a ModuleList renumbers its layers, so a pipeline stage's own keys do not say which weights it needs. The value
is `<keys digest>:<key>`: a plain string, which survives copying, pickling and scripting.
"""

import hashlib
from collections.abc import Iterable

KEY_ATTRIBUTE = "_modelkiln_key"


def keys_digest(keys: Iterable[str]) -> str:
    """A short digest of a model's state-dict keys. A recorded key is ignored by a build with other keys."""
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:12]
