"""The modelkiln client: validate a model, compile it, and load it as a plain PyTorch module.

    with Client("kiln.ml.svc:50051") as kiln:
        model = kiln.load("llama.yaml", seed=0)

Each name below is imported when it is first used, so that the command line can start its server before gRPC loads.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from modelkiln import errors

if TYPE_CHECKING:
    from modelkiln.aio import AsyncClient as AsyncClient
    from modelkiln.builder import Block as Block
    from modelkiln.builder import Input as Input
    from modelkiln.builder import Layer as Layer
    from modelkiln.builder import Model as Model
    from modelkiln.builder import Output as Output
    from modelkiln.builder import Param as Param
    from modelkiln.builder import formula as formula
    from modelkiln.builder import nn_module as nn_module
    from modelkiln.capturing.capture import Capture as Capture
    from modelkiln.capturing.capture import capture as capture
    from modelkiln.client import Client as Client
    from modelkiln.components import ComponentInfo as ComponentInfo
    from modelkiln.components import Registry as Registry
    from modelkiln.components import ServerInfo as ServerInfo
    from modelkiln.errors import AuthenticationError as AuthenticationError
    from modelkiln.errors import BuildError as BuildError
    from modelkiln.errors import CaptureError as CaptureError
    from modelkiln.errors import DeadlineError as DeadlineError
    from modelkiln.errors import FileError as FileError
    from modelkiln.errors import IntegrityError as IntegrityError
    from modelkiln.errors import InvalidRequestError as InvalidRequestError
    from modelkiln.errors import InvalidSpecError as InvalidSpecError
    from modelkiln.errors import LoadError as LoadError
    from modelkiln.errors import ModelkilnError as ModelkilnError
    from modelkiln.errors import NotFoundError as NotFoundError
    from modelkiln.errors import ServerError as ServerError
    from modelkiln.errors import UnavailableError as UnavailableError
    from modelkiln.estimate import BlockMemory as BlockMemory
    from modelkiln.estimate import Estimate as Estimate
    from modelkiln.estimate import MemoryUse as MemoryUse
    from modelkiln.manifest import Manifest as Manifest
    from modelkiln.report import Diagnostic as Diagnostic
    from modelkiln.report import NodeInfo as NodeInfo
    from modelkiln.report import Report as Report
    from modelkiln.report import TensorInfo as TensorInfo
    from modelkiln.requests import Document as Document
    from modelkiln.result import CompileResult as CompileResult
    from modelkiln.result import Conversion as Conversion
    from modelkiln.tensor_parallel.styles import tensor_parallel_plan as tensor_parallel_plan
    from modelkiln.torchscript import load_torchscript as load_torchscript
    from modelkiln.transport.call_context import Progress as Progress

_NAMES = {
    "aio": ["AsyncClient"],
    "builder": ["Block", "Input", "Layer", "Model", "Output", "Param", "formula", "nn_module"],
    "capturing.capture": ["Capture", "capture"],
    "client": ["Client"],
    "components": ["ComponentInfo", "Registry", "ServerInfo"],
    "errors": [name for name in vars(errors) if name.endswith("Error")],
    "estimate": ["BlockMemory", "Estimate", "MemoryUse"],
    "manifest": ["Manifest"],
    "report": ["Diagnostic", "NodeInfo", "Report", "TensorInfo"],
    "requests": ["Document"],
    "result": ["CompileResult", "Conversion"],
    "tensor_parallel.styles": ["tensor_parallel_plan"],
    "torchscript": ["load_torchscript"],
    "transport.call_context": ["Progress"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'modelkiln' has no attribute {name!r}")
        return getattr(import_module(f"modelkiln.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
