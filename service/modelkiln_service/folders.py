"""Where this user's servers keep their cache. The command that edits their libraries must agree with them."""

from collections.abc import Mapping
from pathlib import Path


def user_cache_dir(environment: Mapping[str, str]) -> Path:
    home = Path(environment.get("XDG_CACHE_HOME") or "~/.cache") / "modelkiln"
    return Path(environment.get("MODELKILN_CACHE_DIR", "").strip() or home).expanduser().absolute()
