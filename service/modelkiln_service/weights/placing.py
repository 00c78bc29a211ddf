"""The last step of reading: other spellings for the keys that have no place in the model as they are."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from modelkiln.weights.expressions import Expression
from modelkiln_service.spec.key_patterns import key_pattern
from modelkiln_service.spec.key_rules import AllowUnused, KeyRule, OptionalPrefix
from modelkiln_service.weights.conversions import Fault, Table

_LEGACY_ENDINGS = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_LEGACY_BUFFERS = tuple(map(key_pattern, ["**.position_ids", "**.rotary_emb.inv_freq"]))
_LEGACY_MASKS = tuple(key_pattern(f"**.{a}.{b}") for a in ("attn", "attention") for b in ("bias", "masked_bias"))
"""A vector under such a key is a learned bias, and is not dropped."""


def place_keys(table: Table, rules: Sequence[KeyRule], places: Container[str]) -> None:
    """Tries the optional prefixes and the legacy names, then drops what may be unused. It replaces no tensor."""
    entries = table.entries
    prefixes = [rule.prefix for rule in rules if isinstance(rule, OptionalPrefix)]
    allowed = [*_LEGACY_BUFFERS, *(rule.pattern for rule in rules if isinstance(rule, AllowUnused))]
    for key in [key for key in entries if key not in places]:
        spellings = [key, *(each for prefix in prefixes for each in (key.removeprefix(prefix), prefix + key))]
        table.spend_matching(spellings, len(allowed))
        if placed := next((each for each in _with_legacy_names(spellings) if each in places), None):
            if placed not in entries:
                entries[placed] = entries.pop(key)
        elif _is_mask(key, entries[key]) or any(pattern.matches(each) for pattern in allowed for each in spellings):
            del entries[key]


def _with_legacy_names(keys: Sequence[str]) -> Iterator[str]:
    yield from keys
    for old, new in _LEGACY_ENDINGS.items():
        yield from (key.removesuffix(old) + new for key in keys if key == old or key.endswith(f".{old}"))


def _is_mask(key: str, entry: Expression | Fault) -> bool:
    return isinstance(entry, Expression) and len(entry.shape) != 1 and any(each.matches(key) for each in _LEGACY_MASKS)
