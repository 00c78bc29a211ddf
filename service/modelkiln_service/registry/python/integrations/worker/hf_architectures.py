"""Resolution of a Hugging Face config and its overrides to the transformers classes that build the model.

Classes come from transformers' own tables, by exact name, so neither a request nor a config can bring in other code.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from modelkiln_service import code
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem, Problems, suggest
from modelkiln_service.registry.python.probe.precision import named_tensors

# These say how a model was saved, or how to load and run it, and not what it is.
_NOT_ARCHITECTURE = frozenset(
    {"architectures", "attn_implementation", "auto_map", "custom_pipelines", "dtype", "experts_implementation"}
    | {"model_type", "name_or_path", "return_dict", "task_specific_params", "torch_dtype", "torchscript"}
    | {"transformers_version", "transformers_weights"}
)
# A request may not change these, and the model should still have them.
_KEPT_AS_SAVED = ("architectures", "model_type", "task_specific_params")
_BUILT_IN_ATTENTION = ("eager", "sdpa")
_REFUSED_IN_A_CONFIG = ("quantization_config", "use_pretrained_backbone", "use_timm_backbone")
_POSITION_TABLE = re.compile(r"(.*\.)?(wpe|position_embeddings?|embed_positions)")
_NOT_TENSORS = ("past_key_values", "logits_to_keep", "cache_position", "encoder_outputs")


def describe(
    base: str | Mapping[str, Any],
    generation: Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    *,
    causal_lm: bool,
    pretrained: bool,
) -> dict[str, Any]:
    """`base` is a config class's name, or the content of a config.json; `generation`, of a generation_config.json."""
    base, generation, overrides = json.loads(json.dumps([base, generation, overrides]), object_hook=_special_float)
    config_class = _config_class(base)
    saved = {} if isinstance(base, str) else _architecture_of(base)
    # A config's constructor changes the mappings that it is given.
    original = config_class(**deepcopy(saved))
    _check_overrides(original, overrides, "")
    renamed = {original.attribute_map.get(key, key): value for key, value in overrides.items()}
    if "num_labels" in renamed:
        saved = {key: value for key, value in saved.items() if key not in ("id2label", "label2id")}
    fields = _merged(saved, renamed)
    config = config_class(**deepcopy(fields))
    model_class = _model_class(config, causal_lm)
    if model_class.config_class is config.sub_configs.get("text_config"):  # The language model of a multimodal one.
        original, config = original.text_config, config.text_config
        fields = _architecture_of(config.to_dict())
    if pretrained and overrides:
        _check_weights_kept(model_class, original, config)
    generates = pretrained and not isinstance(base, str) and model_class.can_generate()
    return {
        "config_class": type(config).__name__,
        "model_class": model_class.__name__,
        "fields": fields,
        "generation": _generation_fields(generation, dict(base), renamed) if generates else None,
        "ports": _ports(model_class),
        "positions": _max_tokens(model_class, config),
        "caches": _caches(model_class, config),
    }


def uncast_tensors(model_class: Any, config: Any, dtype: torch.dtype) -> list[str]:
    """The parameters and buffers that `from_pretrained(dtype=dtype)` leaves in another floating dtype."""
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype)
    globs = [*(model._keep_in_fp32_modules_strict or ())] if dtype.itemsize == 2 else []
    globs += (model._keep_in_fp32_modules or ()) if dtype is torch.float16 else ()
    listed = {name for name in model.state_dict() for glob in globs if re.search(glob.replace("*", ".*"), name)}
    return [
        name
        for name, tensor in named_tensors(model).items()
        if tensor.is_complex() or (tensor.is_floating_point() and (tensor.dtype is not dtype or name in listed))
    ]


def _special_float(mapping: dict[str, Any]) -> Any:
    """transformers 5 writes `{"__float__": "Infinity"}`. Version 4 wrote the bare word, which `json` reads."""
    is_tag = len(mapping) == 1 and mapping.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(mapping["__float__"]) if is_tag else mapping


