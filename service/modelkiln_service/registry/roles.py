"""Roles: the interfaces that make layers interchangeable. Any layer with a role can fill a slot of that role."""

from collections.abc import Mapping
from typing import NamedTuple

from modelkiln_service.catalog.component import Port


class Role(NamedTuple):
    name: str
    params: tuple[str, ...]
    inputs: tuple[Port, ...]
    input_width: str | None
    """The param that is the last axis of `x`."""
    output_width: str | None
    """The param that is the last axis of the result. With None, the shape is unchanged."""


_X = Port("x")

ROLES: Mapping[str, Role] = {
    role.name: role
    for role in (
        Role("graph_conv", ("in_dim", "out_dim"), (_X, Port("edge_index")), "in_dim", "out_dim"),
        Role("mlp", ("in_dim", "out_dim"), (_X,), "in_dim", "out_dim"),
        Role("norm", ("dim",), (_X,), "dim", None),
        Role("activation", (), (_X,), None, None),
        Role("feedforward", ("d_model", "hidden_dim"), (_X,), "d_model", None),
        Role(
            "attention",
            ("d_model", "n_heads", "max_seq_len", "n_kv_heads", "dropout"),
            (_X, Port("attention_mask", optional=True)),
            "d_model",
            None,
        ),
    )
}
