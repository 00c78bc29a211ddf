"""Every function survives torch.export and ONNX with dynamic sizes: built at one size, and run at another."""

import pytest
import torch

from modelkiln_service.formulas.functions import FAMILIES
from tests.formulas import oracle
from tests.formulas.cases import TEMPLATES, fill, tensors_like

pytestmark = pytest.mark.integration

RANDOM = {"rand", "randn", "rand_like", "randn_like", "bernoulli", "gumbel_softmax"}
NOT_IN_ONNX = ["erfinv"]
INPUTS = {
    **{name: {"shape": ["B", "T", 4]} for name in "xyz"},
    "m": {"shape": ["B", "T", 4], "dtype": "bool"},
    "i": {"shape": ["B", "T", 4], "dtype": "int64"},
    "j": {"shape": [3], "dtype": "int64"},
    "e": {"shape": [2, "E"], "dtype": "int64"},
}
TENSORS = tensors_like([[7, 10, 4]] * 5, [torch.float32] * 3)
# numpy has no bfloat16, and the other would constrain T.
IN_PLACE_OF = {
    "bfloat16": "float(bfloat16(x))",
    "pixel_unshuffle": "pixel_unshuffle(x[:, :2], 2)",
}


def formulas_for(names):
    return {name: IN_PLACE_OF.get(name) or fill(TEMPLATES[name][0], lambda pool: pool[0]) for name in names}


def export(kiln, formulas):
    nodes = [{"id": f"of_{name}", "expr": text} for name, text in formulas.items()]
    outputs = {f"{name}_result": f"of_{name}" for name in formulas}
    spec = {"modelkiln": 1, "inputs": INPUTS, "nodes": nodes, "outputs": outputs}
    return kiln.compile(spec, formats=["pt2", "onnx"], mode="eval")


def check(formulas, results):
    for (name, text), result in zip(formulas.items(), results, strict=True):
        expected = oracle.evaluate(text, TENSORS | {"training": False})
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), text
        if name not in RANDOM:
            torch.testing.assert_close(result, expected, equal_nan=True, atol=1e-3, rtol=1e-3, msg=text)


def run_pt2(folder):
    return torch.export.load(folder / "model.pt2").module()(*(TENSORS[name] for name in INPUTS))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)
def test_a_family_exports(kiln, tmp_path, family):
    import onnxruntime

    formulas = formulas_for(function.name for function in family.functions if function.name not in NOT_IN_ONNX)
    result = export(kiln, formulas)
    assert result.failures == []
    result.save(tmp_path)
    check(formulas, run_pt2(tmp_path))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    converted = session.run(None, {each.name: TENSORS[each.name].numpy() for each in session.get_inputs()})
    check(formulas, map(torch.as_tensor, converted))


@pytest.mark.parametrize("name", NOT_IN_ONNX)
def test_what_onnx_lacks_is_reported_by_node_and_is_in_pt2(kiln, tmp_path, name):
    formulas = formulas_for(["exp", name])
    result = export(kiln, formulas)
    assert [(failure.code, failure.node) for failure in result.failures] == [("format-unsupported", f"of_{name}")]
    result.save(tmp_path)
    check(formulas, run_pt2(tmp_path))