def _generation_fields(saved: Any, config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As `from_pretrained` finds them: in their own file, or else among the config's fields, where they used to be."""
    kind: Any = transformers.GenerationConfig
    generation = kind.from_model_config(config) if saved is None else kind.from_dict(saved)
    generation.update(**overrides)
    return {key: value for key, value in generation.to_diff_dict().items() if key != "transformers_version"}


def _caches(model_class: Any, config: Any) -> bool:
    """Whether `forward` can be told `use_cache=False`."""
    parameters = inspect.signature(model_class.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "use_cache" in parameters or (takes_any and hasattr(config, "use_cache"))


def _config_class(base: str | Mapping[str, Any]) -> Any:
    names = configuration_auto.CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
    usable = {kind: name for kind, name in names.items() if not kind.startswith("timm")}
    if isinstance(base, str):
        if base not in usable.values():
            message = f"has config {base:.80}, which is not a config class of transformers"
            raise Problem(Code.INVALID_PARAM, message, suggest(base, usable.values()), "config")
        return getattr(transformers, base)
    if (kind := base.get("model_type")) not in usable:
        message = f"names a model of the type {kind!r:.80}, which needs code from outside transformers"
        raise Problem(Code.FACTORY_NOT_ALLOWED, message, "remote code is never run: register it as a layer instead")
    return getattr(transformers, usable[kind])


def _architecture_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    if refused := [key for key in _REFUSED_IN_A_CONFIG if saved.get(key)]:
        raise Problem(Code.FACTORY_NOT_ALLOWED, f"names a model whose config has {refused[0]}, which is not supported")
    return {key: value for key, value in _without_loading_fields(saved).items() if key != "model_type"}


def _without_loading_fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_loading_fields(value) if _is_nested_config(key, value) else value
        for key, value in saved.items()
        if key in _KEPT_AS_SAVED
        or (key == "attn_implementation" and value in _BUILT_IN_ATTENTION)
        or (_is_architecture(key) and code.is_identifier(key))
    }


def _is_nested_config(key: str, value: object) -> bool:
    return isinstance(value, dict) and (key.endswith("config") or "model_type" in value)


def _is_architecture(key: str) -> bool:
    return key not in _NOT_ARCHITECTURE and not key.startswith("_")


def _check_overrides(config: Any, overrides: Mapping[str, Any], within: str) -> None:
    """transformers would accept a misspelt key, and ignore it."""
    declared = [name for name in inspect.signature(type(config)).parameters if name != "kwargs"]
    known = list(filter(_is_architecture, [*config.to_dict(), *config.attribute_map, *declared, "num_labels"]))
    problems = [
        Problem(Code.UNKNOWN_PARAM, f"overrides {within}{key:.80}, which {type(config).__name__} lacks", hint, key)
        for key in overrides
        if key not in known
        for hint in [suggest(key, known)]
    ]
    if problems:
        raise Problems(problems)
    for key, value in overrides.items():
        inner = getattr(config, key, None)
        if isinstance(inner, transformers.PreTrainedConfig) and isinstance(value, dict):
            _check_overrides(inner, value, f"{within}{key}.")
        elif key in config.sub_configs:
            message = f"overrides {within}{key}, and only the fields of a config that it already has can be changed"
            raise Problem(Code.INVALID_PARAM, message, param=key)


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and _is_nested_config(key, base.get(key))
        merged[key] = _merged(base[key], value) if is_nested else value
    return merged


def _model_class(config: Any, causal_lm: bool) -> Any:
    table = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING if causal_lm else modeling_auto.MODEL_MAPPING
    if type(config) not in table:
        kind = "causal language model" if causal_lm else "model"
        raise Problem(Code.INVALID_PARAM, f"has a {type(config).__name__}, for which transformers has no {kind}")
    found: Any = table[type(config)]
    choices = found if isinstance(found, tuple | list) else [found]
    return next((each for each in choices if each.__name__ in (config.architectures or ())), choices[0])


def _check_weights_kept(model_class: Any, original: Any, config: Any) -> None:
    with torch.device("meta"):
        before, after = model_class(original).state_dict(), model_class(config).state_dict()
    if changed := [name for name, tensor in after.items() if name not in before or before[name].shape != tensor.shape]:
        message = f"has overrides that change {changed[0]}, so the pretrained weights would not fit"
        raise Problem(Code.INVALID_PARAM, message, "use hf_config, which has random weights")


def _max_tokens(model_class: Any, config: Any) -> int | None:
    """None unless positions index a table. Running past its end depends on the data, so no probe would see it."""
    if (most := getattr(config, "max_position_embeddings", None)) is None:
        return None
    with torch.device("meta"):
        model = model_class(config)
    for name, table in model.named_modules():
        if isinstance(table, torch.nn.Embedding) and _POSITION_TABLE.fullmatch(name):
            # RoBERTa and similar models count positions from just past the padding's row.
            return int(most if table.padding_idx is None else min(most, table.num_embeddings - table.padding_idx - 1))
    return None


def _ports(model_class: Any) -> list[Port]:
    """The main input, then the mask, then whatever other tensors `forward` takes."""
    parameters = inspect.signature(model_class.forward).parameters
    tensors = [
        name for name, each in parameters.items() if "Tensor" in str(each.annotation) and name not in _NOT_TENSORS
    ]
    main = model_class.main_input_name if model_class.main_input_name in tensors else tensors[0]
    others = sorted((name for name in tensors if name != main), key=lambda name: name != "attention_mask")
    return [
        Port(main, optional=main == "input_ids" and "inputs_embeds" in tensors),
        *(Port(name, optional=True) for name in others),
    ]
