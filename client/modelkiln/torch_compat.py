"""Every private torch name that modelkiln uses, so that a new release of torch can break only this file.

torch 2.16 no longer exports `torch.jit.script`, `trace`, `save` or `load`. They still work from their own modules.
Each name is imported when it is first used: some take seconds, and importing this module needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
    from torch._dynamo.source import ConstantSource as ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.export._patches import register_gru_while_loop_decomposition as register_gru_while_loop_decomposition
    from torch.export._patches import register_lstm_while_loop_decomposition as register_lstm_while_loop_decomposition
    from torch.export.exported_program import _convert_guards_to_code
    from torch.fx.experimental import _config
    from torch.jit import _recursive
    from torch.jit._fuser import optimized_execution as optimized_execution
    from torch.jit._script import call_prepare_scriptable_func as call_prepare_scriptable_func
    from torch.jit._script import script as script
    from torch.jit._serialization import load as load
    from torch.jit._serialization import save as save
    from torch.jit._trace import trace as trace
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    StridedShard = _StridedShard
    convert_guards_to_code = _convert_guards_to_code
    jit_recursive = _recursive
    symbolic_shapes_config = _config

# Our name, and its place in torch: a module, or `module:attribute`.
PLACES = {
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "StridedShard": "torch.distributed.tensor.placement_types:_StridedShard",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "call_prepare_scriptable_func": "torch.jit._script:call_prepare_scriptable_func",
    "convert_guards_to_code": "torch.export.exported_program:_convert_guards_to_code",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "jit_recursive": "torch.jit._recursive",
    "load": "torch.jit._serialization:load",
    "optimized_execution": "torch.jit._fuser:optimized_execution",
    "register_gru_while_loop_decomposition": "torch.export._patches:register_gru_while_loop_decomposition",
    "register_lstm_while_loop_decomposition": "torch.export._patches:register_lstm_while_loop_decomposition",
    "save": "torch.jit._serialization:save",
    "script": "torch.jit._script:script",
    "symbolic_shapes_config": "torch.fx.experimental._config",
    "trace": "torch.jit._trace:trace",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in PLACES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, _, attribute = PLACES[name].partition(":")
        return getattr(import_module(module), attribute) if attribute else import_module(module)
