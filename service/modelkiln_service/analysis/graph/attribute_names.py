"""Module attribute names for node ids. They are also the parts of state-dict keys.

An id keeps its spelling wherever torch and TorchScript allow it. A changed one depends on that id alone, unless it
collides, so that editing other nodes does not change a key, and with it the weights.
"""

import keyword
import re
from collections.abc import Sequence

from modelkiln_service.code import asciify

# What nn.Module and a scripted module already use, and the words of TorchScript's own grammar.
RESERVED = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules
    mtia named_buffers named_children named_modules named_parameters parameters register_backward_hook register_buffer
    register_forward_hook register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train training type xpu zero_grad
    code code_with_constants define forward_magic_method get_debug_state graph graph_for inlined_graph original_name
    save save_to_buffer Ellipsis NoneType
    """.split()  # noqa: SIM905
).union(keyword.kwlist)

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_]{0,199}")


def renamed_attributes(ids: Sequence[str]) -> dict[str, str]:
    """For each id that cannot be its own attribute, one that is distinct, and is not the container of another."""
    if RESERVED.isdisjoint(ids) and all(map(_PLAIN.fullmatch, ids)):
        return {}
    names = [name if _is_plain(name) else ".".join(map(_sanitised, name.split("/"))) for name in ids]
    taken = {name for name, original in zip(names, ids, strict=True) if name == original}
    containers: set[str] = set()
    changed = [index for index, original in enumerate(ids) if names[index] != original]
    for index in sorted(changed, key=lambda index: (names[index] != ids[index].replace("/", "."), ids[index])):
        name = names[index]
        outer = {name[: match.start()] for match in re.finditer(r"\.", name)}
        if not taken.isdisjoint(outer) or len(outer) > 32:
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
