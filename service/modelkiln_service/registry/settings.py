"""Registry settings: the libraries, classes and models that the operator trusts. A request cannot add to them."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class RegistrySettings:
    cache_dir: Path | None = None
    """Indexes and probes are kept in a folder of their own within it. With None, they are kept only in memory."""
    library_folders: tuple[Path, ...] = ()
    library_list: Path | None = None
    """A file that lists more folders, and is read again when it changes: see `user_library_list`."""
    allowed_factories: tuple[str, ...] = ()
    """Each is `module:name`."""
    allowed_models: tuple[str, ...] = ()
    """Hugging Face models: `owner/name`, `owner/name@revision`, `owner/*`, or a folder."""
    import_timeout_seconds: float = 60.0
    max_hub_cache_bytes: int = 16 << 30
    """For Hugging Face downloads within `cache_dir`."""


def user_library_list() -> Path:
    """The file that `modelkiln library` edits."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "modelkiln" / "libraries.json"
