"""Every formula function and every layer, in every format that holds it, against eager torch.

Each is drawn with a seed, and run at several sizes on ordinary, zero, tiny and huge inputs. They go many to a model,
since an export is slow. MODELKILN_TEST_SEED draws other uses.
"""

import math
import os
import re
from functools import partial

import pytest
import torch

from modelkiln_service.catalog import LAYERS
from modelkiln_service.formulas.functions import FAMILIES
from tests.backends import catalog_cases, formula_cases
from tests.backends.agreement import MAGNITUDES, faults
from tests.backends.format_table import COLUMNS
from tests.support import planned

pytestmark = pytest.mark.integration

SEED = int(os.environ.get("MODELKILN_TEST_SEED", 0))
NAMES = list(LAYERS)
GROUPS = [NAMES[start : start + 8] for start in range(0, len(NAMES), 8)]

# What docs/formats.md says that a format lacks, as patterns in a formula.
NOT_HELD = {
    "torchscript": r"$^",
    "pt2": r"one_hot\(.*size",
    "onnx": r"erfinv|solve_triangular|one_hot\(.*size|rand.*bfloat16|groups=size",
}
LAYERS_NOT_HELD = {
    "torchscript": set(),
    "pt2": {"CTCLoss"},
    "onnx": {"CTCLoss", "FractionalMaxPool2d", "FractionalMaxPool3d"},
}
# Where it says that ONNX Runtime may differ: a pattern in a formula or a layer's name, the inputs, and by how much.
ONNX_LIMITS = [
    (r"rand|bernoulli|gumbel|dropout|drop_path", MAGNITUDES, math.inf),
    (r"(topk|sort)\(.*\[1\]|argsort", ["zero"], math.inf),  # The order of ties is not defined.
    (r"dtype=int32", ["huge"], math.inf),  # Nor is a float's cast to an integer that cannot hold it.
    (r"grid_sample.*reflection", ["huge"], math.inf),  # Nor is the pixel that such a coordinate is reflected to.
    # Squares overflow.
    (r"(?<!_)norm(alize)?\(|cosine_sim|dot_product|CosineSim|PairwiseDist|TripletMargin", ["huge"], math.inf),
    (r"weight_norm", ["tiny", "huge"], math.inf),  # They underflow too, and there is no eps.
    (r"[sS]i[lL][uU]|glu|GLU|LSTM|GRU|[tT]anhshrink", MAGNITUDES, 1e-6),
]
# Scores that overflow give NaN under a mask that eager torch can do without.
EXPORT_LIMITS = [(r"^attention\(", ["huge"], math.inf)]


def allowance(format_name, text, kind):
    limits = {"onnx": ONNX_LIMITS + EXPORT_LIMITS, "pt2": EXPORT_LIMITS}.get(format_name, [])
    return max((error for pattern, kinds, error in limits if kind in kinds and re.search(pattern, text)), default=0)


def formula_faults(formulas, format_name, folder, inputs_at=formula_cases.inputs_at, **options):
    plan = planned(formula_cases.spec_of(formulas))
    texts = dict(zip(plan.outputs, formulas, strict=True))
    found = faults(plan, format_name, folder, inputs_at, lambda o, k: allowance(format_name, texts[o], k), **options)
    if any(allowance(format_name, text, "zero") == math.inf for text in formulas):
        found = [line for line in found if not re.search("gave other results for .* on zero inputs", line)]
    return [re.sub(r"^of_f\d+", lambda output: texts[output[0]], line) for line in found]


@pytest.mark.filterwarnings("ignore:.*unit-size grids")
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")  # At the least sizes, a variance is of one value.
@pytest.mark.parametrize("format_name", COLUMNS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)
def test_functions_agree(tmp_path, family, format_name):
    uses = {function.name: [*formula_cases.uses_of(function.name, SEED)] for function in family.functions}
    assert all(uses.values()), "every function has a use"
    held = [text for texts in uses.values() for text in texts if not re.search(NOT_HELD[format_name], text)]
    assert [
        line for group in formula_cases.grouped(held) for line in formula_faults(group, format_name, tmp_path)
    ] == []


@pytest.mark.filterwarnings("ignore:Using a target size")  # Some examples broadcast on purpose.
@pytest.mark.parametrize("format_name", COLUMNS)
@pytest.mark.parametrize("names", GROUPS, ids="-".join)
def test_layers_agree(tmp_path, names, format_name):
    cases = [case for name in names if (case := catalog_cases.case_of(name, format_name, SEED))]
    assert {*names} - {case.type for case in cases} <= LAYERS_NOT_HELD[format_name]
    assert any(isinstance(size, str) for case in cases for shape in case.shapes.values() for size in shape)
    plan, inputs_at = catalog_cases.side_by_side(cases), partial(catalog_cases.inputs_at, cases)
    assert faults(plan, format_name, tmp_path, inputs_at, partial(allowance, format_name)) == []


STABLE = [
    *(
        f"{name}(x)"
        for name in [
            "expm1",
            "log1p",
            "erfc",
            "sigmoid",
            "logsigmoid",
            "softplus",
            "mish",
            "elu",
            "selu",
            "celu",
            "gelu",
            "digamma",
        ]
    ),
    *("x + 1e-8", "x * 0.999995", "x / 1.000005", "x - 1e-9", "log(sigmoid(x))", "celu(x, -2)", "sign(log(x))"),
    *("x % 3", "x % -inf", "-3 % x", "x // 0.1", "div(x, 0.1, rounding_mode='floor')", "clamp(clamp(x, 2, 3), 0, 1)"),
    *("atan2(x, 0 * x)", "atan2(0 * x, x)", "atan2(x, -abs(x))", "logaddexp(x, 0 * x)", "hypot(x, x)"),
    *("logcumsumexp(x, 1)", "std(stack([x, -x]), 0)"),
]


def test_onnx_keeps_the_relative_precision_of_each_element(tmp_path):
    def inputs_at(sizes, magnitude):
        """Every order of magnitude side by side, of either sign, and multiples of a half."""
        x, *others = formula_cases.inputs_at(sizes, magnitude)
        spread = torch.logspace(-12, 2, x.numel()).view_as(x) * x
        return [torch.where(others[2], spread, (2 * x).round() / 2), *others]

    assert formula_faults(STABLE, "onnx", tmp_path, inputs_at, floor=0) == []
