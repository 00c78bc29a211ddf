"""Module attribute names for node ids. They are also the parts of state-dict keys.

An id keeps its spelling wherever torch and TorchScript allow it. A changed one depends on that id alone, unless it
collides, so that editing other nodes does not change a key, and with it the weights. A node's `attribute` is never
changed.
"""

import keyword
import re
from collections.abc import Sequence, Set

from modelkiln.module_keys import KEY_ATTRIBUTE
from modelkiln.split_marks import SPLIT_ATTRIBUTE
from modelkiln.weights.unstored import KEPT_ATTRIBUTE
from modelkiln_service.code import asciify

_OF_MODULES = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules
    mtia named_buffers named_children named_modules named_parameters parameters register_backward_hook register_buffer
    register_forward_hook register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train training type xpu zero_grad
    _apply _backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl _forward_hooks
    _forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs
    _get_backward_hooks _get_backward_pre_hooks _get_name _is_full_backward_hook _load_from_state_dict
    _load_state_dict_post_hooks _load_state_dict_pre_hooks _maybe_warn_non_full_backward_hook _modules _named_members
    _non_persistent_buffers_set _parameters _register_load_state_dict_pre_hook _register_state_dict_hook
    _replicate_for_data_parallel _save_to_state_dict _slow_forward _state_dict_hooks _state_dict_pre_hooks _version
    _wrapped_call_impl
    """.split()  # noqa: SIM905
).union([KEY_ATTRIBUTE, KEPT_ATTRIBUTE, SPLIT_ATTRIBUTE])
# What a scripted module adds, and the words of TorchScript's own grammar.
_OF_TORCHSCRIPT = frozenset(
    """
    code code_with_constants define forward_magic_method get_debug_state graph graph_for inlined_graph original_name
    save save_to_buffer Ellipsis NoneType _c _concrete_type _constants_set _construct _disable_script_meta
    _finalize_scriptmodule _initializing _methods _reconstruct _save_for_lite_interpreter
    _save_to_buffer_for_lite_interpreter
    """.split()  # noqa: SIM905
).union(keyword.kwlist)
_OF_GRAPH_MODULES = frozenset(["code", "graph", "_code", "_graph", "_in_spec", "_out_spec", "_guards_fn"])
"""Only the root of an exported program is one."""
RESERVED = _OF_MODULES | _OF_TORCHSCRIPT

_MOST_CHARS = 200
_MOST_PARTS = 32
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_]{0,199}")


def attribute_fault(attribute: str) -> str:
    """Why no module can have this attribute, as it is written in a node. Empty if one can."""
    parts = attribute.split("/")
    if len(parts) > _MOST_PARTS or max(map(len, parts)) > _MOST_CHARS:
        return f"has more than {_MOST_PARTS} parts, or a part of more than {_MOST_CHARS} characters"
    if "." in attribute:
        return "has a dot, where a / nests"
    if not all(parts) or not attribute.isprintable():
        return "has a part that is empty, or is not printable"
    taken = (part for part in parts if part in _OF_MODULES or (part.startswith("__") and part.endswith("__")))
    return next((f"has {part}, a name that nn.Module keeps for itself" for part in taken), "")


def uncompilable_parts(key: str, *, is_scripted: bool) -> list[str]:
    """Those that a scripted module, or else an exported one, cannot have. Both paste names into code of their own."""
    parts = key.split(".")
    taken = _OF_TORCHSCRIPT if is_scripted else _OF_GRAPH_MODULES.intersection(parts[:1]).union(keyword.kwlist)
    return [part for part in parts if part in taken or not re.fullmatch(r"[A-Za-z0-9_-]+", part)]


def containers_of(key: str) -> set[str]:
    return {key[: match.start()] for match in re.finditer(r"\.", key)}


def renamed_attributes(ids: Sequence[str], exact: Set[str] = frozenset()) -> dict[str, str]:
    """For each id that cannot be its own attribute, one that is distinct, and is not the container of another.

    `exact` are the attributes that other nodes have already, with dots where they nest.
    """
    if not exact and RESERVED.isdisjoint(ids) and all(map(_PLAIN.fullmatch, ids)):
        return {}
    names = [name if _is_plain(name) else ".".join(map(_sanitised, name.split("/"))) for name in ids]
    containers = set().union(*map(containers_of, exact))
    kept = {name for name, original in zip(names, ids, strict=True) if name == original} - containers - exact
    taken = kept.union(exact)
    changed = [index for index, original in enumerate(ids) if original not in kept]
    for index in sorted(changed, key=lambda index: (names[index] != ids[index].replace("/", "."), ids[index])):
        name = names[index]
        outer = containers_of(name)
        if not taken.isdisjoint(outer) or len(outer) > _MOST_PARTS:
            name, outer = name.replace(".", "_"), set()
        stem, number = name, 1
        while name in taken or name in containers:
            number += 1
            name = f"{stem}_{number}"
        names[index] = name
        taken.add(name)
        containers |= outer
    return {ids[index]: names[index] for index in changed}


def _is_plain(name: str) -> bool:
    return name not in RESERVED and _PLAIN.fullmatch(name) is not None


def _sanitised(name: str) -> str:
    if _is_plain(name):
        return name
    spelled = "".join(c if asciify(c) or not c.isalnum() else f"u{ord(c):04x}" for c in name[:200])
    name = asciify(spelled)[:190] or "node"
    return f"{name}_" if name in RESERVED else name
