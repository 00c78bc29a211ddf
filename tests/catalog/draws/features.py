"""Draws of dense layers, norms and activations."""

from tests.catalog.case import Case
from tests.catalog.draws.dice import BOTH, axes_of, draws, image, sized, weight_norm


@draws("(Lazy)?Linear")
def linear(name, dice):
    shape = dice.shape(1, 3)
    params = {"out_features": dice.int(1, 6)} | dice.some(bias=BOTH) | weight_norm(dice)
    return sized(name, dice, {"in_features": shape[-1]}, params, {"input": shape})


@draws("Bilinear")
def bilinear(name, dice):
    leading, (left, right, out) = dice.shape(0, 2), dice.shape(3)
    shapes = {"input1": [*leading, left], "input2": [*leading, right]}
    return sized(
        name, dice, {"in1_features": left, "in2_features": right}, {"out_features": out} | dice.some(bias=BOTH), shapes
    )


@draws("(Lazy)?(Batch|Instance)Norm[123]d|SyncBatchNorm")
def running_norm(name, dice):
    axes = dice.int(0, 3) if name.startswith("Sync") else axes_of(name)
    batch = dice.batch() if "Instance" in name else [dice.int(1, 3)]
    channels, sizes = dice.int(1, 4), dice.shape(0 if axes == 1 and "Batch" in name else axes, axes, high=4)
    params = dice.some(eps=1e-3, momentum=(0.5, None), affine=BOTH, track_running_stats=BOTH, bias=BOTH)
    return sized(name, dice, {"num_features": channels}, params, {"input": [*batch, channels, *sizes]})


@draws("GroupNorm")
def group_norm(name, dice):
    batch, groups, width = dice.shape(3, high=3)
    params = {"num_groups": groups} | dice.some(eps=1e-3, affine=BOTH, bias=BOTH)
    return sized(
        name, dice, {"num_channels": groups * width}, params, {"input": [batch, groups * width, *dice.shape(0, 2)]}
    )


@draws("LayerNorm|RMSNorm")
def layer_norm(name, dice):
    shape = dice.shape(1, 4)
    params = dice.some(eps=1e-3, elementwise_affine=BOTH) | (dice.some(bias=BOTH) if name == "LayerNorm" else {})
    if dice.chance(40):
        return Case(name, params | {"normalized_shape": shape[-dice.int(1, 3) :]}, {"input": shape})
    return sized(name, dice, {"normalized_shape": shape[-1]}, params, {"input": shape})


@draws("LocalResponseNorm")
def local_response_norm(name, dice):
    return Case(name, {"size": dice.int(1, 5)} | dice.some(alpha=0.1, beta=0.5, k=2), {"input": dice.shape(3, 5)})


IN_PLACE = {"inplace": True}
ELEMENTWISE = {
    **{name: {} for name in ["Identity", "Sigmoid", "LogSigmoid", "Tanh", "Tanhshrink", "Softsign"]},
    **dict.fromkeys(["ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Hardsigmoid", "Hardswish"], IN_PLACE),
    **dict.fromkeys(["ELU", "CELU"], IN_PLACE | {"alpha": (0.5, 2, -1)}),
    **{name: {"lambd": (0.25, 1, 1e6)} for name in ("Hardshrink", "Softshrink")},
    **{name: {"dim": (-1, 0, 1, 2, -3)} for name in ("Softmax", "Softmin", "LogSoftmax", "GLU")},
    **{name: {"p": (0.25, 0, 1)} for name in ("Dropout", "AlphaDropout", "FeatureAlphaDropout")},
    "LeakyReLU": IN_PLACE | {"negative_slope": (0.2, 2, 1e6)},
    "RReLU": IN_PLACE | {"lower": (0.1, 0.5), "upper": (0.4, 1)},
    "PReLU": {"num_parameters": (1, 2, 3), "init": 0.1},
    "GELU": {"approximate": ("none", "tanh")},
    "Hardtanh": IN_PLACE | {"min_val": (-2, 0, 0.5, -0.5), "max_val": (0.5, 3, 1e6)},
    "Softplus": {"beta": (2, 0.5), "threshold": (1, 5.5)},
}


@draws("|".join(ELEMENTWISE))
def elementwise(name, dice):
    return Case(name, dice.some(**ELEMENTWISE[name]), {"input": dice.shape(0 if dice.chance(10) else 2, 4)})


@draws("Threshold")
def threshold(name, dice):
    return Case(
        name, {"threshold": dice.pick(0.5, 0, -1), "value": dice.pick(2, -0.5, 1e6)}, {"input": dice.shape(0, 3)}
    )


@draws("Dropout[123]d|Softmax2d")
def channelwise(name, dice):
    return Case(name, {} if name == "Softmax2d" else dice.some(p=(0.25, 0), inplace=True), {"input": image(name, dice)})
