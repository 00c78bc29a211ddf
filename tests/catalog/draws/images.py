"""Draws of convolutions, pools and what else works on spatial axes."""

import math

from tests.catalog.case import Case
from tests.catalog.draws.dice import BOTH, axes_of, draws, image, sized, weight_norm


@draws("(Lazy)?Conv(Transpose)?[123]d")
def convolution(name, dice):
    axes, groups = axes_of(name), dice.pick(1, 1, 2, 3)
    shapes = {"input": image(name, dice, groups * dice.int(1, 2))}
    params = {"out_channels": groups * dice.int(1, 3), "kernel_size": dice.per_axis(axes, 1, 3), "groups": groups}
    params |= dice.some(stride=dice.per_axis(axes, 1, 3), dilation=dice.per_axis(axes, 1, 2), bias=BOTH)
    params |= weight_norm(dice)
    if "Transpose" not in name:
        padding = (dice.per_axis(axes, 0, 3), 1, "same", "valid")
        params |= dice.some(padding=padding, padding_mode=("zeros", "reflect", "replicate", "circular"))
    else:
        params |= dice.some(padding=dice.per_axis(axes, 0, 2), output_padding=dice.per_axis(axes, 0, 1))
        if dice.chance(25):
            params |= {"stride": 2, "kernel_size": 3, "padding": 1, "dilation": 1}
            shapes["output_size"] = [2, *(2 * size - dice.int(0, 1) for size in shapes["input"][-axes:])]
    return sized(name, dice, {"in_channels": shapes["input"][-axes - 1]}, params, shapes)


def indices(dice):
    return dice.pick((), (), ("output", "indices"), ("indices",))


@draws("(Max|Avg|LP)Pool[123]d")
def pool(name, dice):
    axes = axes_of(name)
    params = {"kernel_size": dice.per_axis(axes, 1, 4)} | dice.some(
        stride=(dice.per_axis(axes, 1, 4), None), ceil_mode=True
    )
    if name.startswith("LP"):
        return Case(name, params | {"norm_type": dice.pick(2, 1, 1.5)}, {"input": image(name, dice)})
    params |= dice.some(padding=dice.per_axis(axes, 0, 1))
    if name.startswith("Avg"):
        params |= dice.some(count_include_pad=BOTH) | (dice.some(divisor_override=(3, -1)) if axes > 1 else {})
        return Case(name, params, {"input": image(name, dice)})
    params |= dice.some(dilation=dice.per_axis(axes, 1, 3), return_indices=True)
    return Case(name, params, {"input": image(name, dice)}, reads=indices(dice))


@draws("MaxUnpool[123]d")
def unpool(name, dice):
    axes, shape = axes_of(name), image(name, dice)
    params = {"kernel_size": dice.per_axis(axes, 1, 3)}
    params |= dice.some(stride=dice.per_axis(axes, 1, 3), padding=dice.per_axis(axes, 0, 1))
    shapes = {"input": shape, "indices": shape}
    if dice.chance(30):
        params, shapes["output_size"] = {"kernel_size": 2}, [2 * size + dice.int(-1, 1) for size in shape[-axes:]]
    return Case(name, params, shapes, {"indices": "int64"})


@draws("Adaptive(Avg|Max)Pool[123]d")
def adaptive_pool(name, dice):
    axes = axes_of(name)
    size = [dice.pick(None, 2, 5) for _ in range(axes)] if axes > 1 and dice.chance(30) else dice.per_axis(axes, 1, 4)
    return Case(name, {"output_size": size}, {"input": image(name, dice)}, reads=indices(dice) if "Max" in name else ())


@draws("FractionalMaxPool[23]d")
def fractional_pool(name, dice):
    axes = axes_of(name)
    ratio = dice.pick(0.5, 0.4, 0.7, [0.5, 0.75, 0.25][:axes])
    size = {"output_ratio": ratio} if dice.chance(50) else {"output_size": dice.per_axis(axes, 1, 3)}
    shape = [*dice.batch(), 2, *dice.shape(axes, low=3, high=8)]
    return Case(name, {"kernel_size": dice.per_axis(axes, 1, 2)} | size, {"input": shape}, reads=indices(dice))


@draws("(Zero|Constant|Reflection|Replication|Circular)Pad[123]d")
def pad(name, dice):
    params = {
        "padding": dice.per_axis(
            2 * (dice.int(1, 3) if dice.chance(15) else axes_of(name)), -2 if dice.chance(25) else 0, 2
        )
    }
    return Case(
        name, params | ({"value": dice.pick(1.5, -1, 1e6)} if "Constant" in name else {}), {"input": image(name, dice)}
    )


@draws("Upsample|Upsampling(Nearest|Bilinear)2d")
def upsample(name, dice):
    axes = dice.int(1, 3) if name == "Upsample" else 2
    factor = dice.pick(2, 1.5, 0.5, 0.7, 1 / 3, [2, 0.5, 1.25][:axes])
    params = {"size": dice.per_axis(axes, 1, 7)} if dice.chance(40) else {"scale_factor": factor}
    if name == "Upsample":
        smooth = ["linear", dice.pick("bilinear", "bicubic"), "trilinear"][axes - 1]
        params |= dice.pick(
            {}, {"mode": dice.pick("nearest-exact", "area")}, {"mode": smooth} | dice.some(align_corners=BOTH)
        )
        params |= dice.some(recompute_scale_factor=BOTH)
    return Case(name, params, {"input": [*dice.shape(2, high=3), *dice.shape(axes, high=7)]})


@draws("Pixel(Shuffle|Unshuffle)|ChannelShuffle")
def shuffle(name, dice):
    factor, (channels, height, width) = dice.int(1, 3), dice.shape(3, high=3)
    if name == "PixelShuffle":
        return Case(
            name, {"upscale_factor": factor}, {"input": [*dice.shape(0, 2), channels * factor**2, height, width]}
        )
    if name == "PixelUnshuffle":
        return Case(
            name,
            {"downscale_factor": factor},
            {"input": [*dice.shape(0, 2), channels, height * factor, width * factor]},
        )
    return Case(name, {"groups": factor}, {"input": [2, channels * factor, *dice.shape(1, 3)]})


@draws("Unfold|Fold")
def patches(name, dice):
    kernel, sizes = dice.shape(2, high=3), dice.shape(2, low=3, high=7)
    params = {"kernel_size": kernel} | dice.some(dilation=2, padding=(1, 2), stride=(2, 3))
    if name == "Unfold":
        return Case(name, params, {"input": [*dice.batch(), 2, *sizes]})
    reach = [
        size + 2 * params.get("padding", 0) - params.get("dilation", 1) * (k - 1)
        for size, k in zip(sizes, kernel, strict=True)
    ]
    count = math.prod(max(len(range(0, end, params.get("stride", 1))), 1) for end in reach)
    return Case(name, params | {"output_size": sizes}, {"input": [*dice.batch(), 2 * math.prod(kernel), count]})
