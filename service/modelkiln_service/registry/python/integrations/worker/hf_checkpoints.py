"""Loading of a Hugging Face checkpoint, with an error or a warning for each tensor that is missing or misshapen."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import format_shape

# Parts of a base model that only some tasks use, so that checkpoints of the other tasks leave them out.
_OPTIONAL = re.compile(r"(.*\.)?(pooler\..*|mask_token|masked_spec_embed|num_batches_tracked)")
_NAMES_SHOWN = 6


def read(
    model_class: Any, config: Any, folder: Path, dtype: torch.dtype, needed: Sequence[Weight]
) -> tuple[Mapping[str, torch.Tensor], list[Problem]]:
    """The state dict, and a warning if a new head had to be seeded. Any other gap in `needed` is an error."""
    model, found = model_class.from_pretrained(
        folder, config=config, dtype=dtype, use_safetensors=True, ignore_mismatched_sizes=True, output_loading_info=True
    )
    state: Mapping[str, torch.Tensor] = model.state_dict()
    names = [weight.name for weight in needed]
    misshapen = {name: (theirs, ours) for name, theirs, ours in found["mismatched_keys"]}
    if wrong := [name for name in names if name in misshapen]:
        theirs, ours = map(format_shape, misshapen[wrong[0]])
        message = f"has a checkpoint with other shapes than its config gives for {_listed(wrong)}"
        raise Problem(Code.CHECKPOINT_MISMATCH, f"{message}: the first is {theirs}, and should be {ours}")
    missing = [name for name in names if name in found["missing_keys"]]
    new = _new_head(model, missing)
    if lost := [name for name in missing if name not in new]:
        unused = sorted(found["unexpected_keys"])
        hint = f"nothing takes its {_listed(unused)}" if unused else "for random weights, name it as config, not model"
        raise Problem(Code.CHECKPOINT_MISMATCH, f"has a checkpoint that lacks {_listed(lost)}", hint)
    _check_ties(state, needed)
    message = f"has a checkpoint without {_listed(new)}, which the seed gave first values to"
    return state, [Problem(Code.CHECKPOINT_PARTIAL, message, "train them before relying on them")] if new else []


def _new_head(model: Any, missing: Iterable[str]) -> list[str]:
    """The tensors that a valid checkpoint may lack. A head is new unless the checkpoint was saved from this class."""
    may_lack_head = model.base_model is not model and type(model).__name__ not in (model.config.architectures or ())
    base = f"{model.base_model_prefix}."
    return [name for name in missing if _OPTIONAL.fullmatch(name) or (may_lack_head and not name.startswith(base))]


def _check_ties(state: Mapping[str, torch.Tensor], weights: Iterable[Weight]) -> None:
    """transformers unties two tensors that differ in the checkpoint, whatever the config says."""
    for weight in weights:
        tensor = state[weight.name]
        for alias in weight.aliases:
            if not (state[alias].is_set_to(tensor) or state[alias].equal(tensor)):
                message = f"has a config that ties {alias} to {weight.name}, and a checkpoint in which they differ"
                raise Problem(Code.CHECKPOINT_MISMATCH, message, "set tie_word_embeddings to false")


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more
