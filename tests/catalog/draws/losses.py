"""Draws of losses."""

import math

from tests.catalog.case import Case
from tests.catalog.draws.dice import broadcastable, draws, sized


def loss(name, dice, shapes, dtypes=None, **options):
    return Case(name, dice.some(**{"reduction": ("none", "none", "sum", "mean")} | options), shapes, dtypes or {})


ELEMENTWISE_LOSSES = {
    "L1Loss": {},
    "MSELoss": {},
    "SmoothL1Loss": {"beta": (0.5, 0)},
    "HuberLoss": {"delta": 0.5},
    "KLDivLoss": {"log_target": True, "reduction": ("batchmean", "none", "sum")},
    "PoissonNLLLoss": {"log_input": False, "full": True, "eps": 1e-3},
    "GaussianNLLLoss": {"full": True, "eps": 0.25},
    "HingeEmbeddingLoss": {"margin": 0.5},
    "SoftMarginLoss": {},
}


@draws("|".join(ELEMENTWISE_LOSSES))
def elementwise_loss(name, dice):
    shape = dice.shape(0, 3)
    shapes = {"input": shape, "target": broadcastable(dice, shape) if dice.chance(30) else shape}
    if name == "GaussianNLLLoss":
        shapes["var"] = dice.pick(shape, shape[:-1], [*shape[:-1], 1])
    return loss(name, dice, shapes, **ELEMENTWISE_LOSSES[name])


def class_weights(dice, classes):
    return [dice.pick(0.5, 1, 2.0) for _ in range(classes)]


@draws("BCELoss|BCEWithLogitsLoss|MultiLabelSoftMarginLoss")
def binary_loss(name, dice):
    shape = dice.shape(1, 3)
    weights = ["weight", "pos_weight"] if "Logits" in name else ["weight"]
    return loss(
        name, dice, {"input": shape, "target": shape}, **{param: class_weights(dice, shape[-1]) for param in weights}
    )


@draws("NLLLoss|CrossEntropyLoss|MultiMarginLoss|MultiLabelMarginLoss")
def class_loss(name, dice):
    batch, classes = dice.batch(), dice.int(2, 5)
    sizes = dice.shape(0, 2) if batch and "Margin" not in name else []
    shapes, dtypes = {"input": [*batch, classes, *sizes], "target": [*batch, *sizes]}, {"target": "int64"}
    options = {"weight": class_weights(dice, classes)}
    options |= {"p": 2, "margin": 0.5} if "Margin" in name else {"ignore_index": (0, -1)}
    if name == "MultiLabelMarginLoss":
        shapes["target"], options = shapes["input"], {}
    if name == "CrossEntropyLoss":
        options["label_smoothing"] = 0.1
        if dice.chance(30):
            shapes["target"], dtypes = shapes["input"], {}
    return loss(name, dice, shapes, dtypes, **options)


@draws("CTCLoss")
def ctc_loss(name, dice):
    batch = dice.batch()
    targets = [*batch, 2] if batch and dice.chance(70) else [math.prod(batch)]
    shapes = {
        "log_probs": [dice.int(2, 5), *batch, 4],
        "targets": targets,
        "input_lengths": batch,
        "target_lengths": batch,
    }
    return loss(name, dice, shapes, dict.fromkeys(list(shapes)[1:], "int64"), blank=3, zero_infinity=True)


@draws("AdaptiveLogSoftmaxWithLoss")
def adaptive_softmax(name, dice):
    batch, width = dice.pick([], [1], [9]), dice.pick(16, 20, 5)
    params = {"n_classes": dice.int(6, 9), "cutoffs": dice.pick([2], [2, 5], [1, 3, 4])} | dice.some(
        div_value=(2, 1.5), head_bias=True
    )
    shapes, reads = {"input": [*batch, width], "target": batch}, dice.subset("output", "loss", "log_prob")
    if reads == ("log_prob",) and dice.chance(50):
        del shapes["target"]
    return sized(name, dice, {"in_features": width}, params, shapes, dtypes={"target": "int64"}, reads=reads)


@draws("MarginRankingLoss|CosineEmbeddingLoss|TripletMarginLoss")
def ranking_loss(name, dice):
    shape = [*dice.batch(), dice.int(1, 5)]
    if name == "TripletMarginLoss":
        return loss(name, dice, dict.fromkeys(["anchor", "positive", "negative"], shape), margin=0.5, p=1, swap=True)
    shapes = {"input1": shape, "input2": shape, "target": shape[:-1] if "Cosine" in name else shape}
    return loss(name, dice, shapes, dice.some(target="int64"), margin=0.25)
