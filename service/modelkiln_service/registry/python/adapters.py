"""The table of built-in components that wrap Python classes: NnModule, Hugging Face and PyTorch Geometric."""

from __future__ import annotations

from modelkiln_service.registry.plugin_manager import PluginManager
from modelkiln_service.registry.python.integrations import geometric, huggingface, torch_modules
from modelkiln_service.registry.python.layer import PythonLayer
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES

_OF_ANY_ROLE = {"NnModule": torch_modules.NnModule, "torch_module": torch_modules.TorchModule}

_ADAPTERS: dict[str, tuple[type[PythonLayer], str | None, dict[str, object]]] = {
    **{name: (kind, None, {}) for name, kind in _OF_ANY_ROLE.items()},
    "hf_model": (huggingface.PretrainedModel, None, {}),
    "hf_config": (huggingface.ConfiguredModel, None, {}),
    "hf_causal_lm": (huggingface.CausalLanguageModel, None, {}),
    **{
        name: (
            geometric.Convolution,
            "graph_conv",
            {"class_name": class_name, "params_model": params, "__doc__": f"PyTorch Geometric's {class_name}."},
        )
        for name, (class_name, params) in geometric.NAMED_CONVOLUTIONS.items()
    },
    "pyg": (geometric.Convolution, "graph_conv", {}),
    "pyg_model": (geometric.Network, "graph_conv", {}),
}


class Adapters:
    def __init__(self, manager: PluginManager) -> None:
        self._manager = manager
        self._records: dict[tuple[str, str | None], ComponentRecord] = {}

    def named(self, name: str, role: str | None) -> list[ComponentRecord]:
        if name not in _ADAPTERS:
            return []
        kind, own_role, attributes = _ADAPTERS[name]
        role = role if name in _OF_ANY_ROLE and role in ROLES else own_role
        if (name, role) not in self._records:
            written = f"{role}/{name}" if role != own_role else name
            definition = kind.bound(self._manager, written, ROLES.get(role or ""), **attributes)
            self._records[name, role] = ComponentRecord(name, definition, role)
        return [self._records[name, role]]

    def records(self) -> list[ComponentRecord]:
        return [record for name in _ADAPTERS for record in self.named(name, None)]
