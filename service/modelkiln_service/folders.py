"""The user's cache directory, shared by the server and by the command that edits its libraries."""

from collections.abc import Mapping
from pathlib import Path


def user_cache_dir(environment: Mapping[str, str]) -> Path:
    home = Path(environment.get("XDG_CACHE_HOME") or "~/.cache") / "modelkiln"
    return Path(environment.get("MODELKILN_CACHE_DIR", "").strip() or home).expanduser().absolute()
