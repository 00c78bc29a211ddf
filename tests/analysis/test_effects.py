"""The tables of effects, judged by torch's generator and by what a call does to the state dict."""

import copy

import pytest
import torch

from modelkiln_service.catalog import LAYERS
from modelkiln_service.plan.effects import may_draw, updated_weights
from modelkiln_service.plan.model import Expression, Totals
from tests.catalog.examples import example
from tests.formulas.cases import TEMPLATES, fill, tensors_like
from tests.formulas.harness import Block
from tests.support import module_of, planned

pytestmark = pytest.mark.filterwarnings("ignore")


def draws(module, *arguments):
    before = torch.get_rng_state()
    module(*arguments)
    return not torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_no_effect_that_the_tables_lack(name):
    case = example(name)
    (placed,) = (plan := planned(case.spec())).walk()
    model = module_of(plan).train(not placed.operation.component.training_obstacle(placed.operation.inputs, plan.sizes))
    before = copy.deepcopy(model.state_dict())
    assert draws(model, *case.arguments()) <= may_draw(placed.operation)
    changed = {key for key, tensor in model.state_dict().items() if not torch.equal(tensor, before[key])}
    assert changed <= {f"layer.{weight}" for weight in updated_weights(placed.operation)}


def verdicts(text):
    """Whether a formula draws when it runs, and whether the tables say so."""
    block, tensors = Block(), tensors_like([[2, 4, 4]] * 5, [torch.float32] * 3)
    for name, tensor in tensors.items():
        block.tensor(name, *tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
    formula = block.bind(text)
    return draws(block.module(formula), *map(tensors.get, formula.operands)), may_draw(
        Expression(formula, {}, Totals())
    )


def test_the_functions_that_draw_are_those_in_the_table():
    texts = [fill(templates[0], lambda pool: pool[0]) for templates in TEMPLATES.values()]
    texts += ["dropout(x)", "dropout(x, 0)", "dropout(x, p=0.1)", "x + 2 * sin(rand_like(x))"]
    texts += [f"scaled_dot_product_attention(x, y, z, None, {p})" for p in ("0", "0.1", "0.1 if training else 0")]
    for text in texts:
        drew, said = verdicts(text)
        assert drew == said, text
