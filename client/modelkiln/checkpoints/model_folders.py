"""What a Hugging Face folder holds besides its weights: a config, and the files that go along to the next folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeGuard, cast

from modelkiln.checkpoints import hub
from modelkiln.checkpoints.header import refuse_pointer
from modelkiln.files import CONFIG_NAME, check_regular, file_errors, read_chunks
from modelkiln.settings import StrPath, user_path

_CODE_SUFFIXES = (".py", ".pyc", ".pkl")
PRESET_NAMES = frozenset({
    "actor_critic", "gnn_encoder", "gnn_node_classifier", "gnn_pretrainer", "llama", "moe", "resnet50", "sparse_moe",
    "tiny_gpt", "tiny_reward_model", "unet", "vae", "vit",
})  # fmt: skip
"""The built-in presets. Programs name them beside folders of the same names, which `-o llama` makes."""


def is_model_folder(path: StrPath) -> bool:
    return os.path.lexists(user_path(path) / CONFIG_NAME)


def is_folder_spec(spec: object) -> TypeGuard[StrPath]:
    """Whether a spec is a model's folder, which a built-in preset's bare name never is."""
    is_path = isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec != "" and spec not in PRESET_NAMES)
    return is_path and is_model_folder(cast("StrPath", spec))


def carried_files(folders: Iterable[Path]) -> dict[str, Path]:
    """The tokenizer's files and the like, by name, of the first folder that has any. Two tokenizers are never mixed."""
    for folder in folders:
        with file_errors("read", folder):
            # A link whose target is gone is kept, so that reading it says so.
            found = {path for pattern in hub.EXTRA_FILES for path in folder.glob(pattern) if not path.is_dir()}
        if kept := [path for path in found if path.suffix not in _CODE_SUFFIXES and not path.name.startswith(".")]:
            for path in kept:  # Now, and not after a long build.
                check_regular(path)
                refuse_pointer(path, next(read_chunks(path), b""))
            return {path.relative_to(folder).as_posix(): path.absolute() for path in sorted(kept)}
    return {}
