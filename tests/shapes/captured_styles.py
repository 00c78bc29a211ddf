"""Specs that compute with sizes as captured models do, each with the same steps in torch."""

import math

import torch
from torch.nn import functional as F

IMAGE, SEQUENCE = ["B", "H", "W", 2], ["B", "T", 2]


def block(shape, **formulas):
    return {"inputs": {"x": shape}, "nodes": [{"id": name, "expr": text} for name, text in formulas.items()]}


BLOCKS = {
    "Windows": block(
        ["B", "H", "W", "C"],
        padded="pad(x, [0, 0, 0, (7 - W % 7) % 7, 0, (7 - H % 7) % 7])",
        tiles="view(padded, [B, size(padded, 1) // 7, 7, size(padded, 2) // 7, 7, C])",
        windows="view(contiguous(permute(tiles, [0, 1, 3, 2, 4, 5])), [-1, 49, C])",
        count="view(windows, [size(windows, 0) // ((size(padded, 1) // 7) * (size(padded, 2) // 7)), -1, 49, C])",
        grid="view(count, [-1, size(padded, 1) // 7, size(padded, 2) // 7, 7, 7, C])",
        whole="view(contiguous(permute(grid, [0, 1, 3, 2, 4, 5])), [-1, size(padded, 1), size(padded, 2), C])",
        cropped="x + view(view(contiguous(whole[:, :H, :W]), [B, H * W, C]), [B, H, W, C])",
    ),
    "Merge": block(
        ["B", "H", "W", "C"],
        padded="pad(x, [0, 0, 0, W % 2, 0, H % 2])",
        parts="cat([padded[:, 0::2, 0::2], padded[:, 1::2, 0::2], padded[:, 0::2, 1::2], padded[:, 1::2, 1::2]], -1)",
        tokens="view(view(parts, [B, -1, 4 * C]), [B, (H + 1) // 2, (W + 1) // 2, 4 * C])[..., :C]",
    ),
    "Same": block(
        ["B", "H", "W", "C"],
        padded="pad(permute(x, [0, 3, 1, 2]), [max((ceil(W / 2) - 1) * 2 + 3 - W, 0) // 2, "
        "max((ceil(W / 2) - 1) * 2 + 3 - W, 0) - max((ceil(W / 2) - 1) * 2 + 3 - W, 0) // 2, "
        "0, max((ceil(H / 2) - 1) * 2 + 3 - H, 0)])",
        pooled="permute(max_pool2d(padded, 3, 2), [0, 2, 3, 1]) + x[:, ::2, ::2]",
    ),
    "Stage": block(
        ["B", "H", "W", "C"],
        tokens="transpose(flatten(avg_pool2d(permute(x, [0, 3, 1, 2]), 2), 2), 1, 2)",
        image="reshape(tokens, [B, H // 2, W // 2, -1])",
    ),
    "Overlap": block(
        ["B", "H", "W", "C"],
        tokens="transpose(flatten(max_pool2d(permute(x, [0, 3, 1, 2]), 3, 2, 1), 2), 1, 2)",
        image="reshape(tokens, [B, H // 2, W // 2, C])",
    ),
    "Tiles": block(
        ["B", "H", "W", "C"],
        windows="reshape(permute(reshape(x, [B, H // 2, 2, W // 2, 2, C]), [0, 1, 3, 2, 4, 5]), [-1, 4, C])",
        back="x + reshape(reshape(windows, [-1, H // 2, W // 2, 2, 2, C]), [-1, H, W, C])",
    ),
    "Valid": block(
        ["B", "H", "W", "C"],
        tokens="transpose(flatten(max_pool2d(permute(x, [0, 3, 1, 2]), 3, 2), 2), 1, 2)",
        image="reshape(tokens, [B, H // 2 - 1, W // 2 - 1, C])",
    ),
    "Even": block(
        ["B", "H", "W", "C"],
        padded="pad(x, [0, 0, 0, W % 2, 0, H % 2])",
        tokens="reshape(padded[:, 0::2, 0::2] + padded[:, 1::2, 1::2], [B, -1, C])",
        rows="reshape(tokens, [-1, (H + 1) // 2, C])",
        image="reshape(rows, [B, size(padded, 1) // 2, -1, C])",
    ),
    "Rounded": block(
        ["B", "H", "W", "C"],
        padded="pad(x, [0, 0, 0, ceil(W / 4) * 4 - W, 0, (H + 3) // 4 * 4 - H])",
        windows="reshape(padded, [-1, 16, C])",
        grid="reshape(windows, [size(windows, 0) // (size(padded, 1) * size(padded, 2) // 4 // 4), -1, 16, C])",
        mask="grid + reshape(padded[0], [1, -1, 16, C])",
        image="x + reshape(mask, [B, size(padded, 1), -1, C])[:, :H, :W]",
    ),
    "Chunks": block(
        ["B", "T", "C"],
        padded="pad(x, [0, 0, 0, (4 - T % 4) % 4])",
        chunks="reshape(padded, [B, -1, 4, C])",
        mixed="reshape(chunks @ transpose(chunks, -1, -2) @ chunks, [B, size(padded, 1) // 4, 4 * C])",
        other="reshape(pad(x, [0, 0, 0, -T % 4]), [B, (T + 3) // 4, -1])",
        whole="x + reshape(mixed + other, [B, -1, C])[:, :T]",
    ),
    "Shift": block(
        ["B", "T", "C"],
        scores="x @ transpose(x, 1, 2)",
        shifted="reshape(reshape(pad(scores, [1, 0]), [B, T + 1, T])[:, 1:], [B, T, T])",
        wide="x @ transpose(cat([x, x[:, 1:]], 1), 1, 2)",
        skewed="reshape(pad(flatten(pad(wide, [0, 1]), 1), [0, T - 1]), [B, T + 1, 2 * T - 1])[:, :T, T - 1:]",
        cut="reshape(reshape(pad(wide, [1, 0]), [B, -1, T])[:, 1:], [B, T, 2 * T - 1])[:, :, :size(wide, 2) // 2 + 1]",
        mixed="(shifted + skewed + cut) @ x",
    ),
}
MODELS = {
    "swin": (IMAGE, ["Windows", "Windows", "Merge"] * 4),
    "same": (IMAGE, ["Same"] * 5),
    "pyramid": (IMAGE, ["Stage"] * 4),
    "overlapping": (IMAGE, ["Overlap"] * 4),
    "tiles": (IMAGE, ["Tiles", "Stage"] * 3),
    "same_then_windows": (IMAGE, ["Same", "Same", "Windows", "Merge", "Windows"]),
    "valid": (IMAGE, ["Valid"]),
    "even": (IMAGE, ["Even", "Rounded", "Even", "Windows", "Even", "Windows"]),
    "chunks": (SEQUENCE, ["Chunks"] * 2),
    "shift": (SEQUENCE, ["Shift"] * 2),
}
_FUNCTIONS = {name: getattr(torch, name) for name in ("permute", "reshape", "cat", "flatten", "transpose")}
_FUNCTIONS |= {name: getattr(F, name) for name in ("pad", "max_pool2d", "avg_pool2d")}
_FUNCTIONS |= {"view": torch.reshape, "contiguous": torch.clone, "size": torch.Tensor.size, "ceil": math.ceil}


def spec_of(shape, kinds):
    nodes = [{"type": kind} for kind in kinds]
    return {"modelkiln": 1, "inputs": {"x": shape}, "blocks": {kind: BLOCKS[kind] for kind in kinds}, "nodes": nodes}


def run_in_torch(kinds, x):
    """The formulas are Python too."""
    for kind in kinds:
        names = _FUNCTIONS | {"x": x} | dict(zip(BLOCKS[kind]["inputs"]["x"], x.shape, strict=True))
        for node in BLOCKS[kind]["nodes"]:
            x = names[node["id"]] = eval(node["expr"], names)
    return x
