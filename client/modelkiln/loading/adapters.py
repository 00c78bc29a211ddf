"""peft support: the module layout of a model that peft has wrapped. peft itself is never imported."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

WRAPPED = ("base_model", "model", "base_layer", "original_module", "token_adapter")
"""The children under which peft's modules keep what they wrap. Any other child belongs to an adapter."""

COPIES = ("modules_to_save", "ln_tuning_layers")
"""Children that hold, for each adapter, a trainable copy of what is wrapped."""

# These initialisers move a part of each base weight into the adapter.
_SPLITTING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def base_weight_changes(module: nn.Module) -> Iterator[str]:
    """How an adapter has changed this module's base weights. Each reason follows the module's name in a message."""
    if merged := vars(module).get("merged_adapters"):
        yield f"has the adapter {merged[0]} merged into its weights: unmerge it first"
    for name, config in vars(module).get("peft_config", {}).items():
        if str(init := getattr(config, "init_lora_weights", "")).lower().startswith(_SPLITTING_INITS):
            yield f"has the adapter {name}, which {init} cut out of its weights: fill it before peft wraps it"
