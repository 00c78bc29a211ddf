"""Every private torch name that modelkiln uses, so that a new release of torch can break only this file.

torch 2.16 no longer exports `torch.jit.script`, `trace`, `save` or `load`. They still work from their own modules.
Each name is imported when it is first used: some take seconds, and importing this module needs no torch.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch._C import DisableTorchFunction as DisableTorchFunction
    from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
    from torch._dynamo.source import ConstantSource as ConstantSource
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.export import ExportedProgram
    from torch.export._patches import register_gru_while_loop_decomposition as register_gru_while_loop_decomposition
    from torch.export._patches import register_lstm_while_loop_decomposition as register_lstm_while_loop_decomposition
    from torch.fx.experimental import _config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.jit import _recursive
    from torch.jit._fuser import optimized_execution as optimized_execution
    from torch.jit._script import call_prepare_scriptable_func as call_prepare_scriptable_func
    from torch.jit._script import script as script
    from torch.jit._serialization import load as load
    from torch.jit._serialization import save as save
    from torch.jit._trace import trace as trace
    from torch.nn import Module
    from torch.nn.utils.parametrizations import _WeightNorm
    from torch.testing._internal.distributed.fake_pg import FakeStore as FakeStore
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    StridedShard = _StridedShard
    WeightNorm = _WeightNorm
    add_tensors: Any
    assert_scalar: Any
    cpu_flash_attention: Any
    disable_current_modes: Any
    flash_attention: Any
    grouped_mm: Any
    is_view: Any
    jit_recursive = _recursive
    read_scalar: Any
    safe_softmax: Any
    scan_operator: Any
    symbolic_shapes_config = _config

SUPPORTED_RELEASES = "2.13 to 2.16"

# Our name, and its place in torch: `module:attribute`, or `module:` for a whole module.
PLACES = {
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "DataDependentOutputException": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "DynamicOutputShapeException": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "FakeStore": "torch.testing._internal.distributed.fake_pg:FakeStore",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "StridedShard": "torch.distributed.tensor.placement_types:_StridedShard",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "UnsupportedOperatorException": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    "WeightNorm": "torch.nn.utils.parametrizations:_WeightNorm",
    "add_tensors": "torch:ops.aten.add.Tensor",
    "assert_scalar": "torch:ops.aten._assert_scalar.default",
    "call_prepare_scriptable_func": "torch.jit._script:call_prepare_scriptable_func",
    "compiling_state": "torch._export.utils:_compiling_state_context",
    "cpu_flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "detect_is_causal_mask": "torch.nn.modules.transformer:_detect_is_causal_mask",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention",
    "grouped_mm": "torch:ops.aten._grouped_mm.default",
    "is_view": "torch:Tensor._is_view",
    "jit_recursive": "torch.jit._recursive:",
    "load": "torch.jit._serialization:load",
    "optimized_execution": "torch.jit._fuser:optimized_execution",
    "read_scalar": "torch:ops.aten._local_scalar_dense.default",
    "register_gru_while_loop_decomposition": "torch.export._patches:register_gru_while_loop_decomposition",
    "register_lstm_while_loop_decomposition": "torch.export._patches:register_lstm_while_loop_decomposition",
    "safe_softmax": "torch:ops.aten._safe_softmax.default",
    "save": "torch.jit._serialization:save",
    "scan_operator": "torch._higher_order_ops.scan:scan_op",
    "script": "torch.jit._script:script",
    "symbolic_shapes_config": "torch.fx.experimental._config:",
    "trace": "torch.jit._trace:trace",
    "validate_sample": "torch.distributions.distribution:Distribution._validate_sample",
}

# The attributes under which torch.compile's and activation checkpointing's wrappers keep their module.
COMPILED_MODULE = "_orig_mod"
CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"

EXTRA_STATE = "_extra_state"
"""The last part of the key under which a state dict has what `get_extra_state` gives."""

_PATCH_LOCK = threading.RLock()


@contextmanager
def jit_script_exported() -> Iterator[None]:
    """Restores `torch.jit.script` while a plugin is imported: PyTorch Geometric calls it then, and so do others."""
    public = vars(resolve_name("torch.jit:"))
    with _PATCH_LOCK:
        was_exported = "script" in public
        public.setdefault("script", resolve_name(PLACES["script"]))
        try:
            yield
        finally:
            if not was_exported:
                del public["script"]


@contextmanager
def exporting(is_announced: bool = True) -> Iterator[None]:
    """Makes `torch.compiler.is_exporting()` true, under which libraries skip their shortcuts that depend on data."""
    with _PATCH_LOCK, resolve_name(PLACES["compiling_state"])() if is_announced else nullcontext():
        yield


@contextmanager
def plain_fake_tensors() -> Iterator[None]:
    """Keeps them from logging a traceback for each error, and from hiding `tolist` from a torch function mode."""
    from unittest.mock import patch

    tolist = patch.object(resolve_name(PLACES["FakeTensor"]), "tolist", resolve_name("torch:Tensor.tolist"))
    with _PATCH_LOCK, tolist, patch("torch._subclasses.fake_tensor.log.disabled", True):
        yield


@contextmanager
def plain_attention() -> Iterator[None]:
    """Keeps torch's attention layers off their fused path, and from reading a mask to see whether it is causal."""
    from unittest.mock import patch

    from torch.backends import mha

    detector = PLACES["detect_is_causal_mask"].replace(":", ".")
    with (
        _PATCH_LOCK,
        patch.object(mha, "get_fastpath_enabled", lambda: False),
        patch(detector, lambda mask, is_causal=None, size=None: is_causal is True),
    ):
        yield


def fake_tensor_failures() -> tuple[type[Exception], ...]:
    """What an op raises if fake tensors cannot tell its result."""
    names = ("DataDependentOutputException", "DynamicOutputShapeException", "UnsupportedOperatorException")
    return tuple(resolve_name(PLACES[name]) for name in names)


def is_in_autograd_function() -> bool:
    """Its forward runs with forward-mode gradients off too, which `no_grad` leaves on."""
    import torch

    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextmanager
def unchecked_samples() -> Iterator[None]:
    """Keeps a distribution from checking a sample, for which it compares each size with 1."""
    from unittest.mock import patch

    with _PATCH_LOCK, patch(PLACES["validate_sample"].replace(":", "."), lambda distribution, value: None):
        yield


def has_hooks(module: Module, *, backward: bool = False) -> bool:
    if backward:
        on_weights = (each._backward_hooks for each in module.parameters(recurse=False))
        return bool(module._backward_hooks or module._backward_pre_hooks or any(on_weights))
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forget_input_guards(program: ExportedProgram) -> None:
    """Removes the size guards that `program.module()` would make for each of torch.export's assumptions."""
    program._guards_code = []


def keep_size_ranges(environment: ShapeEnv) -> None:
    """Stops a guard such as `T <= 25` from narrowing T's range, which would settle a later `T > 100` with no record."""
    vars(environment)["_refine_ranges"] = lambda condition: None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in PLACES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return resolve_name(PLACES[name])
