"""The `.metadata` of a torch.distributed.checkpoint folder: which tensors are the model's, and where their chunks are.

A *part* is a file that one rank wrote, and a *chunk* is a box of a tensor within a part.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.checkpoints.pickles import MALFORMED, Shape, numbers, read_pickle
from modelkiln.errors import InvalidRequestError

_MODEL = re.compile(r"(model|module)(_state(_dict)?)?|state_dict")
_TRAINER_STATE = re.compile(r"(\w{,50}_)?(optim(izers?)?|schedulers?|scaler|rng|data_?loader|train_state)(_\w{,50})?")
_PART_NAME = re.compile(r"\w[\w.-]{0,200}")
_MAX_NESTING = 32


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    part: str
    offset_bytes: int
    size_bytes: int
    """Of the archive that `torch.save` made of it."""


class SavedTensor(NamedTuple):
    dtype: str
    shape: Shape
    chunks: dict[Shape, Chunk]
    """By their corners. None is empty."""

    def is_tiled(self) -> bool:
        """Whether the chunks cover it exactly once.

        Their volumes then add up to its own however the axes are stretched. Under a stretch by a hash, a gap and an
        overlap cannot cancel.
        """

        def volume(corner: Shape, shape: Shape) -> int:
            edges = enumerate(zip(corner, shape, strict=True))
            return math.prod(hash((axis, first + size)) - hash((axis, first)) for axis, (first, size) in edges)

        whole = volume((0,) * len(self.shape), self.shape)
        return sum(volume(each.corner, each.shape) for each in self.chunks.values()) == whole


@dataclass
class Metadata:
    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    nesting: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each flattened key, the keys that led to it through the dicts that were saved."""
    part_bytes: dict[str, int] = field(default_factory=dict)
    """The least size of each part."""

    def add(self, path: Path, content: bytes) -> None:
        """Ranks that save without collectives write a metadata file each."""
        try:
            self._add(read_pickle(content).state)
        except (ValueError, *MALFORMED) as error:
            reason = str(error) if isinstance(error, ValueError) else "it is not laid out as torch writes it"
            message = f"{path} cannot be read as the metadata of a distributed checkpoint: {reason:.300}"
            raise InvalidRequestError(message) from None

    def model(self) -> dict[str, SavedTensor]:
        """The tensors under "model" or the like, by their keys there. Failing that, all but a trainer's own state."""
        # Whatever an optimizer is called, its "state" lies beside its "param_groups".
        marked = (keys[: keys.index("param_groups")] for keys in self.nesting.values() if "param_groups" in keys)
        optimizer_states = {(*parents, "state") for parents in marked}
        kept: dict[tuple[str, ...], dict[str, str]] = {}
        for key in self.tensors:
            keys = self.nesting.get(key) or (key,)
            in_optimizer = any(keys[:depth] in optimizer_states for depth in range(len(keys)))
            if not in_optimizer and not any(map(_TRAINER_STATE.fullmatch, keys[:-1])):
                kept.setdefault(keys[:-1], {})[keys[-1]] = key
        named = [keys for parents, keys in kept.items() if parents and _MODEL.fullmatch(parents[-1])]
        if len(candidates := named or list(kept.values())) == 1:
            return {name: self.tensors[key] for name, key in candidates[0].items()}
        return {key: self.tensors[key] for keys in kept.values() for key in keys.values()}

    def _add(self, fields: dict[str, Any]) -> None:
        places = {}
        for index, stored in fields["storage_data"].items():
            if transforms := stored.state.get("transform_descriptors"):
                raise ValueError(f"its tensors are encoded with {_text(transforms[0])!r:.50}; save them without it")
            if not _PART_NAME.fullmatch(part := _text(stored.state["relative_path"])):
                raise ValueError(f"it names {part!r:.200}, which is not a file in its folder")
            offset, length = numbers([stored.state["offset"], stored.state["length"]])
            self.part_bytes[part] = max(self.part_bytes.get(part, 0), offset + length)
            if corner := index.state.get("offset"):
                places[index.state["fqn"], numbers(corner)] = part, offset, length
        for key, saved in fields["state_dict_metadata"].items():
            if saved.kind.endswith(".TensorStorageMetadata"):
                self._add_tensor(_text(key), saved.state, places)
        if isinstance(nesting := fields.get("planner_data"), dict):
            self.nesting |= {key: tuple(map(_text, keys)) for key, keys in nesting.items() if _is_path(keys)}

    def _add_tensor(self, key: str, fields: dict[str, Any], places: dict[Any, tuple[str, int, int]]) -> None:
        properties = fields["properties"].state
        dtype = _text(properties["dtype"] if isinstance(properties, dict) else properties[0]).removeprefix("torch.")
        tensor = self.tensors.setdefault(key, SavedTensor(dtype, shape := numbers(fields["size"]), {}))
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"it disagrees with another rank's about {key!r:.200}")
        for chunk in fields["chunks"]:
            corner, sizes = numbers(chunk.state["offsets"]), numbers(chunk.state["sizes"])
            if not len(corner) == len(sizes) == len(shape):
                raise ValueError(f"a chunk of {key!r:.200} has the wrong number of axes")
            if (
                all(sizes)
                and tensor.chunks.setdefault(corner, Chunk(corner, sizes, *places[key, corner])).shape != sizes
            ):
                raise ValueError(f"two chunks of {key!r:.200} overlap")


def _is_path(keys: object) -> bool:
    return isinstance(keys, list) and len(keys) <= _MAX_NESTING and all(isinstance(key, str | int) for key in keys)


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)
