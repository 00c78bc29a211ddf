"""`modelkiln.load_torchscript`: one way to load a TorchScript file on every supported release of torch."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from modelkiln import torch_compat
from modelkiln.errors import LoadError
from modelkiln.files import file_errors
from modelkiln.settings import StrPath, user_path

if TYPE_CHECKING:
    import torch


def load_torchscript(path: StrPath, map_location: str | torch.device | None = None) -> torch.jit.ScriptModule:
    """Does what `torch.jit.load` did until torch removed it. `map_location` is the device for the weights.

    The file is code, so load only one that you trust.
    """
    try:
        import torch
    except ModuleNotFoundError:
        raise LoadError("loading a TorchScript file needs PyTorch, which is not installed") from None
    file = user_path(path)
    with file_errors("read", file):
        file.open("rb").close()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            warnings.simplefilter("ignore", FutureWarning)
            module: torch.jit.ScriptModule = torch_compat.load(file, map_location)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise LoadError(f"torch {torch.__version__} cannot load {file} as TorchScript: {reason}") from error
    return module
