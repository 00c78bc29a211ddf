"""Resource limits of one request. Each is checked by arithmetic, before anything is expanded or allocated."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    """A message that reports one of these names the field, since that is the setting an operator would raise."""

    max_spec_bytes: int = 32 << 20
    max_nodes: int = 200_000
    """Nodes after blocks and repeats are expanded."""
    max_nesting: int = 32
    """Blocks within blocks, and lists or maps within a value."""
    max_formula_chars: int = 4096
    max_formula_depth: int = 64
    """Operations within operations, in a formula or a `$(...)`."""
    max_value_items: int = 100_000
    """List items and characters that one formula, or the `$` values of one key, may produce."""
    max_model_bytes: int = 1 << 50
    """A model's weights, whether or not they are ever written."""
    max_artifact_bytes: int = 64 << 30
    max_checkpoint_files: int = 4096
    max_header_bytes: int = 32 << 20
    """The headers that one request carries for a checkpoint that is not uploaded."""
    max_torchscript_nodes: int = 20_000
