"""Applies to a layer's weights the rules of `init` and `trainable` that reach them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from modelkiln.weights.initialisers import Random
from modelkiln_service.analysis.context import AnalysisContext, PathRule
from modelkiln_service.analysis.resolve.initialisers import NoFans, OpenScheme, literal_shape
from modelkiln_service.analysis.resolve.path_rules import PathRules, descend, matched
from modelkiln_service.catalog.initialisers import Computed, Constant, Initialiser, Uniform, Values, Weight
from modelkiln_service.catalog.schemes import Scheme
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.plan.model import Layer
from modelkiln_service.shapes import DType, format_shape
from modelkiln_service.shapes.dtypes import RANGES


def apply_rules(context: AnalysisContext, layer: Layer, path_rules: PathRules) -> None:
    init_rules, schemes, trainable_rules, trainable, weights = {}, {}, {}, {}, []
    shapes = {weight.name: weight.shape for weight in layer.weights}
    for weight in layer.weights:
        name, reaching = weight.name, descend(path_rules, weight.name)
        # A bias has the fans of its matrix.
        fan_shape = weight.shape if len(weight.shape) > 1 else shapes.get("weight".join(name.rsplit("bias", 1)), ())
        changed = weight
        if chosen := _choose_init(context, weight, fan_shape, matched(reaching, "init")):
            init_rules[name], schemes[name], initialiser = chosen
            changed = replace(changed, initialiser=initialiser)
            if (row := schemes[name].zero_row) is not None:
                changed = replace(changed, zero_row=None if row is False else row % weight.shape[0])
        # Only a plugin has parameters that are not floating, and torch cannot train them.
        can_train = weight.trainable and (weight.dtype or context.dtype).is_floating
        if can_train and (rules := matched(reaching, "trainable")):
            trainable_rules[name] = rules
            context.rules.update(dict.fromkeys(rules, True))
            if rules[-1].value == weight.frozen:
                trainable[name] = rules[-1].value
                changed = replace(changed, frozen=not weight.frozen)
        weights.append(changed)
    if path_rules and "weight" in shapes and "bias" not in shapes:
        # `@Linear.bias` is no slip in a model whose biases are switched off.
        for_bias = matched(descend(path_rules, "bias"), "init")
        context.rules.update({rule: True for rule in for_bias if rule.key.startswith("@") and not rule.override})
    layer.schemes, layer.trainable, layer.weights = schemes, trainable, tuple(weights)
    context.init_rules[layer] = init_rules
    if trainable_rules:
        context.trainable_rules[layer] = trainable_rules


def _choose_init(
    context: AnalysisContext, weight: Weight, fan_shape: tuple[int, ...], rules: Sequence[PathRule]
) -> tuple[PathRule, Scheme, Initialiser] | None:
    """An exact name beats a pattern, and then an override beats the spec.

    Of the spec's exact names the outermost wins. Of the others, the nearest and last.
    """
    context.rules.update(dict.fromkeys(rules, True))
    if 0 in weight.shape:
        return None
    exact = [rule for rule in reversed(rules) if rule.override and not rule.is_pattern]
    exact += [rule for rule in rules if not rule.override and not rule.is_pattern]
    patterns = sorted((rule for rule in reversed(rules) if rule.is_pattern), key=lambda rule: not rule.override)
    dtype, name = weight.dtype or context.dtype, weight.name or "its tensor"
    for rule in (*exact, *(patterns if weight.trainable else ())):
        try:
            scheme: Scheme = rule.value
            if isinstance(rule.value, OpenScheme):
                scheme = rule.value.bind(weight.shape, dtype, fan_shape, context.limits)
        except NoFans:
            reason: str | None = "only a tensor with two or more axes, or its bias, has fan_in and fan_out"
        except Problem as problem:
            context.report_problem(rule.origin, problem, f"the init of {rule.key or 'this node'}")
            return None
        else:
            reason = scheme.misfit(weight.shape) or _misfit(scheme, weight, dtype)
        if reason is None:
            initialiser = scheme.initialiser(weight.shape)
            if scheme.name == "values":
                _check_count(literal_shape(scheme.arguments["values"], context.limits), weight.shape, name)
            _check_range(initialiser, dtype, name)
            return rule, scheme, initialiser
        if not rule.is_pattern:
            raise Problem(Code.INVALID_INIT, f"cannot initialise {name}: {reason}")
    return None


def _misfit(scheme: Scheme, weight: Weight, dtype: DType) -> str | None:
    if weight.persistent and dtype.is_floating:
        return None
    initialiser = scheme.initialiser(weight.shape)
    if not (isinstance(initialiser, Random) or (isinstance(initialiser, Computed) and initialiser.is_random)):
        return None
    if not weight.persistent:
        return "a buffer that is not persistent cannot be random, since each load would give it other values"
    return None if scheme.computed else f"only a constant, eye, values or a formula suits {dtype}"


def _check_count(given: tuple[int, ...], shape: tuple[int, ...], name: str) -> None:
    if given not in (shape, (math.prod(shape),)):
        message = (
            f"cannot initialise {name}: its shape is {format_shape(shape)}, and the values' is {format_shape(given)}"
        )
        hint = f"nest them in that shape, or list all {math.prod(shape):,}; a formula with tensor([...]) broadcasts"
        raise Problem(Code.INVALID_INIT, message, hint)


def _check_range(initialiser: Initialiser, dtype: DType, name: str) -> None:
    """torch.nn.init refuses a number that the dtype cannot hold, so model.py could not make its module."""
    values: Sequence[float] = [initialiser.value] if isinstance(initialiser, Constant) else []
    low, high = RANGES.get(dtype, (-math.inf, math.inf))
    if isinstance(initialiser, Uniform):
        values = [initialiser.low, initialiser.high, initialiser.high - initialiser.low]
    elif isinstance(initialiser, Values):
        values, (low, high) = initialiser.values, (0, 1) if dtype is DType.BOOL else (low, high)
        if not dtype.is_floating and (fraction := next((value for value in values if value % 1), None)):
            raise Problem(Code.INVALID_INIT, f"cannot initialise {name}: {dtype} cannot hold {fraction:g}")
    for value in values:
        if not low <= value <= high:
            message = f"cannot initialise {name}: {dtype} cannot hold {value:g}"
            raise Problem(Code.INVALID_INIT, message, f"use a value from {low:g} to {high:g}")
